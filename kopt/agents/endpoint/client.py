"""Requests to an OpenAI-compatible endpoint: where they go, and when they are sent again."""

import asyncio
import base64
import email.utils
import json
import logging
import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

import httpx
from msgspec import Struct
from msgspec.structs import replace

from kopt.agents.endpoint.chat import Question
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion, Failure, read_response, redact
from kopt.agents.endpoint.stream import Stream
from kopt.errors import UsageError

KEY_VARIABLES = ("KOPT_API_KEY", "OPENAI_API_KEY")
MAX_RESPONSE_BYTES = 16 * 2**20
_STREAM_OVERHEAD = 8  # Each token comes in an event of a few hundred bytes.
LONGEST_WAIT = 120.0
IDLE_S = 60.0  # A connection that is lost after so long a silence was closed by a gateway, and would be again.
GREETING = Question([{"role": "user", "content": "Say OK."}])
_GREETING_LIMIT = 16

pause = asyncio.sleep  # Every wait between attempts goes through this name, so that a test can replace it.


class RetryPolicy(Struct, frozen=True):
    """`delays` are the waits before each retry, where the server names none.

    An attempt may stay silent for `seconds`. One that was too slow took long and may be billed, so there are few.
    """

    seconds: float
    delays: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 60, 60)
    heed_server: bool = True
    slow_attempts: int = 2


def api_keys() -> list[str]:
    """The first is sent, and all are kept out of what is stored and shown."""
    return [key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())]


class Endpoint:
    """A base URL taken apart. Only `shown` may be printed."""

    def __init__(self, text: str, other_secrets: Sequence[str] = ()) -> None:
        url = _parse_url(text)
        keys = api_keys()
        if keys and not (keys[0].isascii() and keys[0].isprintable()):
            raise UsageError("The API key holds characters that a header cannot. Set KOPT_API_KEY to the key alone.")
        self.headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        secrets = [*keys, *(value for name, value in url.params.multi_items() if name != "api-version")]
        secrets += other_secrets
        if keys:
            self.headers["Authorization"] = f"Bearer {keys[0]}"
            if "api-version" in url.params or ".azure." in url.host:
                self.headers["api-key"] = keys[0]
        if url.userinfo:
            token = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self.headers["Authorization"] = f"Basic {token}"
            secrets += [token, url.password or url.username]
        self.secrets = sorted({*secrets, *(quote(secret, safe="") for secret in secrets)}, key=len, reverse=True)
        self.local = url.scheme == "http" and url.host in ("localhost", "127.0.0.1", "::1")

        url = url.copy_with(userinfo=b"", fragment=None)
        self.shown = redact(str(url.copy_with(query=None)), self.secrets, shortest=8)
        base = url.path.rstrip("/")
        if base.endswith("/chat/completions"):
            bases = [base.removesuffix("/chat/completions")]
        elif base.endswith("/v1"):
            bases = [base, base.removesuffix("/v1")]
        else:
            bases = [base, f"{base}/v1"] if base else ["/v1", ""]
        self.addresses = [url.copy_with(path=f"{base}/chat/completions") for base in bases]


def _parse_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and "%" not in url.host and 0 < (url.port or 1) < 2**16:
            return url
    # Not echoed: there is no telling which part of a malformed URL is a password.
    raise UsageError(
        "The LLM's URL is not an http:// or https:// address with a host. Give one such as http://localhost:8000/v1."
    )


