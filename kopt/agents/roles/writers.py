"""The agents that write source, and submit it until it passes gates 1 and 2: synthesis, fusion and the executor."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from kopt.agents.brief import Brief
from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Slot, Stopped, ToolCall, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import clip, one_line, prompt
from kopt.agents.protocols import Evaluator
from kopt.agents.reading import READ, Reader
from kopt.agents.sources import ENTRY_POINTS, by_name, linked, prefixed
from kopt.agents.tools import BadCall, arguments_of, tool
from kopt.gates.candidate import Candidate, why_dropped

_MOST_EDITS, _MOST_READS = 200, 3
_INDUCTOR_TOKENS = 2500

FirstMessage = Callable[[Reader, str, int], str]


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
    """`first_message` writes the task around the latest source, within a number of tokens.

    A submission may call the functions of `library`, and of any earlier source, without repeating them.
    """

    def __init__(
        self, llm: Llm, slot: Slot, first_message: FirstMessage, source: str = "", library: Sequence[str] = ()
    ) -> None:
        self.attempts: list[Candidate] = []
        self.gave_up = "it never submitted a replacement"
        self.stopped = False  # by a budget or a dead endpoint, with attempts left
        self._source, self._library, self._reader, self._reads = source, [*library, source], Reader(), 0
        self.conversation = Conversation(
            llm, slot, prompt("contract"), lambda room: first_message(self._reader, self._source, room)
        )

    async def write(self, evaluator: Evaluator, attempts: int) -> Candidate | None:
        """The first attempt that passes. Each failure goes back into the same conversation."""
        for _ in range(attempts):
            try:
                call, *others = await self._after_reading()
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

    async def _after_reading(self) -> Sequence[ToolCall]:
        """The first calls that do not only read. Reading costs no attempt."""
        while self._reads < _MOST_READS and any(self._library):
            calls = await self.conversation.next_calls([READ, SUBMIT])
            if any(call.name != READ.name for call in calls):
                return sorted(calls, key=lambda call: call.name == READ.name)
            self._reads += 1
            for call in calls:
                try:
                    self.conversation.answer(call, self._reader.read(call, self._library))
                except BadCall as error:
                    self.conversation.answer(call, str(error))
        return await self.conversation.next_calls([SUBMIT])

    async def _try(self, call: ToolCall, evaluator: Evaluator) -> str:
        try:
            submission = arguments_of(call, SUBMIT, Submission)
            self._source = linked(_apply(submission, self._source), by_name(self._library))
        except BadCall as error:
            return str(error)
        self._library.append(self._source)
        slot = self.conversation.slot
        summary = one_line(submission.summary, 200) or (self.attempts[-1].summary if self.attempts else "no summary")
        self.attempts.append(await evaluator.try_source(slot.region, self._source, f"agent:{slot.role}", summary))
        if failure := self.attempts[-1].trial.failure:
            self.gave_up = why_dropped(failure)
            return f"It {self.gave_up}"
        return "It passed."


def synthesis(llm: Llm, region: str, brief: Brief) -> Writer:
    """Writes a region's first replacement."""
    return _first_writer(llm, Slot("synthesis", region), brief)


def fusion(llm: Llm, region: str, brief: Brief, members: Sequence[str], reason: str) -> Writer:
    """Writes one replacement for several adjacent regions."""
    return _first_writer(llm, Slot("fusion", region), brief, members="; ".join(members), reason=reason)


def executor(llm: Llm, slot: Slot, brief: Brief, source: str, task: str) -> Writer:
    """Changes a replacement: to carry out a plan, or to mend what the whole model showed."""

    def first_message(reader: Reader, latest: str, room: int) -> str:
        return reader.message("executor", room, latest, region=brief.text(), task=task)

    return Writer(llm, slot, first_message, source)


def _first_writer(llm: Llm, slot: Slot, brief: Brief, **fields: object) -> Writer:
    library = [prefixed(part.source, part.prefix) for part in brief.parts]
    roots = [part.prefix + name for part in brief.parts for name in ("run", "prepare")]

    def first_message(reader: Reader, latest: str, room: int) -> str:
        if latest:
            reference, source = "## Your latest source", latest
        elif library:
            reference, source = brief.parts_text(), "\n".join(library)
        else:
            reference, source = "## What Inductor generated", clip(brief.inductor_source, _INDUCTOR_TOKENS)
        shown = roots if library and not latest else ENTRY_POINTS
        return reader.message(slot.role, room, source, shown, region=brief.text(), reference=reference, **fields)

    return Writer(llm, slot, first_message, library=library)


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
