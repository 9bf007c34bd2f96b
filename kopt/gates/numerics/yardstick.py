"""How much error each value of an output may have: the float64 answer, and the yardstick beside it."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from kopt.graph import tensors

GROUP_VALUES = 64
_MEDIAN_SAMPLE = 2**16
_SORTED_ROWS = 2**22


@dataclass(frozen=True)
class Reference:
    """One output's float64 value, with what the rules need of its yardstick. A row is a run along the last dimension.

    `free` marks values that may be anything, and `skipped` those and the ones that are not finite. None means none.
    `firm` marks those where float64, eager and torch.compile all give NaN, or all give the same infinity.
    """

    exact: Tensor
    free: Tensor | None = None
    skipped: Tensor | None = None
    firm: Tensor | None = None
    agreed: float = 1.0  # the share of values on whose finiteness float64, eager and torch.compile agree
    count: int = 0  # the values that are measured
    peak: float = 0.0  # the largest of them
    worst: float = 0.0  # the largest yardstick
    norm: float = 0.0  # the largest 2-norm among the yardstick's sources
    carriers: float = 0.0  # how many rows, in effect, make up that norm
    order: Tensor | None = None  # the rows, sorted
    pooled: int = 1  # rows in a group
    groups: Tensor | None = None  # each group's yardstick

    @property
    def nbytes(self) -> int:
        held = (getattr(self, field.name) for field in fields(self))
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))


def flat(tensor: Tensor) -> Tensor:
    """The form in which an output is measured: real, with at least one dimension, in a dtype that has arithmetic."""
    tensor = torch.atleast_1d(tensors.as_real(tensor.detach()))
    return tensor.half() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def row_peaks(values: Tensor) -> Tensor:
    """Each row's largest magnitude. In a vector, each value is a row. Neighbours merge where rows are very many."""
    peaks = values.abs() if values.dim() == 1 else torch.linalg.vector_norm(values, math.inf, dim=-1).flatten()
    return pool(peaks, -(-len(peaks) // _SORTED_ROWS))


def pool(values: Tensor, size: int) -> Tensor:
    """The largest of each `size` values in turn. Leftovers join the last group."""
    if size == 1:
        return values
    head = max(len(values) // size - 1, 0) * size
    return torch.cat([values[:head].view(-1, size).amax(1), values[head:].amax(0, keepdim=True)])


class Ties:
    """Gathers the reference of an integer or boolean output: a value is free where any source gave another."""

    def __init__(self, exact: Tensor, eager: Tensor, compiled: Tensor) -> None:
        self.exact = flat(exact)
        self.free = (flat(eager) != self.exact) | (flat(compiled) != self.exact)

    def add(self, moved: Tensor) -> None:
        self.free |= flat(moved) != self.exact

    def finish(self) -> Reference:
        return Reference(self.exact, self.free)


class Yardstick:
    """Gathers the reference of a float output, one source at a time, so that no source need be kept.

    `reached` marks the values that depend on a planted NaN.
    """

    def __init__(self, exact: Tensor, eager: Tensor, compiled: Tensor, reached: Tensor | None = None) -> None:
        self.limits = torch.finfo(eager.dtype)
        exact, eager, compiled = flat(exact).double(), flat(eager), flat(compiled)
        self.exact, self.count, self.agreed = exact, exact.numel(), 1.0
        self.free: Tensor | None = None
        self.skipped: Tensor | None = None
        self.firm: Tensor | None = None
        rounded = exact.to(eager.dtype) if eager.dtype == torch.float16 else exact
        sums = (x.sum(dtype=torch.promote_types(x.dtype, torch.float32)) for x in (rounded, eager, compiled))
        if not math.isfinite(sum(sums)):
            self._set_aside(eager, compiled, reached)
        self.spots = tensors.spots(exact, _MEDIAN_SAMPLE)
        self.norms: list[Tensor] = []
        self.sample = exact.new_zeros(len(self.spots))
        measured = exact if self.skipped is None else exact.masked_fill(self.skipped, 0)
        self.peaks = row_peaks(measured)
        self.conditioning = self._source(measured, self.limits.eps / 2, self.peaks)
        self.errors = torch.maximum(self._change(eager), self._change(compiled))

    def add(self, moved: Tensor) -> None:
        """Counts a float64 run on jittered inputs."""
        self.conditioning = torch.maximum(self.conditioning, self._change(flat(moved)))

    def finish(self) -> Reference:
        # GPUs flush float32 and bfloat16 subnormals to zero; float16 keeps its own.
        least = self.limits.tiny * (self.limits.eps / 2 if self.limits.tiny > 1e-30 else 1)
        conditioning = torch.maximum(self.conditioning, self._at_zeros()).clamp_(min=least)
        rows = torch.arange(len(conditioning), device=conditioning.device)
        if self.skipped is not None:
            rows = rows[row_peaks((~self.skipped).float()) > 0]
        if not len(rows):
            return Reference(self.exact, self.free, self.skipped, self.firm, self.agreed)
        # Sorting by eager's and torch.compile's errors too would gather the rows where both were right by luck.
        order = rows[conditioning[rows].argsort(stable=True)]
        pooled = -(-GROUP_VALUES * len(rows) // self.count)
        yardsticks = torch.maximum(conditioning, self.errors)[order]
        groups = pool(yardsticks, pooled)
        squares = (yardsticks / groups.max()).square_()
        carriers = squares.sum().square() / squares.square().sum()
        peak, worst, carried, *norms = torch.stack([self.peaks.max(), groups.max(), carriers, *self.norms]).tolist()
        sizes = self.count, peak, worst, max(*norms, least * math.sqrt(self.count)), carried
        return Reference(self.exact, self.free, self.skipped, self.firm, self.agreed, *sizes, order, pooled, groups)

    def _set_aside(self, eager: Tensor, compiled: Tensor, reached: Tensor | None) -> None:
        finite = self.exact.isfinite()
        free = (eager.isfinite() != finite) | (compiled.isfinite() != finite)
        # Where the exact value rounds to an infinity, float64 does not agree with a finite result.
        free |= finite & self.exact.to(eager.dtype).isinf()
        self.agreed = 1 - int(free.count_nonzero()) / free.numel()
        if reached is not None:
            free |= self.exact.isnan() & ~reached
        alike = ((eager == compiled) & (eager == self.exact)) | (eager.isnan() & compiled.isnan() & self.exact.isnan())
        self.firm = alike & ~(finite | free)
        self.free, self.skipped = free, free | ~finite
        self.count -= int(self.skipped.count_nonzero())

    def _change(self, other: Tensor) -> Tensor:
        change = (self.exact - other).nan_to_num_(0, 0, 0)
        if self.skipped is not None:
            change.masked_fill_(self.skipped, 0)
        return self._source(change, 1, row_peaks(change))

    def _source(self, values: Tensor, factor: float, peaks: Tensor) -> Tensor:
        self.norms.append(torch.linalg.vector_norm(values) * factor)
        self.sample = torch.maximum(self.sample, values.take(self.spots).abs() * factor)
        return peaks * factor

    def _at_zeros(self) -> Tensor:
        """For each row with an exact zero, the median yardstick of the other values."""
        others = self.exact.take(self.spots) != 0
        if self.skipped is not None:
            others &= ~self.skipped.take(self.spots)
        median = self.sample.where(others, math.nan).nanmedian().nan_to_num(0)
        zeros = self.exact == 0
        rows = zeros if zeros.dim() == 1 else zeros.any(-1).flatten()
        return row_peaks(rows * median)
