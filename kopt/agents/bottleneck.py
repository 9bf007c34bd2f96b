"""What limits a region: the profiler's speed-of-light (SOL) figures, corrected by the roofline.

SOL says how busy a unit is, not whether its work is needed: an uncoalesced copy keeps the L2 cache 93% busy.
"""

from kopt.profile.schema import Counters

NEAR_OPTIMAL, MEMORY_BOUND, COMPUTE_BOUND = "near-optimal", "memory-bound", "compute-bound"
UNDERUTILISED = "underutilised"

_NEAR_FLOOR = 1.15
_FAR_FROM_FLOOR = 1.5
_HIGH_SOL = 80.0
_LOW_SOL = 40.0


def bottleneck(counters: Counters, ms: float, floor_ms: float, memory_bound: bool) -> tuple[str, str]:
    """Its name, and the reason in one sentence. `memory_bound` says whether bytes or products set the floor."""
    ratio = ms / floor_ms
    place = f"{ms:.3g} ms is {ratio:.2f}x the roofline floor of {floor_ms:.3g} ms"
    sol = weighted_sol(counters)
    if sol is None:
        if ratio <= _NEAR_FLOOR:
            return NEAR_OPTIMAL, f"{place}, so only doing less work can gain much."
        name, term = (MEMORY_BOUND, "memory traffic") if memory_bound else (COMPUTE_BOUND, "arithmetic")
        return name, f"{place}, which {term} sets (SOL was not measured)."
    compute, memory = sol
    facts = f"{place}, with memory SOL {memory:.0f}% and compute SOL {compute:.0f}%"
    if ratio <= _NEAR_FLOOR or (max(sol) > _HIGH_SOL and ratio <= _FAR_FROM_FLOOR):
        return NEAR_OPTIMAL, f"{facts}, so only doing less work can gain much."
    if max(sol) < _LOW_SOL:
        return UNDERUTILISED, f"{facts}, so the time goes to latency, small grids or launches."
    on_memory = memory_bound if memory == compute else memory > compute
    name, unit = (MEMORY_BOUND, "the memory system") if on_memory else (COMPUTE_BOUND, "arithmetic")
    if max(sol) <= _HIGH_SOL:
        return name, f"{facts}, so {unit} is the nearer limit."
    waste = "uncoalesced, repeated or intermediate traffic" if on_memory else "a slow pipeline or needless instructions"
    return name, f"{facts}, so {unit} is saturated by avoidable work, such as {waste}."


def weighted_sol(counters: Counters) -> tuple[float, float] | None:
    """Compute and memory SOL over all launches, each weighted by its duration; None if none was measured."""
    total = compute = memory = 0.0
    for kernel in counters.kernels:
        if kernel.duration_us and kernel.compute_sol is not None and kernel.memory_sol is not None:
            total += kernel.duration_us
            compute += kernel.duration_us * kernel.compute_sol
            memory += kernel.duration_us * kernel.memory_sol
    return (compute / total, memory / total) if total else None
