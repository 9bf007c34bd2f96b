"""Spreading region jobs over several devices. A job times its candidate and its baseline, so those share a device."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from kopt.capture.schema import Target
from kopt.errors import ResourceError
from kopt.options import Options
from kopt.pipeline.device.jobs import CountRegion, TryCandidate
from kopt.workers.job import Job, R

RegionJob = TryCandidate | CountRegion
OnModel = Callable[[Job[Any]], Awaitable[Any]]

# A job that exhausts its machine would otherwise take down every node in turn.
_MAX_LOSSES = 3


class Lost(ResourceError):
    """A node has failed, which says nothing of the job that it was running."""


@dataclass(eq=False)
class Lane:
    """One device, which takes `size` jobs at a time."""

    size: int
    run: Callable[[Job[Any], str | None], Awaitable[Any]]
    running: int = 0
    served: set[str | None] = field(default_factory=set)


class Spread(ABC):
    """Runs jobs as a Pool does, each on the least busy lane. Call `find` and then `enlist` first."""

    def __init__(self, options: Options, logs: Path, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._options, self._logs, self._say, self._warn = options, logs, say, warn
        self._lanes: list[Lane] = []
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    @abstractmethod
    async def __aexit__(self, *exception: object) -> None: ...

    @abstractmethod
    async def find(self, on_model: OnModel) -> None:
        """Refuses what is wrong whatever the model, before it is loaded."""

    @abstractmethod
    async def enlist(self, target: Target) -> None:
        """Opens lanes on the devices that are like the model's."""

    def warm(self, count: int) -> None:  # noqa: B027 - not every kind has workers to start
        """Starts about `count` workers, without waiting for them."""

    async def run(self, job: Job[R], affinity: str | None = None) -> R:
        losses: list[str] = []
        while len(losses) < _MAX_LOSSES:
            lane = await self._take(affinity)
            try:
                return await lane.run(job, affinity)
            except Lost as lost:
                losses.append(str(lost))
            finally:
                lane.running -= 1
                self._changed.set()
        raise ResourceError(
            f"One job lost {len(losses)} nodes in turn: {'; '.join(losses)}. Check their memory and disks, and run "
            "the command again. It resumes from the journal."
        )

    async def _take(self, affinity: str | None) -> Lane:
        while not (free := [lane for lane in self._lanes if lane.running < lane.size]):
            await self._next_change()
        lane = min(free, key=lambda one: (one.running, affinity not in one.served))
        lane.running += 1
        lane.served.add(affinity)
        return lane

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def moved(job: Job[R], files: Sequence[str] | None = None) -> Job[R]:
    """The job for a worker that sees one GPU alone, and may have the region's files under other names."""
    if not isinstance(job, RegionJob):
        return job
    target = structs.replace(job.region.target, index=0)
    region = structs.replace(job.region, target=target, files=tuple(files or job.region.files))
    return structs.replace(job, region=region)  # type: ignore[arg-type]
