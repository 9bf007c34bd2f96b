"""`--ray`: choosing a cluster's nodes, and going on without those that fail."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import structs

from kopt.bundle.compat import kind
from kopt.bundle.schema import Environment
from kopt.capture.schema import Target
from kopt.errors import ResourceError, UsageError
from kopt.options import Options
from kopt.pipeline.device.jobs import DescribeDevice
from kopt.workers.job import JobFailed
from kopt.workers.pool import workers_each
from kopt.workers.ray import actor
from kopt.workers.ray.link import Link, Offer
from kopt.workers.ray.node import Node, soon
from kopt.workers.spread import Lane, Lost, OnModel, Spread


class Cluster(Spread):
    def __init__(self, options: Options, logs: Path, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        if options.devices:
            raise UsageError("--devices and --ray are two ways to spread a build. Give one of them.")
        super().__init__(options, logs, say, warn)
        self._link = Link(options.ray or "", logs)
        self._nodes: dict[Node, asyncio.Task[None]] = {}
        self._troubles: list[str] = []
        self._begun = False

    async def __aexit__(self, *exception: object) -> None:
        try:
            for task in self._nodes.values():
                task.cancel()
            await asyncio.gather(*self._nodes.values(), return_exceptions=True)
            await asyncio.gather(*(node.dismiss() for node in self._nodes))
        finally:
            self._link.close()

    async def find(self, on_model: OnModel) -> None:
        self._say(f"Joining the Ray cluster at {self._options.ray}")
        await self._link.connect()

    async def enlist(self, target: Target) -> None:
        """Returns once one node is ready. The others join as they are."""
        try:
            offers = msgspec.msgpack.decode(await soon(self._link.ask("survey")), type=list[Offer])
        except Lost as lost:
            raise ResourceError(f"Could not list the Ray cluster's nodes: {lost}. Check `ray status`.") from None
        for node in [Node(self._link, offer) for offer in offers]:
            self._nodes[node] = asyncio.create_task(self._employ(node, target.environment))
            self._nodes[node].add_done_callback(lambda _: self._changed.set())
        while not self._lanes:
            await self._next_change()
        for trouble in self._troubles:
            self._warn(trouble)
        self._begun = True
        self._say(f"The model's own jobs run here, on {target.environment.name}")

    async def _next_change(self) -> None:
        ended = [task.result() for task in self._nodes.values() if task.done()]  # raises what a task did
        if len(ended) == len(self._nodes):
            state = "has no usable node left" if self._begun else "has no usable node"
            raise ResourceError(
                f"The Ray cluster at {self._options.ray} {state}. {''.join(f'{one} ' for one in self._troubles)}"
                "Add a node like this machine, or drop --ray. Finished jobs are kept in the journal."
            )
        await super()._next_change()

    async def _employ(self, node: Node, model: Environment) -> None:
        """A node's whole part in the build."""
        try:
            node.lanes = await self._vet(node, model)
        except (Lost, JobFailed) as error:
            node.lose(str(error).rstrip("."))
            self._report(f"Node {node.name} is not used: {node.lost.result()}.")
        else:
            self._lanes += node.lanes
            self._changed.set()
            self._say(f"Node {node.name} takes candidates on {len(node.lanes)} x {model.name}")
            why = await asyncio.shield(node.lost)
            self._report(f"Node {node.name} was lost: {why}.")
        await node.dismiss()

    async def _vet(self, node: Node, model: Environment) -> list[Lane]:
        """A lane for each of its devices that is like the model's. Raises Lost if it has none."""
        on_gpu = model.device == "cuda"
        if not (devices := node.offer.gpus if on_gpu else min(1, node.offer.cpus)):
            raise Lost(f"it has no free {'GPU' if on_gpu else 'CPU'}")
        size = workers_each(self._options.workers, devices, node.offer.cpus)
        share = structs.replace(node.offer, cpus=min(node.offer.cpus, size * devices), gpus=devices if on_gpu else 0)
        await node.hire(share)
        variables = await node.tell(actor.Open(share.gpus, size, self._options.job_timeout), dict[str, str])
        if unlike := _differences(variables, actor.precision_variables()):
            raise Lost(unlike)
        faults = await asyncio.gather(*(_fault(node, device, model) for device in range(devices)))
        if node.lost.done() or all(faults):
            raise Lost(faults[0])
        for device, fault in enumerate(faults):
            if fault:
                self._report(f"GPU {device} of node {node.name} is not used: {fault}.")
        return [Lane(size, functools.partial(node.run, device)) for device, fault in enumerate(faults) if not fault]

    def _report(self, trouble: str) -> None:
        """Until a node is ready, troubles are kept for the one error that lists them all."""
        self._troubles.append(trouble)
        if self._begun:
            self._warn(trouble)


async def _fault(node: Node, device: int, model: Environment) -> str:
    try:
        return _differences(_facts(await node.run(device, DescribeDevice(model))), _facts(model))
    except (Lost, JobFailed) as error:
        return str(error).rstrip(".")


def _facts(environment: Environment) -> dict[str, str]:
    facts = {"the device": kind(environment), "torch": environment.torch, "Triton": environment.triton}
    return facts | {f"the flag {flag}": value for flag, value in environment.precision.items()}


def _differences(there: dict[str, str], here: dict[str, str]) -> str:
    unlike = [what for what in here if what in there and there[what] != here[what]]
    return ", ".join(f"{what} is {there[what]} there and {here[what]} here" for what in unlike)
