"""The memory as one build sees it. Earlier builds' counts are read once and journalled, so a rerun asks the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kopt.agents.memory import experience, tracker
from kopt.errors import KoptError
from kopt.graph.ir import Graph
from kopt.pipeline.journal import journal_key
from kopt.pipeline.session import Session
from kopt.pipeline.workdir import why_unwritable
from kopt.progress import Progress


@dataclass(frozen=True)
class RegionRecall:
    """`snapshot` is None where memory is turned off."""

    kind: str
    queue: experience.Queue
    snapshot: tracker.Snapshot | None

    def overview(self) -> list[str]:
        return [] if self.snapshot is None else experience.overview(self.kind, self.queue, self.snapshot)

    def search(self, query: str) -> list[str]:
        return [] if self.snapshot is None else experience.search(query, self.kind, self.queue, self.snapshot)


@dataclass(frozen=True)
class Recall:
    path: Path
    snapshot: tracker.Snapshot | None
    progress: Progress

    @classmethod
    async def open(cls, session: Session) -> Self:
        options = session.options
        path = Path(options.memory_file or tracker.default_path())
        if not options.memory or session.journal is None:
            return cls(path, None, session.progress)
        if cause := why_unwritable(path.parent):
            session.progress.warn(f"Cannot write {path}: {cause}. To keep what this build learns, give --memory-file.")

        async def read() -> tracker.Snapshot:
            return tracker.read_tracker(path)

        key = journal_key(session.scope, "memory", options.llm_model)
        return cls(path, await session.journal.once(key, "memory", tracker.Snapshot, read), session.progress)

    def for_region(self, graph: Graph, queue: experience.Queue) -> RegionRecall:
        return RegionRecall(experience.kind_of(graph), queue, self.snapshot)

    def record(self, outcomes: Sequence[tracker.Outcome]) -> None:
        try:
            tracker.record(self.path, outcomes if self.snapshot is not None else ())
        except KoptError as error:  # not worth a finished build
            self.progress.warn(str(error))
