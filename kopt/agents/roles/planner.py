"""The planner proposes the next changes to a replacement, from its profile and from experience."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from kopt.agents.bottleneck import bottleneck
from kopt.agents.brief import Brief, advice_lines, kernel_lines
from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Slot, ToolCall, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.memory.recall import RegionMemory
from kopt.agents.prompting import clip, one_line, prompt
from kopt.agents.reading import READ, Reader
from kopt.agents.sources import by_name
from kopt.agents.tools import BadCall, arguments_of, tool
from kopt.profile.schema import Counters

_TURNS = 5
_ANSWER_TOKENS = 2500


class Plan(Struct, frozen=True):
    direction: str
    plan: str


class Plans(Struct):
    """Ends the planning. `direction` names a plan's technique in two to five words; `plan` says what to do, and why."""

    plans: list[Plan]


class ProfileAspect(Struct):
    """Shows more of the profile: `kernels` or `advice` for the current replacement, or `baseline` for Inductor's."""

    aspect: Literal["kernels", "advice", "baseline"]


class Inductor(Struct):
    """Shows the kernels that Inductor generated for the region: those with `name` in theirs, or else all."""

    name: str = ""


class Query(Struct):
    """Searches lessons from earlier attempts and earlier builds, and general guidelines."""

    query: str


PROFILE, SOURCE = tool("profile", ProfileAspect), tool("inductor_source", Inductor)
SEARCH, SUBMIT = tool("search_memory", Query), tool("submit_plans", Plans)


@dataclass(frozen=True)
class Situation:
    """`repeated` holds the recent directions if they have collapsed into too few.

    `saved_in_block` is the time that the replacement saves beside its neighbours, if that was measured.
    """

    brief: Brief
    source: str
    ms: float
    counters: Counters
    baseline: Counters
    history: Sequence[str]
    repeated: Sequence[str]
    memory: RegionMemory
    saved_in_block: float | None = None


class Planner:
    def __init__(self, llm: Llm, slot: Slot, situation: Situation, count: int) -> None:
        self._situation, self._count, self._reader = situation, count, Reader()
        self.conversation = Conversation(llm, slot, prompt("planner"), self._first_message)

    async def plan(self) -> list[Plan]:
        """Up to `count` plans; none if the model gives none."""
        for turn in range(_TURNS):
            tools = [SUBMIT] if turn == _TURNS - 1 else [PROFILE, READ, SOURCE, SEARCH, SUBMIT]
            try:
                calls = await self.conversation.next_calls(tools)
            except Unanswered:
                break
            for call in calls:
                try:
                    answer = self._look_up(call)
                    if answer is None:
                        return self._accept(call)
                except BadCall as error:
                    answer = str(error)
                self.conversation.answer(call, clip(answer, _ANSWER_TOKENS) or "Nothing was found.")
        return []

    def _accept(self, call: ToolCall) -> list[Plan]:
        plans = [plan for plan in arguments_of(call, SUBMIT, Plans).plans if plan.plan.strip()]
        if not plans:
            raise BadCall("There was no plan in that. Submit at least one.")
        return [Plan(one_line(x.direction.strip() or x.plan, 60), clip(x.plan, 900)) for x in plans[: self._count]]

    def _look_up(self, call: ToolCall) -> str | None:
        now = self._situation
        if call.name == PROFILE.name:
            return {
                "kernels": kernel_lines(now.counters, 12),
                "advice": advice_lines(now.counters, 4),
                "baseline": f"{kernel_lines(now.baseline, 12)}\n{advice_lines(now.baseline, 1)}",
            }[arguments_of(call, PROFILE, ProfileAspect).aspect]
        if call.name == READ.name:
            return self._reader.read(call, [now.source])
        if call.name == SOURCE.name:
            wanted, source = arguments_of(call, SOURCE, Inductor).name, now.brief.inductor_source
            return "".join(x.text for name, x in by_name([source]).items() if wanted and wanted in name) or source
        if call.name == SEARCH.name:
            return _bullets(now.memory.search(arguments_of(call, SEARCH, Query).query))
        return None

    def _first_message(self, room: int) -> str:
        now = self._situation
        name, why = bottleneck(now.counters, now.ms, now.brief.floor_ms, now.brief.memory_bound)
        return self._reader.message(
            "planning",
            room,
            now.source,
            region=now.brief.text(),
            current_ms=f"{now.ms:.4g}",
            tier=f"{name}. {why.rstrip('.')}",
            counters=f"{kernel_lines(now.counters, 4)}\n\n{advice_lines(now.counters, 1)}",
            in_block=_in_block(now),
            history=_bullets(now.history[-12:]) or "Nothing yet.",
            memory=_bullets(now.memory.overview()) or "None.",
            count="one plan" if self._count == 1 else f"{self._count} plans",
            diversity=prompt("diversity", directions=", ".join(now.repeated)) if now.repeated else "",
        )


def _in_block(now: Situation) -> str:
    if now.saved_in_block is None:
        return ""
    saved = f"{now.saved_in_block:.4g} ms" if now.saved_in_block else "nothing"
    return f"Beside its neighbours in the model it saves {saved} over torch.compile, and that is what counts."


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
