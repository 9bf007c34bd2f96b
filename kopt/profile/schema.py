"""What profiling a model or a region gives, as plain data. Imports no torch."""

from typing import Literal

from msgspec import Struct

from kopt.bundle.schema import Launch
from kopt.profile.roofline import Ceilings


class Profile(Struct, frozen=True):
    """Launches by call and graph, and their sources by name, likewise.

    `inlined` holds, likewise, the ops whose results Inductor computes where they are read, and never stores.
    """

    launches: tuple[tuple[tuple[Launch, ...], ...], ...]
    sources: tuple[tuple[dict[str, str], ...], ...]
    ceilings: Ceilings
    inlined: tuple[tuple[tuple[int, ...], ...], ...] = ()


class Advice(Struct, frozen=True):
    """One of Nsight Compute's rules. `speedup` is its estimate in percent: of the run time, or of one unit's work."""

    name: str
    text: str
    speedup: float | None = None
    scope: Literal["global", "local", ""] = ""


class KernelCounters(Struct, frozen=True):
    """One launch. SOL and occupancy are percentages of the peak, and a field is None where it was not measured."""

    name: str
    duration_us: float | None = None
    compute_sol: float | None = None
    memory_sol: float | None = None
    occupancy: float | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    shared_bytes: int | None = None
    grid: str = ""
    block: str = ""
    advice: tuple[Advice, ...] = ()


class Counters(Struct, frozen=True):
    """Where `source` is not `ncu`, `note` says why, and kernels hold only what the compiler reports."""

    source: Literal["ncu", "compiler"]
    kernels: tuple[KernelCounters, ...]
    note: str = ""
