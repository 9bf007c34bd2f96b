"""The strategy analyst decides, in one question, which regions to fuse and which to optimise alone."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from kopt.agents.endpoint.chat import Slot, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.loop import Conversation
from kopt.agents.prompting import clip, prompt
from kopt.agents.tools import BadCall, arguments_of, tool


class Group(Struct):
    regions: list[str]
    reason: str = ""


class Decision(Struct):
    """Lists the groups of region ids to fuse, each with its reason. Every other region is optimised alone."""

    fuse: list[Group]


DECIDE = tool("decide", Decision)


class Analyst:
    def __init__(self, llm: Llm, regions: Sequence[str]) -> None:
        table = "\n\n".join(regions)
        self.conversation = Conversation(llm, Slot("analyst", "model"), prompt("analyst"), lambda n: clip(table, n))

    async def decide(self) -> list[Group]:
        """Without a usable answer, nothing is fused."""
        with contextlib.suppress(Unanswered, BadCall):
            call, *_ = await self.conversation.next_calls([DECIDE])
            return arguments_of(call, DECIDE, Decision).fuse
        return []
