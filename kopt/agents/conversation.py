"""One conversation with the LLM, which gets a call out of the model however it answers, and stays short."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from kopt.agents.endpoint.chat import ContextOverflow, Message, Reply, Slot, Stopped, Tool, ToolCall, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import clip, count_tokens
from kopt.agents.tools import BadCall, arguments_of

T = TypeVar("T", bound=msgspec.Struct)

PROMPT_TOKENS = 11_000
_LEAST_TOKENS = 2_500
_RECAP_TOKENS = 1_200
_MOST_CALLS = 32
_FENCE = re.compile(r"^```[^\n`]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Conversation:
    """`first_message` writes the task, as things stand now, within a number of tokens.

    When the history outgrows the limit, it starts again from a new first message and what the model was last told.
    `transcript` keeps every message.
    """

    def __init__(self, llm: Llm, slot: Slot, system: str, first_message: Callable[[int], str]) -> None:
        self.llm, self.slot = llm, slot
        self.transcript: list[Message] = []
        self.tools: dict[str, Tool] = {}
        self._system, self._first_message = system, first_message
        self._limit = PROMPT_TOKENS
        self._history: list[Message] = []
        self._told: list[str] = []

    async def next_calls(self, tools: Sequence[Tool]) -> Sequence[ToolCall]:
        """The model's calls; each needs `answer`. The last tool is the one that ends the task. Raises Unanswered."""
        self.tools |= {tool.name: tool for tool in tools}
        final = tools[-1]
        reply = await self._ask(tools, None)
        if calls := reply.calls or _from_prose(reply.text, final):
            return calls
        if reply.truncated:
            return [ToolCall("", final.name, None)]
        self.tell(f"Give the arguments of `{final.name}` as one JSON object, and nothing else.")
        reply = await self._ask((), final)
        return reply.calls or _from_prose(reply.text, final) or [ToolCall("", final.name, None)]

    async def ask_once(self, tool: Tool, arguments: type[T]) -> T | None:
        """The arguments of the model's first call, or None if they are not usable. It gets no second chance."""
        with contextlib.suppress(Unanswered, BadCall):
            call, *_ = await self.next_calls([tool])
            return arguments_of(call, tool, arguments)
        return None

    def answer(self, call: ToolCall, text: str) -> None:
        last = next(message for message in reversed(self._history) if message["role"] == "assistant")
        if any(made["id"] == call.id for made in last.get("tool_calls") or ()):
            self._told.append(text)
            self._add({"role": "tool", "tool_call_id": call.id, "content": text})
        else:
            self.tell(text)

    def tell(self, text: str) -> None:
        self._told.append(text)
        self._add({"role": "user", "content": text})

    async def _ask(self, tools: Sequence[Tool], schema: Tool | None) -> Reply:
        fixed = count_tokens(self._system + msgspec.json.encode([*tools, schema]).decode())
        while True:
            if not self._history or fixed + sum(map(_size, self._history[1:])) > self._limit:
                self._restart(self._limit - fixed)
            try:
                reply = await self.llm.ask(self.slot, list(self._history), tools, schema)
            except ContextOverflow:
                # The limit must fall even where the first message cannot be cut to fit it.
                refused = min(self._limit, fixed + sum(map(_size, self._history[1:])))
                if refused <= _LEAST_TOKENS:
                    raise Unanswered("the model's context is too small for the task") from None
                self._limit, self._history = max(refused * 2 // 3, _LEAST_TOKENS), []
            except Stopped:
                raise
            except Unanswered:
                # The server's own words may name its URLs and paths, and what is raised here may go into a bundle.
                raise Unanswered("the endpoint refused its question") from None
            else:
                reply = _with_few_calls(reply)
                self._add(reply.message)
                return reply

    def _restart(self, room: int) -> None:
        recent = self._told[-3:]
        recap = "\n\n".join(clip(text, min(_RECAP_TOKENS, room // 3) // len(recent)) for text in recent)
        recap = recap and f"\n\n## What you were last told, oldest first\n\n{recap}"
        self._history = []
        self._add({"role": "system", "content": self._system})
        self._add({"role": "user", "content": self._first_message(room - count_tokens(recap)) + recap})

    def _add(self, message: Message) -> None:
        self._history.append(message)
        self.transcript.append(message)


def _size(message: Message) -> int:
    extra = {key: value for key, value in message.items() if key not in ("role", "content")}
    return count_tokens(str(message.get("content") or "")) + (count_tokens(json.dumps(extra)) if extra else 0)


def _with_few_calls(reply: Reply) -> Reply:
    """A model that is stuck in a loop can make thousands, and each would need an answer."""
    if len(reply.calls) <= _MOST_CALLS:
        return reply
    message = reply.message | {"tool_calls": reply.message["tool_calls"][:_MOST_CALLS]}
    return structs.replace(reply, message=message, calls=reply.calls[:_MOST_CALLS])


def _from_prose(text: str, tool: Tool) -> list[ToolCall]:
    """The call that a model meant where it wrote a block of code or JSON instead."""
    blocks = _FENCE.findall(text)
    properties = tool.parameters["properties"]
    for block in [*reversed(blocks), text[text.find("{") : text.rfind("}") + 1]]:
        if "source" in properties and re.search(r"^def run\(", block, re.MULTILINE) and block in blocks:
            return [ToolCall("", tool.name, {"source": block})]
        try:
            found: Any = msgspec.json.decode(block)
        except (msgspec.DecodeError, RecursionError):
            continue
        found = found.get("arguments", found) if isinstance(found, dict) else None
        if isinstance(found, dict) and found.keys() & properties.keys():
            return [ToolCall("", tool.name, found)]
    return []
