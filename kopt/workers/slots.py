"""Which waiting job gets the worker that comes free."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple


class _Waiter(NamedTuple):
    affinity: str | None
    turn: asyncio.Future[None]


class Slots:
    """A semaphore that keeps an affinity's jobs on few workers, since each worker pays for a region's references.

    A free slot goes to the affinity that left it, or else to the first that holds none, or else to the first.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: list[str | None] = []
        self._waiting: list[_Waiter] = []

    @contextlib.asynccontextmanager
    async def hold(self, affinity: str | None) -> AsyncIterator[None]:
        waiter = _Waiter(affinity, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        self._admit(None)
        try:
            await waiter.turn
            yield
        finally:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            else:
                self._held.remove(affinity)
                self._admit(affinity)

    def _admit(self, left: str | None) -> None:
        def rank(waiter: _Waiter) -> int:
            if waiter.affinity is None:
                return 1
            if waiter.affinity == left:
                return 0
            return 2 if waiter.affinity in self._held else 1

        if len(self._held) < self._size and (live := [x for x in self._waiting if not x.turn.cancelled()]):
            self._waiting.remove(chosen := min(live, key=rank))
            self._held.append(chosen.affinity)
            chosen.turn.set_result(None)
