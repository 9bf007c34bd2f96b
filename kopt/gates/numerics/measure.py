"""The rules that judge one output against its reference, and the words for a failure."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kopt.errors import Cause
from kopt.gates.numerics.yardstick import Reference, flat, pool, row_peaks

RHO = 10.0
GROUP_RHO = 20.0
RMS = 4.0
RMS_16_BIT = 1.5
RMS_VALUES = 256

_CAP = 1e30  # JSON has no infinity


@dataclass(frozen=True)
class Verdict:
    """`fault` is None where all rules hold. `excess` is how many times its bound the worst ratio is."""

    fault: str | None = None
    rho: float | None = None
    group_rho: float | None = None
    rms_ratio: float | None = None
    excess: float = math.inf
    cause: Cause | None = None

    def then(self, other: "Verdict") -> "Verdict":
        """The first fault, and the worst of each ratio."""
        first = self if self.fault else other
        pairs = (self.rho, other.rho), (self.group_rho, other.group_rho), (self.rms_ratio, other.rms_ratio)
        rho, group_rho, rms_ratio = (max((x for x in pair if x is not None), default=None) for pair in pairs)
        return Verdict(first.fault, rho, group_rho, rms_ratio, first.excess, first.cause)


def measure(reference: Reference, output: Tensor, uneven: bool = False, tolerance: float | None = None) -> Verdict:
    """Judges an output of the right shape and dtype. A fault reads on from the output's name."""
    sixteen_bit = output.dtype.to_real().itemsize <= 2
    output = flat(output)
    if not output.is_floating_point():
        return _equal(reference, output)
    if fault := _not_finite_as_required(reference, output):
        return Verdict(fault)
    if reference.order is None or reference.groups is None:
        return Verdict()
    error = reference.exact - output
    if reference.skipped is not None:
        error.masked_fill_(reference.skipped, 0)
    groups = pool(row_peaks(error)[reference.order], reference.pooled)
    found = torch.stack([groups.max(), (groups / reference.groups).max(), torch.linalg.vector_norm(error)]).tolist()
    if not math.isfinite(found[2]) and (fault := finiteness(reference, output)):
        return Verdict(fault)
    ratios = found[0] / reference.worst, found[1], found[2] / reference.norm
    rho, group_rho, rms = (min(ratio, _CAP) for ratio in ratios)
    if tolerance is not None:
        if rho <= RHO or not (wrong := error.abs_() > tolerance * (1 + reference.exact.abs())).any():
            return Verdict(rho=rho)
        fault = f"is outside the tolerance, and {_too(rho, RHO)} in {where(wrong)}"
        return Verdict(fault, rho, excess=rho / RHO, cause=Cause.IMPRECISE)

    rms_bound = RMS_16_BIT if sixteen_bit else RMS
    by_peak, by_rms = not uneven, not uneven and reference.count >= RMS_VALUES
    excess = max(by_peak * rho / RHO, group_rho / GROUP_RHO, by_rms * rms / rms_bound)
    cause: Cause | None = Cause.IMPRECISE
    if by_peak and rho > RHO:
        fault = f"fails the maximum norm: {_too(rho, RHO)} in {where(error.abs_() > RHO * reference.worst)}"
    elif group_rho > GROUP_RHO:
        wrong = _beyond_groups(reference, error)
        fault = f"fails among rows of like size: {_too(group_rho, GROUP_RHO)} in {where(wrong)}"
        cause = Cause.NEAR_MISS
    elif by_rms and rms > rms_bound:
        wrong = error.abs_() > rms_bound * reference.norm / math.sqrt(reference.count)
        fault = f"fails the RMS rule: {_too(rms, rms_bound)} in {where(wrong)}"
    cause = cause if fault else None
    return Verdict(fault, rho if by_peak else None, group_rho, rms if by_rms else None, excess, cause)


