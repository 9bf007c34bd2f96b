"""What synthesis, fusion and the executor share: submitting source until it passes gates 1 and 2."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from kopt.agents.endpoint.chat import Slot, Stopped, ToolCall, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.loop import Conversation
from kopt.agents.prompting import prompt
from kopt.agents.tools import BadCall, arguments_of, one_line, tool
from kopt.gates.trial import Trial

Judge = Callable[[str], Awaitable[Trial]]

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


class Attempt(Struct, frozen=True):
    source: str
    summary: str
    trial: Trial


SUBMIT = tool("submit", Submission)


class Writer:
    """`opening` writes the task around the latest source, within a number of tokens."""

    def __init__(self, llm: Llm, slot: Slot, opening: Callable[[str, int], str], source: str = "") -> None:
        self.attempts: list[Attempt] = []
        self.gave_up = "it never submitted a replacement"
        self.stopped = False  # by a budget or a dead endpoint, with attempts left
        self._source = source
        self.conversation = Conversation(llm, slot, prompt("contract"), lambda room: opening(self._source, room))

    async def write(self, judge: Judge, attempts: int) -> Attempt | None:
        """The first attempt that passes. Each failure goes back into the same conversation."""
        for _ in range(attempts):
            try:
                call, *others = await self.conversation.next_calls([SUBMIT])
            except Unanswered as error:
                self.gave_up = self.gave_up if self.attempts else str(error)
                self.stopped = isinstance(error, Stopped)
                return None
            feedback = await self._try(call, judge)
            self.conversation.answer(call, feedback)
            for other in others:
                self.conversation.answer(other, "Ignored: submit one replacement at a time.")
            if self.attempts and self.attempts[-1].trial.failure is None:
                return self.attempts[-1]
        return None

    async def _try(self, call: ToolCall, judge: Judge) -> str:
        try:
            submission = arguments_of(call, SUBMIT, Submission)
            self._source = _apply(submission, self._source)
        except BadCall as error:
            return str(error)
        trial = await judge(self._source)
        summary = one_line(submission.summary, 200) or (self.attempts[-1].summary if self.attempts else "")
        self.attempts.append(Attempt(self._source, summary, trial))
        if failure := trial.failure:
            self.gave_up = f"failed the {failure.gate} gate: {failure.detail}"
            return f"It {self.gave_up}"
        return "It passed."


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
