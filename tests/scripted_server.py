"""An OpenAI-compatible server on loopback that answers as a handler says, and is as strict as the real ones.

with scripted_server(lambda request: call("submit", {"source": "..."})) as server:
    ...  # server.url, server.requests
"""

import copy
import itertools
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass(frozen=True)
class Request:
    """`path` has the query too. Header names are in lower case."""

    path: str
    headers: dict
    body: dict

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def tools(self):
        """The names of the tools offered."""
        return [tool["function"]["name"] for tool in self.body.get("tools", [])]

    @property
    def schema(self):
        """The name of the tool whose arguments are asked for as JSON, or None."""
        return self.body.get("response_format", {}).get("json_schema", {}).get("name")

    @property
    def text(self):
        return "\n".join(message.get("content") or "" for message in self.messages)


@dataclass
class Response:
    """`body` is JSON, text or bytes. A status of 0 closes the connection unanswered.

    A model's reply is streamed if the request asks for that, unless it is `plain`. A body that is an iterator gives the
    bytes of a stream itself.
    """

    status: int
    body: Any
    headers: dict = field(default_factory=dict)
    plain: bool = False

    @property
    def message(self):
        is_reply = self.status == 200 and isinstance(self.body, dict) and self.body.get("choices")
        return self.body["choices"][0]["message"] if is_reply else None


