"""The ways in which real servers misbehave.

Each quirk takes a well-behaved handler and returns one that says the same things less helpfully. The handler is called
once for each reply, and sees the request as if the server had no quirk.
"""

import itertools
import json
import re
import threading
from dataclasses import replace

from scripted_server import call, calls, complete, fail, parsed_arguments


def _refusing(refusal):
    return lambda handler: lambda request: refusal(request) or handler(request)


def _first_attempt(spoil):
    """Spoils the first attempt at each distinct request."""

    def wrap(handler):
        seen, lock = set(), threading.Lock()

        def quirky(request):
            with lock:
                first = (body := json.dumps(request.body)) not in seen
                seen.add(body)
            return spoil if first else handler(request)

        return quirky

    return wrap


def _editing(edit):
    """`edit(message, body)` changes each reply in place."""

    def wrap(handler):
        def quirky(request):
            response = complete(request, handler(request))
            if response.message is not None:
                edit(response.message, response.body)
            return response

        return quirky

    return wrap


def _each_call(edit):
    return _editing(lambda message, body: [edit(entry) for entry in message.get("tool_calls", [])])


def _object_arguments(entry):
    entry["function"]["arguments"] = parsed_arguments(entry["function"]["arguments"])


def _duplicates(message, body):
    if "tool_calls" in message:
        message["tool_calls"] += [entry | {"id": entry["id"] + "b"} for entry in message["tool_calls"]]


def _parts(message, body):
    text = message["content"] or ""
    message["content"] = [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]


def _written_out(message, body):
    for entry in message.pop("tool_calls", []):
        written = f'{{"name": "{entry["function"]["name"]}", "arguments": {entry["function"]["arguments"]}}}'
        message["content"] = f"{message['content'] or ''}\n<tool_call>\n{written}\n</tool_call>"
    body["choices"][0]["finish_reason"] = "stop"


def _prose(message, body):
    if message.pop("tool_calls", None):
        message["content"] = "I would look at the memory accesses first."
        body["choices"][0]["finish_reason"] = "stop"


def _fenced(message, body):
    """A call that carries a Python module becomes a code block; other calls stay."""
    for entry in message.get("tool_calls", []):
        for value in (parsed_arguments(entry["function"]["arguments"]) or {}).values():
            if isinstance(value, str) and "def run(" in value:
                _prose(message, body)
                message["content"] = f"Here is the module:\n\n```python\n{value}\n```\n"


def _truncated_once(handler):
    """The first turn of each conversation is cut off in the middle of a call to the last tool offered."""

    def quirky(request):
        if request.tools and not any(message["role"] == "assistant" for message in request.messages):
            return call(request.tools[-1], '{"source": "import tor', finish_reason="length")
        return handler(request)

    return quirky


def _reasoning(handler):
    """Wants its own fields back on each of its turns, and on each call."""
    fields = {"reasoning_content": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "e30="}]}
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}

    def sign(message, body):
        message.update(fields)
        for entry in message.get("tool_calls", []):
            entry.update(signature)

    def lost(request):
        turns = [message for message in request.messages if message["role"] == "assistant"]
        signed = all(signature.items() <= entry.items() for turn in turns for entry in turn.get("tool_calls", []))
        kept = signed and all(fields.items() <= turn.items() for turn in turns)
        return None if kept else fail(400, "Missing reasoning_content or thought_signature in an assistant message")

    return _refusing(lost)(_editing(sign)(handler))


def _no_tools(handler):
    """Refuses `tools`. The handler still sees them, and the history's calls, read back from the text."""

    def quirky(request):
        if "tools" in request.body:
            return fail(400, "registry.ollama.ai/library/gemma3:latest does not support tools")
        listed = re.search(r"<tools>\n(.*)\n</tools>", request.messages[0]["content"], re.DOTALL)
        if listed:
            tools = [{"type": "function", "function": json.loads(line)} for line in listed[1].split("\n")]
            request = replace(request, body=request.body | {"tools": tools, "messages": _unflatten(request.messages)})
        return _editing(_written_out)(handler)(request)

    return quirky


def _unflatten(messages):
    history, ids = [], []
    for message in messages:
        if message["role"] == "assistant":
            text, *written = re.split(r"<tool_call>(.*?)</tool_call>(?:\n\n|$)", message["content"])
            made = calls(*((c["name"], c["arguments"]) for c in map(json.loads, written[::2]))).message["tool_calls"]
            ids = [entry.setdefault("id", f"call_{len(history)}_{index}") for index, entry in enumerate(made)]
            history.append(message | {"content": text.strip() or None} | ({"tool_calls": made} if made else {}))
            continue
        *results, rest = re.split(r"<tool_response>\n(.*?)\n</tool_response>\s*", message["content"], flags=re.DOTALL)
        history += [{"role": "tool", "tool_call_id": ids.pop(0), "content": result} for result in results[1::2]]
        history += [message | {"content": rest}] if rest else []
    return history