class Client:
    """Must be closed. Once the endpoint itself has failed, and not just one question, `dead` answers all others."""

    def __init__(self, endpoint: Endpoint, model: str, retries: RetryPolicy, dialect: Dialect) -> None:
        self.dead: Failure | None = None
        self._endpoint, self._model, self._retries, self._dialect = endpoint, model, retries, dialect
        self._addresses = endpoint.addresses
        try:
            self._http = httpx.AsyncClient(
                headers=endpoint.headers,
                timeout=httpx.Timeout(None, connect=min(10.0, retries.seconds)),
                limits=httpx.Limits(max_connections=None),
                follow_redirects=False,
                trust_env=not endpoint.local,  # A proxy cannot reach this machine's loopback.
                verify=not endpoint.local,  # Loading certificates is slow, and plain HTTP needs none.
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            raise UsageError(
                f"The proxy or certificate settings are not usable ({type(error).__name__}). "
                "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE; a SOCKS proxy needs httpx[socks]."
            ) from None
        logging.getLogger("httpx").addFilter(self._hide_secrets)

    async def close(self) -> None:
        logging.getLogger("httpx").removeFilter(self._hide_secrets)
        await self._http.aclose()

    def _hide_secrets(self, record: logging.LogRecord) -> bool:
        """httpx logs each URL with its query."""
        record.msg, record.args = redact(record.getMessage(), self._endpoint.secrets), ()
        return True

    async def complete(self, question: Question) -> Completion | Failure:
        dialect, wasted = self._dialect, 0
        outcome = await self.attempt(question)
        while isinstance(outcome, Completion) and (raised := dialect.raised(outcome, question)):
            if not isinstance(longer := await self.attempt(question, dialect := raised), Completion):
                break
            wasted += (outcome.prompt_tokens or 0) + (outcome.completion_tokens or 0)  # It was paid for too.
            outcome = longer
        if isinstance(outcome, Completion):
            return replace(outcome, completion_tokens=outcome.completion_tokens and outcome.completion_tokens + wasted)
        if outcome.kind in ("retry", "slow") and self.dead is None:  # Is the fault this question's, or the endpoint's?
            greeted, _ = await self._send(self._body(self._dialect, GREETING))
            if isinstance(greeted, Failure) and greeted.kind in ("retry", "slow", "final"):
                self.dead = self.dead or outcome
        return outcome

    async def attempt(self, question: Question, dialect: Dialect | None = None) -> Completion | Failure:
        """With retries, and in the first dialect that the endpoint accepts."""
        known, delays, slow = self._dialect, iter(self._retries.delays), 0
        dialect = dialect or known
        while self.dead is None:
            outcome, wait = await self._send(self._body(dialect, question))
            if isinstance(outcome, Completion):
                if (proven := replace(dialect, has_streamed=dialect.stream)) != known:
                    self._dialect = proven  # Only now, as an error may have been misread.
                return outcome
            slow += outcome.kind == "slow"
            if adapted := dialect.adapted(outcome, question):
                dialect = adapted
            elif outcome.kind == "final":
                self.dead = self.dead or outcome
            elif (
                outcome.kind in ("overflow", "refused")
                or slow == self._retries.slow_attempts
                or (delay := next(delays, None)) is None
            ):
                return outcome
            else:
                if wait is not None and self._retries.heed_server:
                    delay = min(wait, LONGEST_WAIT)
                await pause(delay * random.uniform(1, 1.25))
        return self.dead

    def _body(self, dialect: Dialect, question: Question) -> bytes:
        brief = question is GREETING and dialect.limit is not None
        dialect = replace(dialect, limit=_GREETING_LIMIT) if brief else dialect
        return json.dumps(dialect.body(self._model, question)).encode()

    async def _send(self, body: bytes) -> tuple[Completion | Failure, float | None]:
        """Tries the URL with and without /v1, until one of them has answered."""
        misses = []
        for address in self._addresses:
            outcome, wait = await self._post(address, body)
            if isinstance(outcome, Completion):
                self._addresses = [address]
            if isinstance(outcome, Completion) or not outcome.is_wrong_address:
                return outcome, wait
            misses.append(outcome)
        # A complaint about the model or its tools comes from the right address.
        return max(misses, key=lambda miss: bool(re.search("model|tool|deployment", miss.detail, re.I))), None

    async def _post(self, address: httpx.URL, body: bytes) -> tuple[Completion | Failure, float | None]:
        secrets, seconds, clock = self._endpoint.secrets, self._retries.seconds, asyncio.get_running_loop().time
        stream, plain, rest, size, heard = Stream(), bytearray(), bytearray(), 0, clock()
        try:
            async with asyncio.timeout(seconds) as silence, self._http.stream("POST", address, content=body) as got:
                async for chunk in got.aiter_bytes():
                    size, rest = size + len(chunk), rest + chunk
                    *lines, rest = rest.split(b"\n")  # and not at the other line ends that JSON allows in a string
                    if sum(stream.add(line.decode(errors="replace")) for line in lines):
                        silence.reschedule((heard := clock()) + seconds)
                    plain += b"" if stream.started else chunk
                    if size > (most := MAX_RESPONSE_BYTES * (_STREAM_OVERHEAD if stream.started else 1)):
                        return Failure("refused", 0, f"the reply is over {most:,} bytes"), None
                    if stream.ended:
                        break
        except TimeoutError:
            return Failure("slow", 0, f"no answer in {seconds:g} s"), None
        except httpx.RequestError as error:
            cause = redact(str(error), secrets)[:300] or type(error).__name__
            return Failure("slow" if clock() - heard > IDLE_S else "retry", 0, f"the connection failed ({cause})"), None
        stream.add(rest.decode(errors="replace"))
        text = plain.decode(errors="replace")
        outcome = read_response(got.status_code, stream.body() if stream.started else text, secrets)
        return outcome, _asked_wait(got.headers, text) if isinstance(outcome, Failure) else None


def _asked_wait(headers: httpx.Headers, body: str) -> float | None:
    in_body = re.search(r'"retryDelay"\s*:\s*"([0-9.]+)s"', body)
    after = headers.get("retry-after", "")
    for text, unit in ((headers.get("retry-after-ms", ""), 1e-3), (after, 1), (in_body[1] if in_body else "", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
            return float(text) * unit
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(after):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None
