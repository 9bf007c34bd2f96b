"""Every call of Ray's API, as jobs for the one worker that is the cluster's driver.

The build's own process cannot be the driver. Ray cannot be interrupted while it connects, it ends its process when the
head is lost, and the user may have a Ray connection of their own. A worker also holds no LLM key.
"""

import os
from typing import Any

from msgspec import Struct

from kopt.errors import ResourceError
from kopt.workers.job import Job
from kopt.workers.messages import Request
from kopt.workers.pool import PoolOptions
from kopt.workers.ray.actor import NodeActor, Outcome, installed_kopt

_RESTARTS = 2  # of an actor whose node is still up
_CLOSE_SECONDS = 10.0
_QUOTE_CHARACTERS = 300

_actors: dict[str, Any] = {}  # by node
_files: dict[str, Any] = {}  # references into the object store, by path
_pending: dict[Any, int] = {}  # the number of each order that is under way, by the reference to its outcome


class RayNode(Struct, frozen=True):
    """A machine of the cluster, with what it has free."""

    id: str
    name: str
    cpus: int
    gpus: int


class Join(Job[None], frozen=True):
    address: str
    folder: str

    def execute(self) -> None:
        import ray

        os.chdir(self.folder)  # Ray puts the working folder on the nodes' import paths
        ray.init(self.address, log_to_driver=False)


class ListNodes(Job[list[RayNode]], frozen=True):
    def execute(self) -> list[RayNode]:
        import ray

        def free_resources() -> dict[str, dict[str, float]]:
            """Ray sends a local function by value, so this runs on a node without kopt too."""
            from ray._private.state import available_resources_per_node

            return available_resources_per_node()

        # Only a process on the cluster can ask, and with a ray:// address this is none.
        free = ray.get(ray.remote(num_cpus=0)(free_resources).remote())
        nodes = [(node, free.get(node["NodeID"], {})) for node in ray.nodes() if node["Alive"]]
        return [
            RayNode(node["NodeID"], node["NodeName"], int(left.get("CPU", 0)), int(left.get("GPU", 0)))
            for node, left in nodes
        ]


class Reserve(Struct, frozen=True, tag=True):
    """Starts a node's actor, with `gpus` of its GPUs and a core for each worker. The node must have the same kopt."""

    node: RayNode
    gpus: int
    options: PoolOptions

    def start(self) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        devices = max(self.gpus, 1)
        actor: Any = ray.remote(
            num_cpus=min(self.node.cpus, devices * self.options.pool_size(devices, self.node.cpus)),
            num_gpus=self.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node.id, soft=False),
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
        )(NodeActor)
        _actors[self.node.id] = actor.remote(self.options, self.node.cpus, self.gpus)
        return _actors[self.node.id].check_kopt.remote(installed_kopt())


class Run(Struct, frozen=True, tag=True):
    node: RayNode
    device: int
    request: Request
    files: tuple[str, ...]
    affinity: str | None

    def start(self) -> Any:
        # Ray would fetch a top-level reference for every call. The actor fetches these only if it has no copy yet.
        files = {path: _stored(path) for path in self.files}
        return _actors[self.node.id].run.remote(self.device, self.request, files, self.affinity)


class Release(Struct, frozen=True, tag=True):
    """Ends a node's actor, whether or not that still answers, and so the jobs that it runs."""

    node: RayNode

    def start(self) -> Any:
        import ray

        closed = _actors[self.node.id].close.remote()
        ray.wait([closed], timeout=_CLOSE_SECONDS)
        ray.kill(_actors[self.node.id])
        return closed


Order = Reserve | Run | Release


class Exchange(Job[dict[int, Outcome]], frozen=True):
    """Starts the numbered orders, and gives the outcomes that have arrived since the last exchange."""

    orders: dict[int, Order]

    def execute(self) -> dict[int, Outcome]:
        import ray

        _pending.update({order.start(): number for number, order in self.orders.items()})
        ready = ray.wait(list(_pending), num_returns=len(_pending), timeout=0)[0] if _pending else []
        return {_pending.pop(reference): _outcome(reference) for reference in ready}


def _stored(path: str) -> Any:
    import numpy
    import ray

    if path not in _files:
        try:
            content = numpy.fromfile(path, numpy.uint8)  # which Ray hands to an actor without a copy
        except OSError as error:
            raise ResourceError(f"Could not read {path}: {error.strerror}.") from None
        _files[path] = ray.put(content)
    return _files[path]


def _outcome(reference: Any) -> Outcome:
    import ray

    try:
        return ray.get(reference)
    except Exception as error:  # noqa: BLE001 - a job's own failure comes as an outcome, so any error is the node's
        print(error)
        gone = isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ActorUnschedulableError)
        if gone and not getattr(error, "actor_init_failed", False):
            return Outcome(node_failure="it went down, or Ray stopped kopt's process on it")
        last_line = str(error).strip().rpartition("\n")[2]  # of the node's traceback
        return Outcome(node_failure=last_line[:_QUOTE_CHARACTERS].rstrip(".") or repr(error))
