"""Which cases may start now. The estimates only order and admit cases, and enter no result."""

from collections.abc import Sequence

from msgspec import Struct

from benchmarks.sets import Case

GB = 10**9
_CONTEXTS = 2 * GB  # those of a build's processes


class Size(Struct, frozen=True):
    """A problem's bytes, its largest tensor, its ops, and how many of those differ. `flops` is absent if unknown."""

    inputs: int
    weights: int
    outputs: int
    largest: int
    ops: int
    distinct: int
    flops: dict[str, int] = {}
    half: bool = False

    @property
    def likes_cuda_graphs(self) -> bool:
        """A first guess, which the timing corrects: whether launches take longer than the work and copying inputs."""
        work_us = (3 * self.inputs + self.weights + self.outputs) / 2e6 + sum(self.flops.values()) / 5e7
        return 10 * self.ops > work_us


class Task(Struct, frozen=True):
    """A case in the queue. `rank` is its place there, and a `cramped` one has run out of memory before."""

    case: Case
    size: Size
    rank: int = 0
    cramped: bool = False

    @property
    def seconds(self) -> float:
        size = self.size
        return 40 + size.distinct + min(size.ops, 1000) / 10 + 3 * (size.inputs + size.weights + size.outputs) / GB

    @property
    def held(self) -> int:
        """Bytes that it keeps while others have the device: the model's process and a worker each hold a copy."""
        size = self.size
        return (_CONTEXTS + 2 * (size.inputs + size.weights + size.largest)) * (3 if self.cramped else 1)

    @property
    def spike(self) -> int:
        """Bytes more while it has the device, which one case does at a time: draws, references and float64."""
        return 4 * self.size.largest


def fit(tasks: Sequence[Task], memory: float) -> bool:
    return len(tasks) == 1 or sum(task.held for task in tasks) + max(task.spike for task in tasks) <= memory


def next_task(waiting: Sequence[Task], running: Sequence[Task], memory: float, seconds: float) -> Task | None:
    """The first that fits in the memory and the time left, and would not hold up a larger one ahead of it."""
    blocked = None
    for task in waiting:
        # A problem's variants go one after another, so that the first fills the caches for the rest.
        if task.seconds > seconds or any(other.case.problem == task.case.problem for other in running):
            continue
        if not fit([*running, task], memory):
            blocked = blocked or task
        elif not blocked or fit([blocked, task, *(other for other in running if other.rank > blocked.rank)], memory):
            return task
    return None
