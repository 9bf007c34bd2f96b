"""Which cases may start now. The estimates only order and admit cases, and enter no result."""

from collections.abc import Sequence

from msgspec import Struct

from benchmarks.speed.rows import NOISE
from benchmarks.speed.sets import VARIANTS, Case

GB = 10**9
_CONTEXTS = 3 * GB  # those of a build's processes, and the free blocks that they keep
_BULKY = 1 / 3  # of the memory
_MOST_BULKY = 2
_DEEP = 100  # distinct ops, which can take over ten minutes to compile and tune


class Size(Struct, frozen=True):
    """A problem's bytes, its ops, and how many of those differ. `flops` is absent if unknown.

    `largest` is the largest result of an op, and `heaviest` the largest weight. A `pointwise` problem has no other ops
    but reductions to one value.
    """

    inputs: int
    weights: int
    outputs: int
    largest: int
    ops: int
    distinct: int
    flops: dict[str, int] = {}
    half: bool = False
    heaviest: int = 0
    pointwise: bool = False

    @property
    def likes_cuda_graphs(self) -> bool:
        """A first guess, which the timing corrects: whether closing the gaps between launches repays a replay."""
        products_us = self.flops.get("conv", 0) / 2e8 + self.flops.get("matmul", 0) / 5e7
        work_us = (3 * self.inputs + self.weights + self.outputs) / 2e6 + products_us
        return 3 * self.ops - 20 - self.inputs / 2e6 > NOISE * work_us


class Task(Struct, frozen=True):
    """A case in the queue. `rank` is its place there, and it `is_retry` if it has run out of memory before."""

    case: Case
    size: Size
    rank: int = 0
    is_retry: bool = False

    @property
    def seconds(self) -> float:
        size = self.size
        return 40 + size.distinct + min(size.ops, 1000) / 10 + 3 * (size.inputs + size.weights + size.outputs) / GB

    @property
    def is_deep(self) -> bool:
        """Whether it is so long that its problem's variants, one after another, would outlast the rest of a run."""
        return self.size.distinct >= _DEEP

    @property
    def caches(self) -> str:
        """Cases that share caches go one after another, so that the first fills them for the rest."""
        variant = VARIANTS[self.case.variant]
        apart = not variant.builds or (self.is_deep and not variant.has_usual_baseline)
        return self.case.name if apart else self.case.problem

    @property
    def _expects_candidates(self) -> bool:
        """Whether candidates are to be expected for its large tensors."""
        variant = VARIANTS[self.case.variant]
        return self.is_retry or (variant.builds and not (self.size.pointwise or variant.vendor == "keep"))

    @property
    def held(self) -> int:
        """Bytes that it keeps while others have the device. A worker has its own copy, prepared weights and answers."""
        size = self.size
        worker = size.inputs + 2 * size.weights + min(3 * GB, 2 * size.largest) if self._expects_candidates else 0
        return (_CONTEXTS + size.inputs + size.weights + worker) * (2 if self.is_retry else 1)

    @property
    def spike(self) -> int:
        """Bytes more while it has the device, which one case does at a time: draws, reruns and float64."""
        size = self.size
        gates = 2 * size.inputs + 5 * size.heaviest + size.largest + min(10 * GB, 3 * max(size.inputs, size.largest))
        return 2 * size.largest + (gates if self._expects_candidates else 0)


def fit(tasks: Sequence[Task], memory: float) -> bool:
    return len(tasks) == 1 or sum(task.held for task in tasks) + max(task.spike for task in tasks) <= memory


def next_task(waiting: Sequence[Task], running: Sequence[Task], memory: float, seconds: float) -> Task | None:
    """Of those that fit in the memory and the time left: a deep one, the bulkiest, or else the first.

    The room that a bulky case leaves suits the next one, so no case has to hold up the others until there is room. Only
    a few go ahead of the rest at a time, since they would fill the memory and leave the device idle.
    """
    busy = {task.caches for task in running}
    firsts = {task.caches: task for task in reversed(waiting) if task.caches not in busy}
    due = [task for task in waiting if firsts.get(task.caches) is task]
    ready = [task for task in due if task.seconds <= seconds and fit([*running, task], memory)]

    def is_bulky(task: Task) -> bool:
        return task.held + task.spike > _BULKY * memory

    first = next((task for task in ready if not is_bulky(task)), None)
    if first and (first.is_deep or sum(map(is_bulky, running)) >= _MOST_BULKY):
        return first
    return max(filter(is_bulky, ready), key=lambda task: task.held + task.spike, default=first)
