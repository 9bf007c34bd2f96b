"""What one conversation sees of a source that is too long for its prompt, and the tool that shows more."""

from collections.abc import Sequence

from msgspec import Struct

from kopt.agents.endpoint.chat import ToolCall
from kopt.agents.prompting import clip, count_tokens, prompt
from kopt.agents.sources import ENTRY_POINTS, by_name, folded
from kopt.agents.tools import arguments_of, tool

_ANSWER_TOKENS = 2500
_SPARE_TOKENS = 1200  # for the turns that follow, so that the first of them does not restart the conversation


class Names(Struct):
    """Shows the functions of these names in full, where the source has them folded."""

    names: list[str]


READ = tool("read", Names)


class Reader:
    """What was read stays unfolded when the conversation starts again from a new first message."""

    def __init__(self) -> None:
        self._wanted: list[str] = []

    def message(
        self, name: str, room: int, source: str, roots: Sequence[str] = ENTRY_POINTS, /, **fields: object
    ) -> str:
        """The prompt of that name, whose field `source` gets the room that the other fields leave."""
        left = room - _SPARE_TOKENS - count_tokens(prompt(name, source="", **fields))
        return prompt(name, room, source=folded(source, max(left, room // 4), self._wanted, roots), **fields)

    def read(self, call: ToolCall, sources: Sequence[str]) -> str:
        names, known = arguments_of(call, READ, Names).names[:8], by_name(sources)
        self._wanted = [*names, *self._wanted]
        texts = (known[name].text.strip() if name in known else f"# Nothing is named {name[:60]}." for name in names)
        return clip("\n\n\n".join(texts), _ANSWER_TOKENS) or "Name at least one function."
