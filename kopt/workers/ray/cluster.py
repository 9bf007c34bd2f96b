"""Choosing a Ray cluster's nodes, and going on without those that fail.

Ray places the actors, moves the jobs' files, notices a dead node and restarts a dead actor. It has no way to send a
call to whichever of several actors is free, so the Balancer does that, as it does for local GPUs.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from kopt.errors import ResourceError
from kopt.progress import Progress
from kopt.workers.balancer import Balancer, Device, NodeLost, RunJob
from kopt.workers.job import Job, JobFailed, result_type
from kopt.workers.messages import Request
from kopt.workers.pool import PoolOptions
from kopt.workers.ray.connection import Connection
from kopt.workers.ray.driver import Order, RayNode, Release, Reserve, Run

# Runs jobs on a device, and says why it is not to be used. Empty if it is fit.
Vet = Callable[[RunJob], Awaitable[str]]

_RESERVE_SECONDS = 60.0
_RELEASE_SECONDS = 10.0


class Cluster(Balancer):
    """Call `join`, and then `reserve`."""

    def __init__(self, address: str, options: PoolOptions, log_dir: Path, progress: Progress) -> None:
        super().__init__()
        self._address, self._options, self._progress = address, options, progress
        self._connection = Connection(address, log_dir)
        self._reserved: dict[RayNode, list[Device]] = {}  # a node has no device until it is vetted
        self._vetting: list[asyncio.Task[None]] = []
        self._troubles: list[str] = []
        self._begun = False

    async def join(self) -> None:
        self._progress.say(f"Joining the Ray cluster at {self._address}")
        await self._connection.open()

    async def reserve(self, gpus: bool, vet: Vet) -> None:
        """Takes every free GPU, or else CPUs. Returns once one node is ready, and the others join as they are."""
        for node in await self._connection.list_nodes():
            self._vetting.append(asyncio.create_task(self._add(node, gpus, vet)))
            self._vetting[-1].add_done_callback(lambda _: self._changed.set())
        while not self._devices:
            await self._next_change()
        for trouble in self._troubles:
            self._progress.warn(trouble)
        self._begun = True

    async def close(self) -> None:
        try:
            for task in self._vetting:
                task.cancel()
            await asyncio.gather(*self._vetting, return_exceptions=True)
            await asyncio.gather(*map(self._release, list(self._reserved)))
        finally:
            await self._connection.close()

    async def _next_change(self) -> None:
        vetted = [task.result() for task in self._vetting if task.done()]  # raises what a task did
        if len(vetted) == len(self._vetting) and not self._devices:
            state = "has no usable node left" if self._begun else "has no usable node"
            raise ResourceError(
                f"The Ray cluster at {self._address} {state}. {''.join(f'{one} ' for one in self._troubles)}"
                "Add a node like this machine, or drop --ray. Finished jobs are kept in the journal."
            )
        await super()._next_change()

    async def _add(self, node: RayNode, gpus: bool, vet: Vet) -> None:
        try:
            devices = await self._fit_devices(node, gpus, vet)
        except NodeLost as why:
            self._report(f"Node {_label(node)} is not used: {why}.")
            await self._release(node)
            return
        self._reserved[node] = devices
        self._devices += devices
        self._progress.say(f"Node {_label(node)} takes jobs on {f'{len(devices)} of its GPUs' if gpus else 'its CPU'}")

    async def _fit_devices(self, node: RayNode, gpus: bool, vet: Vet) -> list[Device]:
        """Raises NodeLost if there is none."""
        if not (count := node.gpus if gpus else min(1, node.cpus)):
            raise NodeLost(f"it has no free {'GPU' if gpus else 'CPU'}")
        self._reserved[node] = []
        try:
            await asyncio.wait_for(self._send(Reserve(node, count if gpus else 0, self._options)), _RESERVE_SECONDS)
        except TimeoutError:
            raise NodeLost(f"it gave no answer in {_RESERVE_SECONDS:g} s") from None

        async def fault_of(device: int) -> str:
            try:
                return await vet(functools.partial(self._run_on, node, device))
            except JobFailed as failed:
                return str(failed).rstrip(".")

        faults = await asyncio.gather(*map(fault_of, range(count)))
        if all(faults):
            raise NodeLost(faults[0])
        for device, fault in enumerate(faults):
            if fault:
                self._report(f"GPU {device} of node {_label(node)} is not used: {fault}.")
        size, fit = self._options.pool_size(count, node.cpus), [i for i, fault in enumerate(faults) if not fault]
        return [Device(size, functools.partial(self._run_or_drop, node, device)) for device in fit]

    async def _run_or_drop(self, node: RayNode, device: int, job: Job[Any], affinity: str | None) -> Any:
        try:
            return await self._run_on(node, device, job, affinity)
        except NodeLost as why:
            if node in self._reserved:
                self._report(f"Node {_label(node)} was lost: {why}.")
                await self._release(node)
            raise NodeLost(f"{_label(node)}: {why}") from None

    async def _run_on(self, node: RayNode, device: int, job: Job[Any], affinity: str | None) -> Any:
        result = await self._send(Run(node, device, Request.of(job), job.input_files(), affinity))
        return msgspec.msgpack.decode(result, type=result_type(job))

    async def _release(self, node: RayNode) -> None:
        if (devices := self._reserved.pop(node, None)) is not None:
            self._devices = [device for device in self._devices if device not in devices]
            with contextlib.suppress(ResourceError, TimeoutError):
                await asyncio.wait_for(self._send(Release(node)), _RELEASE_SECONDS)

    async def _send(self, order: Order) -> bytes:
        outcome = await self._connection.send(order)
        if outcome.node_failure is not None:
            raise NodeLost(outcome.node_failure)
        if outcome.job_failure:
            raise JobFailed(*outcome.job_failure)
        return outcome.result

    def _report(self, trouble: str) -> None:
        """Until a node is ready, troubles are kept for the one error that lists them all."""
        self._troubles.append(trouble)
        if self._begun:
            self._progress.warn(trouble)


def _label(node: RayNode) -> str:
    return f"{node.name} ({node.id[:8]})"
