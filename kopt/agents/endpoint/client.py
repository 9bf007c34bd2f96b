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
from contextlib import suppress
from urllib.parse import quote

import httpx
from msgspec import Struct

from kopt.agents.endpoint.chat import Question
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion, Failure, read_response, redact
from kopt.errors import UsageError

KEY_VARIABLES = ("KOPT_API_KEY", "OPENAI_API_KEY")
MAX_RESPONSE_BYTES = 16 * 2**20
LONGEST_WAIT = 120.0

pause = asyncio.sleep  # Every wait between attempts goes through this name, so that a test can replace it.


class RetryPolicy(Struct, frozen=True):
    """`seconds` is the limit for one attempt. `delays` are the waits before each retry, where the server names none."""

    seconds: float = 900.0
    delays: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 60, 60)
    heed_server: bool = True


def api_keys() -> list[str]:
    """The first is sent, and all are kept out of what is stored and shown."""
    return [key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())]


class Endpoint:
    """A base URL taken apart. Only `shown` may be printed."""

    def __init__(self, text: str) -> None:
        url = _parse_url(text)
        keys = api_keys()
        if keys and not (keys[0].isascii() and keys[0].isprintable()):
            raise UsageError("The API key holds characters that a header cannot. Set KOPT_API_KEY to the key alone.")
        self.headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        secrets = [*keys, *(value for name, value in url.params.multi_items() if name != "api-version")]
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
    """Must be closed. Once a request has met a final status or used up its retries, `dead` answers all others."""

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
        dialect = known = self._dialect
        delays, timeouts = iter(self._retries.delays), 0
        while self.dead is None:
            try:
                outcome, wait = await self._send(json.dumps(dialect.body(self._model, question)).encode())
            except TimeoutError:
                timeouts += 1  # Each took long and may be billed, so there is only one more.
                outcome, wait = Failure("retry", 0, f"no answer in {self._retries.seconds:g} s"), None
            if isinstance(outcome, Completion):
                if dialect != known:  # Only now, as the error may have been misread.
                    self._dialect = dialect
                return outcome
            if adapted := dialect.adapted(outcome, question):
                dialect = adapted
            elif outcome.kind in ("overflow", "refused"):
                return outcome
            elif outcome.kind == "final" or timeouts == 2 or (delay := next(delays, None)) is None:
                self.dead = self.dead or outcome
            else:
                if wait is not None and self._retries.heed_server:
                    delay = min(wait, LONGEST_WAIT)
                await pause(delay * random.uniform(1, 1.25))
        return self.dead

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
        data = bytearray()
        try:
            async with asyncio.timeout(self._retries.seconds), self._http.stream("POST", address, content=body) as got:
                async for chunk in got.aiter_bytes():
                    data += chunk
                    if len(data) > MAX_RESPONSE_BYTES:
                        return Failure("refused", 0, f"the reply is over {MAX_RESPONSE_BYTES:,} bytes"), None
        except httpx.RequestError as error:
            cause = redact(str(error), self._endpoint.secrets)[:300] or type(error).__name__
            return Failure("retry", 0, f"the connection failed ({cause})"), None
        text = data.decode(errors="replace")
        outcome = read_response(got.status_code, text, self._endpoint.secrets)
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