def finiteness(reference: Reference, output: Tensor) -> str | None:
    """A fault where the output is not finite, though float64, eager and torch.compile are."""
    wrong = ~flat(output).isfinite()
    if reference.skipped is not None:
        wrong &= ~reference.skipped
    if not wrong.any():
        return None
    return (
        f"is NaN or infinite where the reference is finite, in {where(wrong)}. Memory that was never written, "
        "and memory outside a tensor, reads as NaN here"
    )


def where(wrong: Tensor) -> str:
    """The pattern of the marked positions, such as `6 of 40 values: only the last 3 of 20 columns`."""
    count, total = int(wrong.count_nonzero()), wrong.numel()
    if count == total:
        return "every value" if total > 1 else "its one value"
    patterns = []
    for dim, size in enumerate(wrong.shape):
        others = [other for other in range(wrong.dim()) if other != dim]
        hit = (wrong.any(dim=others) if others else wrong).nonzero().flatten()
        if pattern := _pattern(hit, size, _axis(dim, wrong.dim())):
            patterns.append(pattern)
    return f"{count} of {total} values" + (f": only {' and '.join(patterns)}" if patterns else ", scattered")


def _axis(dim: int, dims: int) -> str:
    if dims == 1:
        return "positions"
    return "columns" if dim == dims - 1 else "rows" if dim == dims - 2 else f"indices of dimension {dim}"


def _pattern(hit: Tensor, size: int, axis: str) -> str | None:
    count = len(hit)
    if count in (0, size):
        return None
    first, last = int(hit[0]), int(hit[-1])
    if last - first + 1 == count and (first == 0 or last == size - 1):
        return f"the {'first' if first == 0 else 'last'} {count} of {size} {axis}"
    if count <= 3:
        return f"{axis} {hit.tolist()} of {size}"
    if bool((hit.diff() == hit[1] - hit[0]).all()):
        return f"{axis} {first} to {last} of {size}" + (
            f" in steps of {step}" if (step := int(hit[1]) - first) > 1 else ""
        )
    return f"{axis} between {first} and {last} of {size}" if last - first < size / 2 else None


def _too(ratio: float, bound: float) -> str:
    return f"its error is {ratio:.3g} times the yardstick (at most {bound:g} passes),"


def _equal(reference: Reference, output: Tensor) -> Verdict:
    wrong = output != reference.exact
    if reference.free is not None:
        wrong &= ~reference.free
    if not wrong.any():
        return Verdict()
    # Near ties are costly to find, so they are sought only once a value differs.
    return Verdict(f"differs from the reference where that has no near tie, in {where(wrong)}", excess=1.0)


def _not_finite_as_required(reference: Reference, output: Tensor) -> str | None:
    if reference.skipped is None or reference.free is None or reference.firm is None:
        return None
    required = reference.skipped & ~reference.free
    if (wrong := required & output.isfinite()).any():
        return f"is finite where the reference is NaN or infinite, in {where(wrong)}"
    if (wrong := reference.firm & reference.exact.isnan() & output.isinf()).any():
        return f"is infinite where the reference is NaN, in {where(wrong)}"
    if (wrong := reference.firm & reference.exact.isinf() & (output != reference.exact)).any():
        return f"is not the infinity that the reference has, in {where(wrong)}"
    return None


def _beyond_groups(reference: Reference, error: Tensor) -> Tensor:
    """The values whose error is over their group's bound."""
    assert reference.order is not None and reference.groups is not None
    merged = len(row_peaks(error))
    group = torch.arange(len(reference.order), device=error.device) // reference.pooled
    bounds = error.new_full((merged,), math.inf)
    bounds[reference.order] = GROUP_RHO * reference.groups[group.clamp_(max=len(reference.groups) - 1)]
    shape = error.shape if error.dim() == 1 else (*error.shape[:-1], 1)
    rows = torch.arange(math.prod(shape), device=error.device) // (math.prod(shape) // merged)
    return error.abs_() > bounds[rows.clamp_(max=merged - 1)].view(shape)
