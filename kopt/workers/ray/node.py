"""One node of a cluster, seen from the build: sending it tensors and jobs, and noticing that it is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec

from kopt.errors import ResourceError
from kopt.workers.job import Job, JobFailed, result_type
from kopt.workers.ray import actor
from kopt.workers.ray.link import Link, Offer
from kopt.workers.serve import class_name
from kopt.workers.spread import Lane, Lost, RegionJob, moved

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20
_ANSWER_SECONDS = 60.0
_PING_SECONDS = 5.0
_CLOSE_SECONDS = 10.0


class Node:
    """Once it is lost, all that waits for it raises Lost."""

    def __init__(self, link: Link, offer: Offer) -> None:
        self.offer, self.name = offer, f"{offer.name} ({offer.id[:8]})"
        self.lanes: list[Lane] = []
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._link = link
        self._copies: dict[str, str] = {}
        self._sending = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None

    async def hire(self, share: Offer) -> None:
        """Reserves this much of it. Raises Lost unless it has the same kopt."""
        await soon(self._link.ask("hire", self.offer.id, msgspec.msgpack.encode(share)))
        self._watching = asyncio.create_task(self._watch())

    async def dismiss(self) -> None:
        """Frees what was reserved. Its tensors go with the actor, whether or not that still answers."""
        self.lose("it was dismissed")
        watching, self._watching = self._watching, None
        if watching:
            watching.cancel()
            with contextlib.suppress(Lost, TimeoutError):
                await asyncio.wait_for(self._ask(actor.Close()), _CLOSE_SECONDS)
        with contextlib.suppress(Lost, TimeoutError):
            await asyncio.wait_for(self._link.ask("dismiss", self.offer.id), _CLOSE_SECONDS)

    def lose(self, why: str) -> None:
        if not self.lost.done():
            self.lost.set_result(why)
        for lane in self.lanes:
            lane.size = 0

    async def run(self, pool: int, job: Job[Any], affinity: str | None = None) -> Any:
        if isinstance(job, RegionJob):
            # Shielded, so that a cancelled job leaves no half of a file for the next to add to.
            job = moved(job, [await asyncio.shield(self._copy(path)) for path in job.region.files])
        order = actor.Run(pool, class_name(type(job)), msgspec.msgpack.encode(job), affinity)
        return await self.tell(order, result_type(job))

    async def tell(self, order: actor.Order, result: Any = None) -> Any:
        asking = asyncio.create_task(self._ask(order))
        try:
            either: list[asyncio.Future[Any]] = [asking, self.lost]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            match msgspec.msgpack.decode(asking.result(), type=actor.Outcome) if asking.done() else None:
                case actor.Done(body):
                    return msgspec.msgpack.decode(body, type=result)
                case actor.Failed(message, cause, stage):
                    raise JobFailed(message, cause, stage)
                case actor.Broken(message):
                    self.lose(message.rstrip("."))
        except Lost as lost:
            self.lose(str(lost))
        finally:
            asking.cancel()
        raise Lost(f"{self.name}: {self.lost.result()}")

    async def _ask(self, order: actor.Order) -> bytes:
        return await self._link.ask("tell", self.offer.id, msgspec.msgpack.encode(order))

    async def _watch(self) -> None:
        """Until it is lost. Jobs have their limits on the node, which a frozen one would not enforce."""
        try:
            while not self.lost.done():
                await soon(self.tell(actor.Ping()))
                await asyncio.wait([self.lost], timeout=_PING_SECONDS)
        except Lost as lost:
            self.lose(str(lost))

    async def _copy(self, path: str) -> str:
        if path in self._copies:
            return self._copies[path]
        async with self._sending:
            try:
                with open(path, "rb") as file:
                    while path not in self._copies:
                        chunk = await asyncio.to_thread(file.read, _CHUNK_BYTES)
                        there = await self.tell(actor.Append(path, chunk), str)
                        if len(chunk) < _CHUNK_BYTES:
                            self._copies[path] = there
            except OSError as error:
                raise ResourceError(f"Could not read the captured tensor {path}: {error.strerror}.") from None
        return self._copies[path]


async def soon(answer: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(answer, _ANSWER_SECONDS)
    except TimeoutError:
        raise Lost(f"it gave no answer in {_ANSWER_SECONDS:g} s") from None
