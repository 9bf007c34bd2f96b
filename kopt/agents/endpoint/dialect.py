"""The body of a request, and how it changes for an endpoint that refuses it or cuts its reply short."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from kopt.agents.endpoint.chat import Message, Question
from kopt.agents.endpoint.replies import Completion, Failure, estimate_tokens, to_reply

_NO_TOOLS = re.compile(
    r"(not support|unsupported|unrecognized|unknown (field|name|param)|that support)[^.]{0,40}\b(tool|function)"
    r"|\b(tools?|tool_choice|function calling)\b.{0,60}"
    r"(not (currently |yet )?(supported|permitted|allowed|enabled)|unsupported|requires --)",
    re.IGNORECASE,
)
_LIMIT = re.compile(r"max_?(completion_|new_|output_?)?tokens|in the (completion|output)|output tokens", re.IGNORECASE)
_FORMAT = re.compile(r"response_format|json_schema|structured output|grammar", re.IGNORECASE)
_NO_STREAM = re.compile(r"\bstream(ing)?\b", re.IGNORECASE)
_NOT_BUILT = re.compile(r"cannot use|not (yet )?(support|implement)|unsupported", re.IGNORECASE)
_HIGHEST_LIMIT = 65536


class Dialect(Struct, frozen=True):
    """What an endpoint accepts, as far as is known. `options` are the user's own fields, which no step changes."""

    limit_name: str = "max_tokens"
    limit: int | None = 16384
    capped: bool = False  # the endpoint has refused a higher limit
    tools: bool = True
    response_format: bool = True
    stream: bool = False
    stream_usage: bool = False
    has_streamed: bool = False
    options: dict[str, Any] = {}

    @classmethod
    def streaming(cls, options: Mapping[str, Any]) -> Self:
        stream, rest = bool(options.get("stream", True)), {k: v for k, v in options.items() if k != "stream"}
        dialect = cls(stream=stream, stream_usage=stream, options=rest)
        return replace(dialect, limit=None) if options.keys() & {"max_tokens", "max_completion_tokens"} else dialect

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
        body |= {self.limit_name: self.limit, "stream": self.stream or None}
        body["stream_options"] = {"include_usage": True} if self.stream and self.stream_usage else None
        return {name: value for name, value in (body | self.options).items() if value is not None}

    def raised(self, completion: Completion, question: Question) -> "Dialect | None":
        """With a higher limit, if reasoning has used this one up. A model that only rambles gets no more room."""
        if not completion.truncated or self.limit is None or self.capped or self.limit >= _HIGHEST_LIMIT:
            return None
        reply = to_reply(completion, question)
        said = estimate_tokens([reply.text, completion.message.get("tool_calls")])
        spent = completion.completion_tokens or self.limit
        return replace(self, limit=2 * self.limit) if spent > 0.9 * self.limit and said < spent / 2 else None

    def adapted(self, failure: Failure, question: Question) -> "Dialect | None":
        """A dialect in which the request may succeed. Each step gives something up, so adapting ends."""
        if failure.status in (0, 401, 402, 403, 429):
            return None
        refused = failure.kind == "refused"
        if self.stream and self.stream_usage and re.search("stream_options|include_usage", failure.detail):
            return replace(self, stream_usage=False)
        if self.stream and _NO_STREAM.search(failure.detail) and (refused or _NOT_BUILT.search(failure.detail)):
            return replace(self, stream=False)
        # A refusal that names nothing may be of streaming too, until one stream has come.
        doubted = refused and self.stream and not self.has_streamed
        return self._plainer(failure, question) or (replace(self, stream=False) if doubted else None)

    def _plainer(self, failure: Failure, question: Question) -> "Dialect | None":
        detail = failure.detail
        if self.limit is not None and failure.kind in ("refused", "overflow") and _LIMIT.search(detail):
            if self.limit_name == "max_tokens" and re.search("unsupported|not supported|instead", detail, re.I):
                return replace(self, limit_name="max_completion_tokens")
            # With no limit, a server fills what the prompt leaves of its context.
            caps = [int(number) for number in re.findall(r"\d+", detail) if 1024 <= int(number) < self.limit]
            return replace(self, limit=max(caps) if caps and failure.kind == "refused" else None, capped=True)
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
