"""The agents that write source, and submit it until it passes gates 1 and 2: synthesis, fusion and the executor."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from kopt.agents.brief import Brief
from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Slot, Stopped, ToolCall, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import clip, one_line, prompt
from kopt.agents.protocols import Evaluator
from kopt.agents.tools import BadCall, arguments_of, tool
from kopt.gates.candidate import Candidate, why_dropped

_MOST_EDITS = 200


class Edit(Struct):
    old: str
    new: str


class Submission(Struct):
    """Submits a replacement to the gates. Give either `source`, the whole module, or `edits` to the latest source, in
    which each `old` must occur exactly once. `summary` says in one line what the replacement does."""

    summary: str = ""
    source: str = ""
    edits: list[Edit] = []


SUBMIT = tool("submit", Submission)


class Writer:
    """`first_message` writes the task around the latest source, within a number of tokens."""

    def __init__(self, llm: Llm, slot: Slot, first_message: Callable[[str, int], str], source: str = "") -> None:
        self.attempts: list[Candidate] = []
        self.gave_up = "it never submitted a replacement"
        self.stopped = False  # by a budget or a dead endpoint, with attempts left
        self._source = source
        self.conversation = Conversation(llm, slot, prompt("contract"), lambda room: first_message(self._source, room))

    async def write(self, evaluator: Evaluator, attempts: int) -> Candidate | None:
        """The first attempt that passes. Each failure goes back into the same conversation."""
        for _ in range(attempts):
            try:
                call, *others = await self.conversation.next_calls([SUBMIT])
            except Unanswered as error:
                self.gave_up = self.gave_up if self.attempts else str(error)
                self.stopped = isinstance(error, Stopped)
                return None
            feedback = await self._try(call, evaluator)
            self.conversation.answer(call, feedback)
            for other in others:
                self.conversation.answer(other, "Ignored: submit one replacement at a time.")
            if self.attempts and self.attempts[-1].trial.failure is None:
                return self.attempts[-1]
        return None

    async def _try(self, call: ToolCall, evaluator: Evaluator) -> str:
        try:
            submission = arguments_of(call, SUBMIT, Submission)
            self._source = _apply(submission, self._source)
        except BadCall as error:
            return str(error)
        slot = self.conversation.slot
        summary = one_line(submission.summary, 200) or (self.attempts[-1].summary if self.attempts else "no summary")
        self.attempts.append(await evaluator.try_source(slot.region, self._source, f"agent:{slot.role}", summary))
        if failure := self.attempts[-1].trial.failure:
            self.gave_up = why_dropped(failure)
            return f"It {self.gave_up}"
        return "It passed."


def synthesis(llm: Llm, region: str, brief: Brief, part: str) -> Writer:
    """Writes a region's first replacement. `part` is one that already serves part of the region, or empty."""

    def first_message(latest: str, room: int) -> str:
        return prompt("synthesis", room, region=brief.text(), reference=_starting_point(brief, part, latest))

    return Writer(llm, Slot("synthesis", region), first_message)


def fusion(llm: Llm, region: str, brief: Brief, part: str, members: Sequence[str], reason: str) -> Writer:
    """Writes one replacement for several adjacent regions."""

    def first_message(latest: str, room: int) -> str:
        given = {"region": brief.text(), "reference": _starting_point(brief, part, latest)}
        return prompt("fusion", room, **given, count=len(members), members="; ".join(members), reason=reason)

    return Writer(llm, Slot("fusion", region), first_message)


def executor(llm: Llm, slot: Slot, brief: Brief, source: str, task: str) -> Writer:
    """Changes a replacement: to carry out a plan, or to mend what the whole model showed."""

    def first_message(latest: str, room: int) -> str:
        return prompt("executor", room, region=brief.text(), source=latest, task=task)

    return Writer(llm, slot, first_message, source)


def _starting_point(brief: Brief, part: str, latest: str) -> str:
    if latest:
        return _section("Your latest source", latest, 7000)
    if part:
        return _section("A replacement that already serves part of it, which yours must beat", part, 5500)
    return _section("What Inductor generated", brief.inductor_source, 2500)


def _section(heading: str, source: str, tokens: int) -> str:
    return f"## {heading}\n\n```\n{clip(source.strip(), tokens)}\n```" if source.strip() else ""


def _apply(submission: Submission, latest: str) -> str:
    source = submission.source or latest
    if not submission.source and not (submission.edits and latest):
        raise BadCall("There is no source to try. Give the whole module as `source`.")
    if len(submission.edits) > _MOST_EDITS:
        raise BadCall(f"That is over {_MOST_EDITS} edits, so none was made. Give the whole module as `source`.")
    for number, edit in enumerate(submission.edits, 1):
        if (count := source.count(edit.old)) != 1:
            raise BadCall(f"The `old` of edit {number} occurs {count} times, so no edit was made. It must occur once.")
        source = source.replace(edit.old, edit.new)
    return source
