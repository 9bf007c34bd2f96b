"""Sharing jobs among several devices. `--devices` and `--ray` differ only in where those are."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Self

from kopt.errors import ResourceError
from kopt.workers.job import Job, R

# Runs a job, with its affinity, on one device.
RunJob = Callable[[Job[Any], str | None], Awaitable[Any]]

# A job that exhausts its machine would otherwise take down every node in turn.
_MAX_LOSSES = 3


class NodeLost(ResourceError):
    """A machine has failed, which says nothing of the job that it was running."""


@dataclass(eq=False)
class Device:
    """It takes `size` jobs at a time."""

    size: int
    run: RunJob
    running: int = 0
    affinities: set[str | None] = field(default_factory=set)


class Balancer:
    """Runs jobs as a Pool does, each on the least busy device. A subclass adds the devices."""

    def __init__(self) -> None:
        self._devices: list[Device] = []
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        raise NotImplementedError

    def warm(self, count: int) -> None:
        """Starts about `count` workers without waiting for them, where that is of use."""

    async def run(self, job: Job[R], affinity: str | None = None) -> R:
        losses: list[str] = []
        while len(losses) < _MAX_LOSSES:
            device = await self._take(affinity)
            try:
                return await device.run(job, affinity)
            except NodeLost as lost:
                losses.append(str(lost))
            finally:
                device.running -= 1
                self._changed.set()
        raise ResourceError(
            f"One job lost {len(losses)} nodes in turn: {'; '.join(losses)}. Check their memory and disks, and run "
            "the command again. It resumes from the journal."
        )

    async def _take(self, affinity: str | None) -> Device:
        while not (free := [device for device in self._devices if device.running < device.size]):
            await self._next_change()
        device = min(free, key=lambda one: (one.running, affinity not in one.affinities))
        device.running += 1
        device.affinities.add(affinity)
        return device

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
