"""What the agents and an LLM say to each other, and the ways in which a question can go unanswered."""

from typing import Any

from msgspec import Struct

# In OpenAI's chat format. A dict, because an assistant's unknown fields must go back to the endpoint unchanged.
Message = dict[str, Any]


class Slot(Struct, frozen=True):
    """Which conversation a question belongs to. Two chains that ask the same thing get answers of their own."""

    role: str
    region: str
    iteration: int = 0
    chain: int = 0
    plan: int = 0


class Tool(Struct, frozen=True):
    """`parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Question(Struct, frozen=True):
    """With `schema`, it asks for that tool's arguments as JSON, and offers no tools."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    schema: Tool | None = None


class ToolCall(Struct, frozen=True):
    """`arguments` is None where the model's were not a JSON object."""

    id: str
    name: str
    arguments: dict[str, Any] | None


class Reply(Struct, frozen=True):
    """`message` can be appended to the history as it is; each of `calls` then needs a `tool` message."""

    message: Message
    text: str
    calls: tuple[ToolCall, ...]
    truncated: bool
    prompt_tokens: int
    completion_tokens: int


class Unanswered(Exception):
    """This question gets no answer, and the search goes on without one."""


class ContextOverflow(Unanswered):
    """The prompt is too long for the model. A shorter one may do."""


class Stopped(Unanswered):
    """No new question will be answered: a budget is spent, or the endpoint has died."""
