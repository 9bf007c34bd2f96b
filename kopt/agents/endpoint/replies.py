"""What an endpoint sent, turned into a failure of a known kind or a reply that any server accepts as history."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, structs

from kopt.agents.endpoint.chat import Question, Reply, Tool, ToolCall

MAX_DEPTH = 32
# Local servers are given keys such as "x" or "EMPTY", and blanking those out would ruin the code in a reply.
SHORTEST_SECRET = 8
CHARACTERS_PER_TOKEN = 3

# Models put raw newlines into strings. The slice keeps a number under Python's limit on digits.
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(digits[:400]))
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) (is )?too long|too many (input )?tokens"
    r"|input token count.{0,40}exceeds|maximum (model|prompt) length|request too large|max_new_tokens` must be",
    re.IGNORECASE,
)
# Some providers send these as a 400. They are about the account, so they must not be journalled against a question.
_ACCOUNT = {
    401: re.compile(r"api[ _]key[ _](not valid|invalid|expired)|(invalid|incorrect)[ _]api[ _]key", re.IGNORECASE),
    402: re.compile(r"credit balance|insufficient[ _](credits|balance)|billing_hard_limit", re.IGNORECASE),
    404: re.compile(r"model_not_found|not a valid model|invalid model", re.IGNORECASE),
}


class Failure(Struct, frozen=True):
    """`overflow`, `refused` and `slow` concern one request, `final` the endpoint. `status` is 0 where none came."""

    kind: Literal["retry", "slow", "overflow", "refused", "final"]
    status: int
    detail: str
    web_page: bool = False

    @property
    def is_wrong_address(self) -> bool:
        return self.status in (404, 405) or (self.status == 200 and self.web_page)

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.detail}" if self.status else self.detail


class Completion(Struct, frozen=True):
    message: dict[str, Any]
    truncated: bool
    prompt_tokens: int | None
    completion_tokens: int | None


def redact(text: str, secrets: Sequence[str], shortest: int = 3) -> str:
    for secret in secrets:
        if len(secret) >= shortest:
            text = text.replace(secret, "[secret]")
    return text


def clean(value: Any, secrets: Sequence[str] = (), depth: int = MAX_DEPTH) -> Any:
    """JSON without secrets, and without what would break a journal key, a request, a file or a parser later."""
    if isinstance(value, str):
        return _UNWRITABLE.sub("\ufffd", redact(value, secrets, SHORTEST_SECRET))
    if isinstance(value, dict):
        return {clean(k, secrets): clean(v, secrets, depth - 1) for k, v in value.items()} if depth else None
    if isinstance(value, list | tuple):
        return [clean(item, secrets, depth - 1) for item in value] if depth else None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return None if isinstance(value, int) and abs(value) >= 2**63 else value


def parse_json(text: str) -> Any:
    """Raises ValueError, or RecursionError on absurd nesting."""
    return _DECODER.decode(text.removeprefix("\ufeff"))


def read_response(status: int, body: Any, secrets: Sequence[str]) -> Completion | Failure:
    """`body` is the text of a response, or JSON that a batch file held."""
    if isinstance(body, str):
        try:
            body = parse_json(body)
        except RecursionError:
            return Failure("refused", status, "the reply is nested too deeply to read")
        except ValueError:
            if body.lstrip().startswith("<"):
                title = re.search(r"<title>([^<]*)<", body, re.IGNORECASE)
                page = "an HTML page" + (f" ({title[1]})" if title else "")
                return structs.replace(_read_body(status, page, secrets), web_page=True)
    return _read_body(status, body, secrets)


def _read_body(status: int, body: Any, secrets: Sequence[str]) -> Completion | Failure:
    body = clean(body, secrets)
    if isinstance(body, list) and body:
        body = body[0]
    fields = as_object(body)
    choices = fields.get("choices")
    choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
    error = fields.get("error") or choice.get("error")
    if error or not 200 <= status < 300:
        return _failure(status, error or body, secrets)
    truncated = choice.get("finish_reason") in ("length", "max_tokens")
    # Gemini sends no message where thinking has used up the limit.
    message = as_object(choice.get("message")) if truncated else choice.get("message")
    if not isinstance(message, dict) or choice.get("finish_reason") == "error":
        if choice.get("finish_reason") == "content_filter":
            return Failure("refused", status, "a content filter withheld the reply")
        return Failure("retry", status, f"not a chat completion, but {_words(body, secrets)}")
    usage = as_object(fields.get("usage"))
    counts = [usage.get(f"{part}_tokens") for part in ("prompt", "completion", "total")]
    prompt, completion, total = (count if type(count) is int and count > 0 else None for count in counts)
    if prompt and total and total - prompt > (completion or 0):  # Gemini counts its thinking only in the total.
        completion = total - prompt
    return Completion(message, truncated, prompt, completion)


def _failure(status: int, error: Any, secrets: Sequence[str]) -> Failure:
    detail, code = _words(error, secrets), str(as_object(error).get("code"))
    if 200 <= status < 300:  # The true status, if there is one, is in the error.
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else 400 if "invalid_request" in detail else status
    if status < 300 or status == 400:
        status = next((meant for meant, words in _ACCOUNT.items() if words.search(detail)), status)
    if "insufficient_quota" in detail:  # OpenAI sends it as a 429, but no wait mends it.
        status = 402
    if status in (504, 524):  # A gateway has given up waiting.
        return Failure("slow", status, detail)
    if status in (401, 402, 403, 404, 405, 407, 410) or 300 <= status < 400:
        return Failure("final", status, detail)
    if status == 413 or (status != 429 and _OVERFLOW.search(detail)):
        return Failure("overflow", status, detail)
    return Failure("refused" if 400 <= status < 500 and status not in (408, 409, 429) else "retry", status, detail)


def _words(error: Any, secrets: Sequence[str]) -> str:
    fields = as_object(error)
    if isinstance(fields.get("message"), str):
        # OpenRouter keeps the provider's own words in metadata.raw.
        labels = [fields.get("type"), fields.get("code"), fields.get("param")]
        labels.append(as_object(fields.get("metadata")).get("raw"))
        extra = ", ".join(label for label in labels if label and isinstance(label, str))
        error = fields["message"] + (f" ({extra})" if extra else "")
    text = redact(error if isinstance(error, str) else json.dumps(error), secrets)
    # A key is often echoed with its middle starred out.
    return " ".join("[secret]" if "****" in word else word for word in text[:600].split()) or "an empty body"


def to_reply(completion: Completion, question: Question, secrets: Sequence[str] = ()) -> Reply:
    message = completion.message
    content = _text(message.get("content"))
    thought = re.match(r"\s*<think>.*?(</think>|\Z)", content, re.DOTALL)
    text = content[thought.end() :].lstrip() if thought else content
    names = [tool.name for tool in ((question.schema,) if question.schema else question.tools)]

    listed = message.get("tool_calls") or [message.get("function_call")]
    found = [call for call in (listed if isinstance(listed, list) else [listed]) if call and isinstance(call, dict)]
    if names and not found:
        found, rest = _written_calls(text, names, question.schema)
        if found:
            content = text = rest
    pairs = list(_calls(clean(found, secrets), question, names, completion.truncated, secrets))

    history = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    # Strict servers refuse an assistant's turn that holds nothing, and an empty list of calls.
    history |= {"role": "assistant", "content": content if content.strip() else None if pairs else "(no answer)"}
    if pairs:
        history["tool_calls"] = [entry for _, entry in pairs]
    return Reply(
        history,
        text,
        tuple(call for call, _ in pairs),
        completion.truncated,
        completion.prompt_tokens or estimate_tokens([question.messages, [tool.parameters for tool in question.tools]]),
        completion.completion_tokens or estimate_tokens(message),
    )


def estimate_tokens(value: Any) -> int:
    return math.ceil(len(json.dumps(value, ensure_ascii=False)) / CHARACTERS_PER_TOKEN)


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = (
        part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part for part in parts
    )
    return "".join(text for text in texts if isinstance(text, str))


def _written_calls(text: str, names: list[str], schema: Tool | None) -> tuple[list[dict[str, Any]], str]:
    """The calls that a model wrote out as text, and the text that is left."""
    # Only a whole answer or a JSON fence counts, since Python code holds dicts that parse as JSON.
    fenced = re.search(r"```json[ \t\r]*\n(?=\s*\{)|\A\s*(```[ \t\r]*\n)?(?=\s*\{)", text)
    value = _object_at(text, fenced.end())[0] if fenced else None
    if value is not None and value.get("name") in names and value.keys() & {"arguments", "parameters"}:
        return [_written(value)], ""
    if value is not None and schema:
        return [{"name": schema.name, "arguments": value}], ""
    calls, rest, at = [], [], 0
    while (start := text.find("<tool_call>", at)) >= 0:
        value, end = _object_at(text, start + len("<tool_call>"))
        close = text.find("</tool_call>", end)
        if value is None:  # Cut off or misquoted. With a name, the model can be told so.
            end = close if close >= 0 else len(text)
            name = re.search(r'"name"\s*:\s*"([^"]+)"', text[start:end])
            value = {"name": name[1], "arguments": False} if name else {}
        if close >= 0 and not text[end:close].strip(" \t\r\n}"):
            end = close + len("</tool_call>")
        if "name" in value:
            calls.append(_written(value))
        rest.append(text[at : start if "name" in value else end])
        at = end
    return calls, "".join([*rest, text[at:]]).strip()


def _written(value: dict[str, Any]) -> dict[str, Any]:
    return {"name": value["name"], "arguments": value.get("arguments", value.get("parameters"))}


def _object_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))
    except (ValueError, RecursionError):
        return None, start
    return (value, end) if isinstance(value, dict) else (None, start)


def _calls(
    found: list[dict[str, Any]], question: Question, names: list[str], truncated: bool, secrets: Sequence[str]
) -> Iterator[tuple[ToolCall, dict[str, Any]]]:
    """Each distinct call, with its entry for the history."""
    ids = {message.get("tool_call_id") for message in question.messages}
    seen = set()
    for call in found:
        function, entry = (call["function"], call) if isinstance(call.get("function"), dict) else (call, {})
        name = _name(function.get("name"), names)
        arguments = _arguments(function.get("arguments"), truncated, secrets)
        if (identity := (name, json.dumps(arguments, sort_keys=True))) in seen:
            continue
        seen.add(identity)
        id = call.get("id")
        while not isinstance(id, str) or not id.strip() or id in ids:
            # Nine letters and digits, which is all that Mistral's template accepts.
            id = hashlib.sha256(f"{len(question.messages)} {len(seen)} {id}".encode()).hexdigest()[:9]
        ids.add(id)
        written = {"name": name, "arguments": json.dumps(arguments or {}, ensure_ascii=False)}
        function = (function if entry else {}) | written
        yield ToolCall(id, name, arguments), entry | {"id": id, "type": "function", "function": function}


def _name(name: Any, names: list[str]) -> str:
    name = name.strip() if isinstance(name, str) else ""
    bare = name.rpartition(".")[2]  # As in "functions.submit".
    return bare if bare in names else re.sub("[^A-Za-z0-9_-]", "_", name[:64]) or "unnamed"


def _arguments(value: Any, truncated: bool, secrets: Sequence[str]) -> dict[str, Any] | None:
    if value in (None, ""):  # How a tool with no parameters is called, unless the reply was cut off just here.
        return None if truncated else {}
    for _ in range(2):  # Some servers encode twice.
        if isinstance(value, str):
            try:
                value = parse_json(value)
            except (ValueError, RecursionError):
                return None
    return clean(value, secrets) if isinstance(value, dict) else None


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
