"""What the results file holds for each problem and variant."""

from typing import Literal

from msgspec import Struct

from kopt.bundle.schema import LlmUse

# The first three are the KernelOPT paper's categories. The last is that of a row that times no call.
Outcome = Literal["optimised", "matched", "fallback", "slower", "failed", "timeout", "compiled"]
FAILURES = ("failed", "timeout")
NOISE = 0.03


class Machine(Struct, frozen=True):
    card: str
    cores: int
    torch: str
    triton: str
    commit: str | None = None


class Kernels(Struct, frozen=True):
    """One call on the GPU. Copies and fills count among its `launches`, and `graphs` are its replays of CUDA graphs."""

    ms: float
    launches: int
    graphs: int


class Side(Struct, frozen=True, omit_defaults=True):
    """One way of calling a model. `host_us` lasts until a call on an idle GPU returns, with its work still queued."""

    ms: float
    host_us: float
    kernels: Kernels | None = None


class Cold(Struct, frozen=True):
    """Busy seconds to import and make the model, and then for torch.compile to compile and tune it with no cache."""

    load_s: float
    compile_s: float


class Times(Struct, frozen=True, omit_defaults=True):
    """A loaded bundle against torch.compile with the same options.

    `other_baseline_ms` is torch.compile's time with CUDA graphs switched the other way, where that could be faster.
    `host_delay` is the share of the timing for which its thread had no core.
    A real model has the `sides` `kopt`, `compile` and, if frozen, `freezing`. `baseline` names the faster rival.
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
    baseline: str = "compile"
    sides: dict[str, Side] = {}


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`build_s` is the first build's time, and `cold` says that its caches were empty. `wall_s` covers every step.

    `busy_s` is the part of `build_s` in which the build was not just waiting for other cases.
    `device_s` is the case's share of the run's time: each second is split evenly among the cases that were running.
    An `invariant` problem has no product and calls no library, so TF32 and `--vendor keep` change nothing.
    `gated` is the speedup that the build's gate 4 measured, and `predicted` the one that the build expected there.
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
    busy_s: float | None = None
    cold: bool = False
    torch_compile: Cold | None = None
    predicted: float | None = None
    gated: float | None = None
    llm: LlmUse | None = None
    verified: bool = False
    wall_s: float | None = None
    device_s: float | None = None
    side_by_side: int = 1
    machine: Machine

    @property
    def speedup(self) -> float:
        """What it counts for. A kept baseline, a failure and a time-out all leave the user with torch.compile.

        A real model counts as it was timed even so: kopt's replay may be faster, and so may Inductor's freezing. So
        does any case that was found slower.
        """
        if not self.times or self.outcome in FAILURES:
            return 1.0
        return self.times.speedup if self.rules or self.times.sides or self.outcome == "slower" else 1.0


def classify(replaced: bool, speedup: float) -> Outcome:
    if speedup < 1 - NOISE:
        return "slower"
    if not replaced:
        return "fallback"
    return "optimised" if speedup > 1 + NOISE else "matched"
