"""The memory as one build sees it. Earlier builds' counts are read once and journalled, so a rerun asks the same."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kopt.agents.files import why_unwritable
from kopt.agents.memory import experience, tracker
from kopt.agents.protocols import Journal
from kopt.errors import KoptError
from kopt.graph.ir import Graph
from kopt.options import Options
from kopt.progress import Progress


@dataclass(frozen=True)
class RegionMemory:
    """`counts` is None where memory is turned off."""

    kind: str
    counts: tracker.Counts | None
    queue: experience.Queue = field(default_factory=experience.Queue)

    def overview(self) -> list[str]:
        return [] if self.counts is None else experience.overview(self.kind, self.queue, self.counts)

    def search(self, query: str) -> list[str]:
        return [] if self.counts is None else experience.search(query, self.kind, self.queue, self.counts)


@dataclass(frozen=True)
class Memory:
    path: Path
    counts: tracker.Counts | None
    progress: Progress

    @classmethod
    async def open(cls, options: Options, journal: Journal, scope: str, progress: Progress) -> Self:
        path = Path(options.memory_file or tracker.default_path())
        if not options.memory:
            return cls(path, None, progress)
        if cause := why_unwritable(path.parent):
            progress.warn(f"Cannot write {path}: {cause}. To keep what this build learns, give --memory-file.")

        async def read() -> tracker.Counts:
            return tracker.read_tracker(path)

        key = journal.key(scope, "memory", options.llm_model)
        return cls(path, await journal.once(key, "memory", tracker.Counts, read), progress)

    def for_region(self, graph: Graph) -> RegionMemory:
        return RegionMemory(experience.kind_of(graph), self.counts)

    def record(self, outcomes: Sequence[tracker.Outcome]) -> None:
        try:
            tracker.record(self.path, outcomes if self.counts is not None else ())
        except KoptError as error:  # not worth a finished build
            self.progress.warn(str(error))
