"""What the benchmark of whole workloads records."""

import statistics
from collections.abc import Iterable, Mapping

from msgspec import Struct

from benchmarks.speed.rows import Machine

LOADED = ("live", "frozen")  # the steps that time the bundle, in that mode


class Row(Struct, frozen=True, omit_defaults=True):
    """`seconds` is that of a build, a verification or a warm-up. `ms` is each timed run of the whole workload."""

    case: str
    machine: Machine
    step: str = ""
    tiny: bool = False
    seconds: float = 0.0
    ms: tuple[float, ...] = ()
    calls: dict[str, int] = {}  # of the timed runs, by the path that the loaded model took
    rules: tuple[str, ...] = ()
    error: str | None = None


def medians(rows: Iterable[Row]) -> dict[str, float]:
    """For the rows of one case, by step."""
    return {row.step: statistics.median(row.ms) for row in rows if row.ms}


def baseline(ms: Mapping[str, float]) -> str:
    """The step with the fastest way of using torch.compile, if any was timed."""
    return min((step for step in ms if step.startswith("compile")), key=ms.__getitem__, default="")


def speedups(rows: Iterable[Row]) -> dict[str, float]:
    """In each mode, over the baseline."""
    rival = baseline(ms := medians(rows))
    return {mode: ms[rival] / ms[mode] for mode in LOADED if rival and mode in ms}
