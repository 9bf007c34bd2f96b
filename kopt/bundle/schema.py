"""The content of a bundle, format version 2. docs/bundle-format.md is its specification."""

from typing import Any, Literal

from msgspec import Struct

from kopt.errors import Cause

FORMAT_VERSION = 2
ASSUMED_MULTIPROCESSORS = 132  # an H100 SXM's, for where there is no GPU to ask

Setting = bool | int | float | str | None


class Manifest(Struct, frozen=True):
    """manifest.json: the format version, the release that wrote it, and every other member's SHA-256."""

    format: int
    kopt: str
    members: dict[str, str]


class TensorType(Struct, frozen=True):
    """A tensor argument. A string in `shape` or `stride` is an expression over the call's bounds."""

    shape: tuple[int | str, ...]
    stride: tuple[int | str, ...]
    dtype: str
    device: str


class Argument(Struct, frozen=True, omit_defaults=True):
    """One leaf of a call's arguments, such as `0` or `mask`: a tensor, or the description of another value.

    A whole number that varies has `size`, an expression over the call's bounds. An `inner` leaf lies inside an object,
    such as a cache. A call may have inner leaves that the bundle does not list.
    """

    path: str
    tensor: TensorType | None = None
    value: str | None = None
    size: str | None = None
    inner: bool = False


class Form(Struct, frozen=True, omit_defaults=True):
    """How to make a value that is like one of a call's. `type` is its class, as `module:name`.

    A container or an object has `items`, and a constant or a class has `text`. A tensor has the type of the leaf at its
    path, and as `text` the path of an earlier leaf that is the same tensor, if there is one.
    """

    type: str
    text: str = ""
    items: tuple[tuple[int | str, "Form"], ...] = ()
    inference: bool = False


class Mode(Struct, frozen=True, omit_defaults=True):
    """Whether a call runs in inference mode, and the dtype of autocast for each kind of device where that is on."""

    inference: bool = False
    autocast: tuple[tuple[str, str], ...] = ()


class Example(Struct, frozen=True):
    """What a warm-up needs to make a call up. `arguments` go by position or name. `sizes` are those that were gated."""

    arguments: tuple[tuple[int | str, Form], ...]
    mode: Mode = Mode()
    sizes: tuple[dict[str, int], ...] = ()


class Bound(Struct, frozen=True):
    """The inclusive range of a named dimension."""

    name: str
    min: int
    max: int


class Launch(Struct, frozen=True):
    """One call in Inductor's output: a generated kernel (`triton`, or `cpp` on a CPU) or a library call."""

    name: str
    kind: Literal["triton", "cpp", "vendor"]
    ms: float
    nodes: tuple[int, ...]
    ops: tuple[str, ...]


class Placement(Struct, frozen=True):
    """Where one replacement goes in a graph, by node number, and the launches that computed those nodes."""

    replacement: str
    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    displaces: tuple[Launch, ...] = ()


class StitchedGraph(Struct, frozen=True):
    """One ATen graph of a call. Without placements, it is compiled as torch.compile would."""

    fingerprint: str
    placements: tuple[Placement, ...] = ()


class CoveredCall(Struct, frozen=True):
    """A call that the evidence covers. A model with graph breaks has several graphs.

    With `bounds` it has one graph, and there is a call for each graph that torch needs to span them. The placements
    apply where the product of the dimensions is at least `least`. `generated` is the Triton that a Helion kernel
    generates for the call. With `recurrent`, each LSTM, GRU or RNN is traced as one op, and does not break the graph.
    `entry` is the path of the module that is called, and empty for the model itself.
    """

    arguments: tuple[Argument, ...]
    graphs: tuple[StitchedGraph, ...]
    bounds: tuple[Bound, ...] = ()
    least: int = 0
    generated: str | None = None
    recurrent: bool = False
    entry: str = ""
    example: Example | None = None


class Replacement(Struct, frozen=True):
    """The source in kernels/<id>.py, and how it is called.

    `region` is the fingerprint of the region that it stands in for. `origin` is `rule:NAME`, `agent:NAME` or
    `file:NAME`. `config` holds the keywords for `run`; `autotune` maps each `@triton.autotune` kernel to the index of
    its frozen config.
    """

    id: str
    region: str
    origin: str
    summary: str
    config: dict[str, Setting] = {}
    autotune: dict[str, int] = {}


class Stitch(Struct, frozen=True):
    """stitch.json: the stitch map. `compile` holds the arguments for torch.compile.

    With `workload`, the calls were recorded from a function of the model.
    """

    model: str
    compile: dict[str, Any]
    calls: tuple[CoveredCall, ...]
    replacements: tuple[Replacement, ...]
    workload: bool = False

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(call.entry for call in self.calls))


class Environment(Struct, frozen=True):
    """Where and how gates ran. `arch` is `sm_90` or the like for a GPU, and the machine type for a CPU.

    Unless `frozen`, each call prepared the weights again. Evidence that lacks the field was taken frozen.
    `multiprocessors` is the GPU's count, and 0 for a CPU or where it is unknown.
    """

    device: Literal["cpu", "cuda"]
    name: str
    arch: str
    torch: str
    triton: str
    precision: dict[str, str]
    frozen: bool = True
    multiprocessors: int = 0


class DrawResult(Struct, frozen=True, omit_defaults=True):
    """The worst error ratios on one draw of inputs. A ratio is absent where its rule does not apply."""

    name: str
    seed: int
    passed: bool
    rho: float | None = None
    group_rho: float | None = None
    rms_ratio: float | None = None