def reply(message, finish_reason="stop", usage=None):
    """`usage` is (prompt, completion). Without it the server counts four characters a token."""
    body = {"choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return Response(200, body)


def say(text, **options):
    return reply({"content": text}, **options)


def calls(*pairs, **options):
    """Arguments that are a string are sent as they are. The server fills in the ids."""
    functions = [{"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)} for name, a in pairs]
    message = {"content": None, "tool_calls": [{"type": "function", "function": function} for function in functions]}
    return reply(message, **{"finish_reason": "tool_calls", **options})


def call(name, arguments, **options):
    """To a request with `response_format`, the server sends the arguments as the content, as a real one would."""
    return calls((name, arguments), **options)


def fail(status, body="scripted failure", headers=None):
    """A string becomes an error in OpenAI's form; bytes are sent as they are."""
    return Response(status, {"error": {"message": body}} if isinstance(body, str) else body, headers or {})


def hang_up():
    return Response(0, b"")


def in_turn(*responses):
    """A handler that gives these responses, and then the last again and again."""
    script = itertools.chain(responses, itertools.repeat(responses[-1]))
    return lambda request: copy.deepcopy(next(script))


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode(errors="backslashreplace")


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def streamed(request, body):
    """The events of a reply, with each text in two pieces, as OpenAI sends them."""
    message = dict(body["choices"][0]["message"])
    made = message.pop("tool_calls") if isinstance(message.get("tool_calls"), list) else []
    text = message.pop("content") if isinstance(message.get("content"), str) else None
    yield b": waiting\n\n" + delta(**message)
    yield from (delta(content=piece) for piece in (() if text is None else (text[:3], text[3:])))
    for index, entry in enumerate(made):
        whole = entry["function"]["arguments"]
        first, *rest = (whole[:3], whole[3:]) if isinstance(whole, str) else (whole,)
        yield delta(tool_calls=[entry | {"index": index, "function": entry["function"] | {"arguments": first}}])
        yield from (delta(tool_calls=[{"index": index, "function": {"arguments": piece}}]) for piece in rest)
    yield delta(body["choices"][0].get("finish_reason"))
    if request.body.get("stream_options", {}).get("include_usage"):
        yield event({"choices": [], "usage": body.get("usage")})
    yield b"data: [DONE]\n\n"


def schema_fault(schema):
    """What OpenAI, Gemini, Anthropic, vLLM or llama.cpp would refuse in a tool's parameters, or None."""
    if unknown := schema.keys() - {"type", "description", "properties", "required", "items", "enum"}:
        return f"unknown keywords {unknown}"
    if schema.get("type") not in ("object", "array", "string", "integer", "number", "boolean"):
        return "a schema has no single type"
    if ("enum" in schema and schema["type"] != "string") or (schema["type"] == "array") != ("items" in schema):
        return "an enum is not of strings, or an array has no items"
    if schema.get("required") == [] or set(schema.get("required", ())) - schema.get("properties", {}).keys():
        return "`required` is empty, or names no property"
    inner = [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]
    return next(filter(None, map(schema_fault, inner)), None)


def request_fault(body):
    if "stream_options" in body and not body.get("stream"):
        return "stream_options needs stream"
    schemas = (tool["function"]["parameters"] for tool in body.get("tools", ()))
    return next(filter(None, map(schema_fault, schemas)), None) or history_fault(body)


def history_fault(body):
    """What the strictest real server would refuse in this request, or None."""
    owed, used = [], set()
    for message in body["messages"]:
        role, made = message.get("role"), message.get("tool_calls")
        if role not in ("system", "user", "assistant", "tool"):
            return f"unknown role {role!r}"
        if not isinstance(message.get("content"), str) and not (made and message.get("content") is None):
            return "content must be a string"
        if role == "tool":
            if message.get("tool_call_id") not in owed:
                return "a tool message answers no call"
            owed.remove(message["tool_call_id"])
            continue
        if owed:
            break
        if made == [] or not (made or message["content"].strip()):
            return "a message is empty"
        if made and not body.get("tools"):
            return "the history has calls, but the request has no tools"
        for entry in made or []:
            if not entry.get("id") or entry["id"] in used or entry.get("type") != "function":
                return "a call needs a type and an id of its own"
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", entry["function"]["name"]):
                return "a call's name is invalid"
            if not isinstance(parsed_arguments(entry["function"]["arguments"]), dict):
                return "a call's arguments are not a JSON object in a string"
            used.add(entry["id"])
            owed.append(entry["id"])
    if owed:
        return f"no tool message answers {owed}"
    return None if body["messages"][-1]["role"] in ("user", "tool") else "the last message is not a question"


def parsed_arguments(text):
    with suppress(TypeError, ValueError):
        return json.loads(text)


def complete(request, response):
    """The response with what a server adds to a model's words: ids, usage, and the effect of `response_format`."""
    if response.message is None:
        return response
    message = (response := copy.deepcopy(response)).message
    made = message.get("tool_calls")
    if request.schema and made:
        message["content"] = message.pop("tool_calls")[0]["function"]["arguments"]
    for index, entry in enumerate(made if isinstance(made, list) else []):
        if isinstance(entry, dict):
            entry.setdefault("id", f"call_{len(request.messages)}_{index}")
    sizes = [len(json.dumps(part)) // 4 for part in ([request.messages, request.body.get("tools")], message)]
    response.body.setdefault("usage", {"prompt_tokens": sizes[0], "completion_tokens": sizes[1]})
    return response


class _Exchange(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        response = self.server.respond(request)
        if response.message is not None and body.get("stream") and not response.plain:
            response = Response(200, streamed(request, response.body))
        if isinstance(response.body, Iterator):
            with suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                for piece in response.body:
                    self.wfile.write(piece)
        elif response.status:
            data = response.body if isinstance(response.body, str | bytes) else json.dumps(response.body)
            data = data.encode() if isinstance(data, str) else data
            with suppress(ConnectionError):  # The client may have given up.
                self.send_response(response.status)
                for name, value in {"Content-Length": len(data), **response.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler, path):
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = self.origin + path
        self.handler, self.route = handler, f"{path}/chat/completions"
        self.requests, self.rejected, self.errors = [], [], []

    def respond(self, request):
        self.requests.append(request)
        if request.path.partition("?")[0] != self.route:
            return fail(404, b"404 page not found")
        if fault := request_fault(request.body):
            self.rejected.append(fault)
            return fail(400, fault)
        try:
            return complete(request, self.handler(request))
        except Exception as error:  # noqa: BLE001 - raised again in the test's own thread.
            self.errors.append(error)
            return fail(403, "the handler raised")


@contextmanager
def scripted_server(handler, path="/v1"):
    """On leaving, a handler's exception is raised, and so is an AssertionError if any history was invalid."""
    with _Server(handler, path) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
            if server.errors:
                raise server.errors[0]
    assert not server.rejected, f"invalid history: {server.rejected}"
