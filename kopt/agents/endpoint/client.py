"""Requests to an OpenAI-compatible endpoint: their form, where they go, and when they are sent again."""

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
from typing import Any
from urllib.parse import quote

import httpx
from msgspec import Struct
from msgspec.structs import asdict, replace

from kopt.agents.endpoint.chat import Message
from kopt.agents.endpoint.replies import Completion, Failure, Question, read_response, redact
from kopt.errors import UsageError

KEY_VARIABLES = ("KOPT_API_KEY", "OPENAI_API_KEY")
MAX_RESPONSE_BYTES = 16 * 2**20
LONGEST_WAIT = 120.0

pause = asyncio.sleep  # Every wait between attempts goes through this name, so that a test can replace it.

_NO_TOOLS = re.compile(
    r"(not support|unsupported|unrecognized|unknown (field|name|param)|that support)[^.]{0,40}\b(tool|function)"
    r"|\b(tools?|tool_choice|function calling)\b.{0,60}"
    r"(not (currently |yet )?(supported|permitted|allowed|enabled)|unsupported|requires --)",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"max_?(completion_|new_|output_?)?tokens|in the (completion|output)|output tokens", re.IGNORECASE)
_FORMAT = re.compile(r"response_format|json_schema|structured output|grammar", re.IGNORECASE)


class Patience(Struct, frozen=True):
    """`delays` are the waits before each retry, where the server names none."""

    seconds: float = 900.0
    delays: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 60, 60)
    heed_server: bool = True


class Dialect(Struct, frozen=True):
    """What an endpoint accepts, as far as is known."""

    limit_name: str = "max_tokens"
    limit: int | None = 16384
    tools: bool = True
    response_format: bool = True

    def body(self, model: str, question: Question) -> dict[str, Any]:
        body: dict[str, Any] = {"model": model, "messages": question.messages}
        specs = [asdict(tool) for tool in question.tools]
        if schema := question.schema:
            # A server holds the model to `response_format`, but most do not show it the schema.
            note = f"Answer with one JSON object and nothing else: the arguments of {schema.name}. "
            note += f"{schema.description}\nIts JSON Schema: {json.dumps(schema.parameters)}"
            body["messages"] = _flatten([*question.messages, {"role": "user", "content": note}])
            if self.response_format:
                described = {"name": schema.name, "schema": schema.parameters}
                body["response_format"] = {"type": "json_schema", "json_schema": described}
        elif specs and self.tools:
            body["tools"] = [{"type": "function", "function": spec} for spec in specs]
        elif specs:
            note = "\n".join(["You have these tools:", "<tools>", *map(json.dumps, specs), "</tools>"])
            note += '\nTo use one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call> and stop.'
            first = int(bool(question.messages) and question.messages[0]["role"] == "system")
            system = {"role": "system", "content": note}
            body["messages"] = _flatten([*question.messages[:first], system, *question.messages[first:]])
        elif any(message["role"] == "tool" for message in question.messages):
            body["messages"] = _flatten(question.messages)  # Some servers refuse calls to tools that are not offered.
        return body if self.limit is None else body | {self.limit_name: self.limit}

    def adapted(self, failure: Failure, question: Question) -> "Dialect | None":
        """A dialect in which the request may succeed. Each step gives something up, so adapting ends."""
        detail = failure.detail
        if failure.status in (0, 401, 402, 403, 429):
            return None
        if self.limit is not None and failure.kind in ("refused", "overflow") and _LIMIT.search(detail):
            if self.limit_name == "max_tokens" and re.search("unsupported|not supported|instead", detail, re.I):
                return replace(self, limit_name="max_completion_tokens")
            # With no limit, a server fills what the prompt leaves of its context.
            caps = [int(number) for number in re.findall(r"\d+", detail) if 1024 <= int(number) < self.limit]
            return replace(self, limit=max(caps) if caps and failure.kind == "refused" else None)
        if failure.kind == "overflow":
            return None
        if question.schema:
            refused = failure.kind == "refused" or _FORMAT.search(detail)
            return replace(self, response_format=False) if self.response_format and refused else None
        return replace(self, tools=False) if question.tools and self.tools and _NO_TOOLS.search(detail) else None


def _flatten(messages: Sequence[Message]) -> list[Message]:
    """A history with calls and their results as text, in which no role speaks twice in a row."""
    flat: list[Message] = []
    for message in messages:
        parts = [message.get("content") or ""]
        for call in message.get("tool_calls", ()):
            name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
            parts.append(f'<tool_call>{{"name": {name}, "arguments": {arguments}}}</tool_call>')
        if message["role"] == "tool":
            message, parts = {"role": "user"}, [f"<tool_response>\n{parts[0]}\n</tool_response>"]
        if flat and flat[-1]["role"] == message["role"]:
            parts.insert(0, flat.pop()["content"])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        flat.append(kept | {"content": "\n\n".join(filter(None, parts))})
    return flat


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

    def __init__(self, endpoint: Endpoint, model: str, patience: Patience, dialect: Dialect) -> None:
        self.dead: Failure | None = None
        self._endpoint, self._model, self._patience, self._dialect = endpoint, model, patience, dialect
        self._addresses = endpoint.addresses
        try:
            self._http = httpx.AsyncClient(
                headers=endpoint.headers,
                timeout=httpx.Timeout(None, connect=min(10.0, patience.seconds)),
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
        delays, timeouts = iter(self._patience.delays), 0
        while self.dead is None:
            try:
                outcome, wait = await self._send(json.dumps(dialect.body(self._model, question)).encode())
            except TimeoutError:
                timeouts += 1  # Each took long and may be billed, so there is only one more.
                outcome, wait = Failure("retry", 0, f"no answer in {self._patience.seconds:g} s"), None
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
                if wait is not None and self._patience.heed_server:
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
            if isinstance(outcome, Completion) or not (outcome.status in (404, 405) or _is_web_page(outcome)):
                return outcome, wait
            misses.append(outcome)
        # A complaint about the model or its tools comes from the right address.
        return max(misses, key=lambda miss: bool(re.search("model|tool|deployment", miss.detail, re.I))), None

    async def _post(self, address: httpx.URL, body: bytes) -> tuple[Completion | Failure, float | None]:
        data = bytearray()
        try:
            async with asyncio.timeout(self._patience.seconds), self._http.stream("POST", address, content=body) as got:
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


def _is_web_page(failure: Failure) -> bool:
    return failure.status == 200 and "an HTML page" in failure.detail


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
