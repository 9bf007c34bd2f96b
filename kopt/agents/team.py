"""The agents of one build: their LLM and memory, a search for each region, and a report of what they did."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kopt.agents.endpoint.batch import REQUESTS, RESULTS
from kopt.agents.endpoint.check import check_endpoint
from kopt.agents.endpoint.llm import Llm
from kopt.agents.files import why_unwritable
from kopt.agents.memory.recall import Memory
from kopt.agents.protocols import Evaluator, Journal
from kopt.agents.search import Assignment, Branch, RegionSearch
from kopt.bundle.schema import LlmUse
from kopt.errors import BatchPending, ResourceError, UsageError
from kopt.gates.candidate import Candidate
from kopt.options import Options
from kopt.progress import Progress
from kopt.workers.caller import drive
from kopt.workers.concurrency import gather_parts


@dataclass(frozen=True)
class Report:
    """What the agents did, for the build's record. `gave_up` says why a region got no first candidate."""

    candidates: list[Candidate] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    gave_up: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    llm: LlmUse | None = None


class Team:
    def __init__(self, llm: Llm, memory: Memory, options: Options, progress: Progress) -> None:
        self.llm = llm
        self.searches: list[RegionSearch] = []
        self._memory, self._options, self._progress = memory, options, progress

    async def search(self, assignments: Sequence[Assignment], evaluator: Evaluator) -> None:
        labels = ", ".join(assignment.label for assignment in assignments)
        self._progress.say(f"The agents work on {labels}" if labels else "No region is worth the agents' time")
        self.searches = [
            RegionSearch(assignment, evaluator, self.llm, self._memory, self._options, self._progress)
            for assignment in assignments
        ]
        await gather_parts(search.run() for search in self.searches)

    def finish(self) -> Report:
        """Also adds what was learnt to the memory of later builds."""
        self._memory.record([outcome for search in self.searches for outcome in search.outcomes()])
        return Report(
            [candidate for search in self.searches for candidate in search.ranked()],
            [branch for search in self.searches for branch in search.branches],
            {search.region: search.gave_up for search in self.searches if search.gave_up},
            [f"The agents stopped early: {self.llm.stopped}"] if self.llm.stopped else [],
            self.llm.usage,
        )


def check_setup(options: Options, journal: Journal | None) -> bool:
    """Fails before any long work, unless the journal may make the endpoint needless. True if that was checked."""
    if options.llm_batch and (cause := why_unwritable(Path(options.llm_batch))):
        raise UsageError(f"Cannot write to {options.llm_batch}: {cause}. Give --llm-batch a writable folder.")
    if not options.llm_url or (journal and str(options.llm_model) in journal.entries("search", str)):
        return False
    drive(lambda _: check_endpoint(options))
    return True


@contextlib.asynccontextmanager
async def open_team(
    options: Options, journal: Journal, scope: str, progress: Progress, endpoint_checked: bool
) -> AsyncIterator[Team]:
    """On leaving, the questions that wait for a batch are written to its folder."""
    model, batch = str(options.llm_model), options.llm_batch

    async def begin() -> str:
        if options.llm_url and not endpoint_checked:
            await check_endpoint(options)
        return model

    await journal.once(journal.key(scope, "search", model), "search", str, begin)
    memory = await Memory.open(options, journal, scope, progress)
    async with Llm(options, journal, scope, progress) as llm:
        try:
            yield Team(llm, memory, options, progress)
        except BatchPending:
            requests, results = (Path(str(batch), name) for name in (REQUESTS, RESULTS))
            count = llm.flush()
            waiting = f"Waiting for replies to the {count} in {requests}. Put them in {results}, "
            raise BatchPending(f"{waiting}and run the same command again." if count else "") from None
        except ResourceError:
            # The error may say to submit the file again. One that is there is whole, and this run's is only a part.
            if batch and not Path(batch, REQUESTS).exists():
                llm.flush()
            raise
        llm.flush()