def _no_response_format(handler):
    """Ignores tools and refuses `response_format`, but gives JSON in a fence when a plain request asks for it."""

    def quirky(request):
        if request.schema:
            return fail(400, "This response_format type is unavailable now")
        named = re.search(r"the arguments of (\w+)\. .*Its JSON Schema: ", request.messages[-1]["content"], re.DOTALL)
        if not named:
            return _editing(_prose)(handler)(request)
        asked = replace(request, body=request.body | {"response_format": {"json_schema": {"name": named[1]}}})
        return _editing(lambda message, _: message.update(content=f"```json\n{message['content']}\n```"))(handler)(
            asked
        )

    return quirky


_UNSUPPORTED = {
    "message": "Unsupported parameter: 'max_tokens' is not supported with this model. "
    "Use 'max_completion_tokens' instead.",
    "type": "invalid_request_error",
    "code": "unsupported_parameter",
}
_TOO_LARGE = (
    "'max_tokens' or 'max_completion_tokens' is too large: 16384. "
    "This model's maximum context length is 16000 tokens and your request has 1500 input tokens."
)
_SOON = {"retry-after-ms": "1"}
_GEMINI = [{"error": {"code": 429, "message": "Quota exceeded", "details": [{"retryDelay": "0.001s"}]}}]


def _reasoning_model(request):
    if "temperature" in request.body:
        return fail(400, "Unsupported value: 'temperature'")
    return fail(400, {"error": _UNSUPPORTED}) if "max_tokens" in request.body else None


QUIRKS = {
    "refuses_max_tokens": _refusing(_reasoning_model),
    "small_context": _refusing(lambda r: fail(400, _TOO_LARGE) if r.body.get("max_tokens", 0) > 16000 else None),
    "refuses_streams": _refusing(lambda r: r.body.get("stream") and fail(400, "You must be verified to stream")),
    "refuses_stream_options": _refusing(lambda r: "stream_options" in r.body and fail(422, "stream_options: extra")),
    "ignores_streams": lambda handler: lambda request: replace(handler(request), plain=True),
    "rate_limited": _first_attempt(fail(429, "Rate limit reached", _SOON)),
    "gemini_error_array": _first_attempt(fail(429, _GEMINI)),
    "error_inside_200": _first_attempt(fail(200, {"error": {"code": 502, "message": "Provider error"}}, _SOON)),
    "html_from_a_proxy": _first_attempt(fail(502, b"<html><title>502 Bad Gateway</title></html>", _SOON)),
    "object_arguments": _each_call(_object_arguments),
    "empty_ids": _each_call(lambda entry: entry.update(id="")),
    "repeated_ids": _each_call(lambda entry: entry.update(id="call_0")),
    "duplicate_calls": _editing(_duplicates),
    "calls_that_stop": _editing(lambda message, body: body["choices"][0].update(finish_reason="stop")),
    "content_parts": _editing(_parts),
    "no_usage": _editing(lambda message, body: body.update(usage=None)),
    "unparsed_calls": _editing(_written_out),
    "reasoning_fields": _reasoning,
    "no_tools": _no_tools,
    "truncated_arguments": _truncated_once,
    "prose": _editing(_prose),
    "fenced_code": _editing(_fenced),
    "no_response_format": _no_response_format,
}
# Under these the caller of `Llm.ask` has work to do. Under the others it sees just what the handler said.
NEED_THE_TOOL_LOOP = ("truncated_arguments", "prose", "fenced_code", "no_response_format")

OVERFLOWS = {
    "openai": fail(400, "This model's maximum context length is 8192 tokens. Your messages resulted in 9000 tokens."),
    "anthropic": fail(400, "prompt is too long: 210000 tokens > 200000 maximum"),
    "llama.cpp": fail(400, {"error": {"code": 400, "message": "request too big", "type": "exceed_context_size_error"}}),
    "gemini": fail(400, [{"error": {"message": "The input token count (9000) exceeds the maximum number of tokens"}}]),
    "vllm": fail(400, "This model's maximum context length is 8192 (9000 in the messages, 16384 in the completion)"),
    "openrouter": fail(200, {"error": {"code": 400, "message": "This endpoint's maximum context length is 8192"}}),
    "proxy": fail(413, b"<html><title>413 Request Entity Too Large</title></html>"),
}


def limited_to(characters, handler):
    """A handler whose model overflows on prompts longer than this."""
    return _refusing(lambda request: OVERFLOWS["openai"] if len(request.text) > characters else None)(handler)


def dying_after(count, handler, status=401):
    """A handler that answers so many requests and then only fails."""
    served = itertools.count()
    return _refusing(lambda request: fail(status, "No more", _SOON) if next(served) >= count else None)(handler)
