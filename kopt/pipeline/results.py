"""What the library's functions return. Each is also a command's `--json` output."""

from msgspec import Struct

from kopt.bundle.precompiled import Machine
from kopt.bundle.schema import BlockProfile, BuildRecord, Environment, Evidence, GateResult, Launch, Stitch


class Inspection(Struct, frozen=True):
    """A bundle's content, less its sources. `sha256` is the file's digest.

    `signed_by` is the id of the key that its signature names. Only `kopt.load(..., trusted_keys=...)` checks that.
    `precompiled` lists the machines for which it holds compiled code.
    """

    path: str
    sha256: str
    format: int
    stitch: Stitch
    evidence: tuple[Evidence, ...]
    build: BuildRecord
    signed_by: str | None = None
    precompiled: tuple[Machine, ...] = ()


class Verification(Struct, frozen=True):
    """The gates' results on this machine. `passed` means that none failed."""

    passed: bool
    evidence: Evidence


class RegionProfile(Struct, frozen=True):
    """A region's time against its floor, summed over `count` sites, and the rules that a build would try on it.

    `source` is the region as a replacement of plain ATen ops. `note` says why a build would try nothing, if so.
    """

    id: str
    ops: tuple[str, ...]
    count: int
    ms: float
    floor_ms: float
    rules: tuple[str, ...]
    note: str
    source: str


class GraphLaunches(Struct, frozen=True):
    """Inductor's launches for one graph of one example call, in order."""

    call: int
    fingerprint: str
    launches: tuple[Launch, ...]


class Explanation(Struct, frozen=True):
    """Where a model's time goes. Regions and blocks are ranked by time above their floor.

    A block names each of its regions by the fingerprint, which starts with the region's `id`.
    """

    model: str
    environment: Environment
    graphs: tuple[GraphLaunches, ...]
    regions: tuple[RegionProfile, ...]
    blocks: tuple[BlockProfile, ...] = ()


class CheckResult(Struct, frozen=True):
    """The gates' results for one replacement, up to the first that failed."""

    passed: bool
    region: str
    config: dict[str, bool | int | float | str | None]
    environment: Environment
    gates: tuple[GateResult, ...]
