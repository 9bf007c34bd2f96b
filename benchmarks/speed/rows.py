"""What the results file holds for each problem and variant."""

from typing import Literal

from msgspec import Struct

# The first three are the KernelOPT paper's categories.
Outcome = Literal["optimised", "matched", "fallback", "slower", "failed", "timeout"]
FAILURES = ("failed", "timeout")
NOISE = 0.03


class Machine(Struct, frozen=True):
    card: str
    cores: int
    torch: str
    triton: str
    commit: str | None = None


class Times(Struct, frozen=True, omit_defaults=True):
    """A loaded bundle against torch.compile with the same options.

    `other_baseline_ms` is torch.compile's time with CUDA graphs switched the other way, where that could be faster.
    `host_delay` is the share of the timing for which its thread had no core.
    """

    baseline_ms: float
    kopt_ms: float
    speedup: float
    interval: tuple[float, float]
    prepared_bytes: int
    queued_speedup: float | None = None
    other_baseline_ms: float | None = None
    floor_ms: float | None = None
    host_delay: float | None = None


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`build_s` is the first build's time, and `cold` says that its caches were empty. `wall_s` covers every step.

    `device_s` is the case's share of the run's time: each second is split evenly among the cases that were running.
    An `invariant` problem has no product and calls no library, so TF32 and `--vendor keep` change nothing.
    """

    problem: str
    variant: str
    outcome: Outcome
    cause: str = ""
    rules: tuple[str, ...] = ()
    blind: bool = False
    invariant: bool = False
    cuda_graphs: bool = False
    times: Times | None = None
    build_s: float | None = None
    cold: bool = False
    verified: bool = False
    wall_s: float | None = None
    device_s: float | None = None
    side_by_side: int = 1
    machine: Machine

    @property
    def speedup(self) -> float:
        """What it counts for. A kept baseline, a failure and a time-out all leave the user with torch.compile."""
        return self.times.speedup if self.times and self.rules and self.outcome not in FAILURES else 1.0


def classify(replaced: bool, speedup: float) -> Outcome:
    if speedup < 1 - NOISE:
        return "slower"
    if not replaced:
        return "fallback"
    return "optimised" if speedup > 1 + NOISE else "matched"