class Timing(Struct, frozen=True):
    """Paired samples. `speedup` is the median of their ratios, and `low` to `high` is its 95% interval.

    `temporary_bytes` is the part of `prepared_bytes` that a live model makes and frees within each call.
    `predicted` is the speedup of a whole call that the timings of its blocks, and of the host's part, add up to.
    With CUDA graphs, `device_ms` holds the baseline's time and kopt's without the host's.
    """

    baseline_ms: tuple[float, ...]
    kopt_ms: tuple[float, ...]
    speedup: float
    low: float
    high: float
    baseline_peak_bytes: int | None = None
    kopt_peak_bytes: int | None = None
    prepared_bytes: int = 0
    temporary_bytes: int = 0
    predicted: float | None = None
    device_ms: tuple[float, float] | None = None


class GateResult(Struct, frozen=True, omit_defaults=True):
    """One gate's verdict: on a replacement (`static`, `region`) or on a call, by index (`model`, `speed`).

    With neither, it is on the whole workload.
    `blind` means that zeros, or another input's answer, would have passed too. `sliced` means that float64 covered
    slices of the inputs only. `sizes` says where in a call's bounds the gate ran. A failure may have a `cause`.
    """

    gate: Literal["static", "region", "model", "speed"]
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    replacement: str | None = None
    call: int | None = None
    draws: tuple[DrawResult, ...] = ()
    blind: bool = False
    sliced: bool = False
    timing: Timing | None = None
    sizes: dict[str, int] = {}
    cause: Cause | None = None


class Evidence(Struct, frozen=True):
    """evidence/<n>.json: the gates' results in one environment. `tolerance` is set where the looser rule judged."""

    environment: Environment
    seed: int
    gates: tuple[GateResult, ...]
    tolerance: float | None = None


class Decision(Struct, frozen=True):
    """What became of a region, and why. `ms` and `floor_ms` are sums over the `count` sites where it occurs."""

    region: str
    ops: tuple[str, ...]
    count: int
    ms: float
    floor_ms: float
    reason: str
    replacement: str | None = None


class LlmUse(Struct, frozen=True):
    """What the agents cost, as the endpoint counted it."""

    model: str
    calls: int
    prompt_tokens: int
    completion_tokens: int
    largest_prompt_tokens: int


class GraphProfile(Struct, frozen=True):
    """The baseline's launches for one graph of one call, both by index. The call runs the graph `runs` times.

    `count` and `ms` cover all the launches of one run. `launches` lists them in order, or the slowest of very many.
    `sizes` says where in the call's bounds they were timed.
    """

    call: int
    graph: int
    runs: int
    count: int
    ms: float
    launches: tuple[Launch, ...]
    sizes: dict[str, int] = {}


class RegionCost(Struct, frozen=True, omit_defaults=True):
    """A region's `count` sites in one block, with their total times.

    One that `overlaps` is not one of Inductor's fusion groups, and shares its time with those. Without `floor_known`,
    the region ran faster than its floor's estimate.
    """

    region: str
    count: int
    ms: float
    floor_ms: float
    overlaps: bool = False
    floor_known: bool = True


class BlockProfile(Struct, frozen=True):
    """The baseline's time in kernels for all `repeats` of a block, in one graph of one call, both by index.

    `ops` are its heavy ops, or all if it has none. `ms` and `floor_ms` are the sums over the `regions` that do not
    overlap, and over `outside_ms`, the time of the ops that can enter no region.
    """

    call: int
    graph: int
    ops: tuple[str, ...]
    repeats: int
    ms: float
    floor_ms: float
    outside_ms: float
    regions: tuple[RegionCost, ...]


class Displaced(Struct, frozen=True):
    """What a replacement stands in for, as text to read: its region's ops, and Inductor's kernels by launch name."""

    region: str
    kernels: dict[str, str] = {}


class Tried(Struct, frozen=True, omit_defaults=True):
    """A candidate, or an agent's plan that led to none. `parent` is the index of the earlier one that it started from.

    `speedup` is on the region alone. `rejected` says why each of the agent's failed attempts failed.
    """

    region: str
    origin: str
    outcome: Literal["kept", "unused", "slower", "dropped", "failed", "unfinished"]
    id: str | None = None
    summary: str = ""
    detail: str = ""
    speedup: float | None = None
    parent: int | None = None
    iteration: int = 0
    direction: str = ""
    plan: str = ""
    rejected: tuple[str, ...] = ()
    cause: Cause | None = None


class BuildRecord(Struct, frozen=True):
    """evidence/build.json: what the build considered. `notes` hold what applies to the whole model.

    `profiles`, `displaced` (by replacement id), `tried` and `blocks` are only for readers, and may be absent or cut
    short. `blocks` come by their time above the floor, the largest first.
    """

    decisions: tuple[Decision, ...] = ()
    notes: tuple[str, ...] = ()
    llm: LlmUse | None = None
    profiles: tuple[GraphProfile, ...] = ()
    displaced: dict[str, Displaced] = {}
    tried: tuple[Tried, ...] = ()
    blocks: tuple[BlockProfile, ...] = ()


class Bundle(Struct, frozen=True):
    """A whole bundle in memory. `sources` is keyed by replacement id, and `precompiled` by name within its folder."""

    stitch: Stitch
    sources: dict[str, str]
    evidence: tuple[Evidence, ...]
    build: BuildRecord
    precompiled: dict[str, bytes] = {}

    @property
    def frozen(self) -> bool:
        """Whether it was built for frozen weights."""
        return any(evidence.environment.frozen for evidence in self.evidence[:1])
