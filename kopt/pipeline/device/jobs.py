"""Every kind of device work, and its result. Imports no torch until a job runs."""

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kopt.bundle.schema import Argument, Bound, Bundle, Environment, GateResult, Launch, Setting, Timing
from kopt.graph.ir import Graph
from kopt.graph.regions import Site
from kopt.profile.counters import Counters
from kopt.profile.roofline import Ceilings
from kopt.spec import SpecRef
from kopt.workers.job import Job

if TYPE_CHECKING:
    from kopt.pipeline.device.host import Host


class Range(Struct, frozen=True):
    """A call with named dimensions."""

    arguments: tuple[Argument, ...]
    bounds: tuple[Bound, ...]


class Settings(Struct, frozen=True, omit_defaults=True):
    """The options that a job's result depends on. If `ranges` is None, the model's `dynamic_shapes` gives them.

    `graphs` are the fingerprints in a bundle that is being verified.
    """

    compile: dict[str, Any]
    seed: int
    tolerance: float | None
    ranges: tuple[Range, ...] | None = ()
    graphs: tuple[str, ...] = ()
    frozen: bool = False


class Target(Struct, frozen=True):
    environment: Environment
    index: int


class TracedGraph(Struct, frozen=True):
    """`runs` counts how often one call of the model runs the graph."""

    fingerprint: str
    graph: Graph
    runs: int


class Sample(Struct, frozen=True):
    """A graph with symbolic sizes, at these."""

    sizes: dict[str, int]
    graph: Graph


class TracedCall(Struct, frozen=True):
    """A range has one of these for each graph that it needs. `graphs` then holds that graph at the first sample.

    `samples` are the sizes to gate it at, and `probes` those at which to ask the rules.
    """

    arguments: tuple[Argument, ...]
    graphs: tuple[TracedGraph, ...]
    bounds: tuple[Bound, ...] = ()
    samples: tuple[Sample, ...] = ()
    probes: tuple[Sample, ...] = ()
    generated: str | None = None
    recurrent: bool = False


class Trace(Struct, frozen=True):
    """A model as jobs know it. `digest` covers its graphs and the content of its inputs and weights."""

    name: str
    target: Target
    calls: tuple[TracedCall, ...]
    digest: str
    warnings: tuple[str, ...]
    exclusive: bool = False  # its GPU is in exclusive-process mode


class Profile(Struct, frozen=True):
    """Launches by call and graph, and their sources by name, likewise."""

    launches: tuple[tuple[tuple[Launch, ...], ...], ...]
    sources: tuple[tuple[dict[str, str], ...], ...]
    ceilings: Ceilings


class Trial(Struct, frozen=True):
    """Gates 1 and 2 on a candidate's best config. If it passed, `timing` compares it with Inductor's code.

    `near_miss` says that this config, or a faster one, fell at the rule for groups, by however much.
    """

    gates: tuple[GateResult, ...]
    config: dict[str, Setting] = {}
    autotune: dict[str, int] = {}
    timing: Timing | None = None
    near_miss: bool = False

    @property
    def failure(self) -> GateResult | None:
        return next((gate for gate in self.gates if gate.status == "failed"), None)


class Subject(Struct, frozen=True):
    """Which model a job is for: a SPEC for a worker to load, or the token of a live one in this process."""

    spec: SpecRef | str
    settings: Settings

    def host(self) -> "Host":
        from kopt.pipeline.device.host import host_for

        return host_for(self)


class TraceModel(Job[Trace], frozen=True):
    subject: Subject

    def execute(self) -> Trace:
        return self.subject.host().trace()


class ProfileModel(Job[Profile], frozen=True):
    subject: Subject

    def execute(self) -> Profile:
        return self.subject.host().profile()


class ExportTensors(Job[None], frozen=True):
    """Writes the values of these nodes to files."""

    subject: Subject
    call: int
    graph: int
    files: dict[int, str]
    sample: int = 0

    def execute(self) -> None:
        self.subject.host().export(self.call, self.graph, self.files, self.sample)


class TraceOpen(Job[GateResult], frozen=True):
    """The part of gate 1 that only a range needs: the candidate, which has passed the rest, assumes no size."""

    subject: Subject
    call: int
    source: str
    frozen: tuple[dict[str, Setting], dict[str, int]]
    sites: tuple[Site, ...]

    def execute(self) -> GateResult:
        return self.subject.host().trace_open(self.call, self.source, self.frozen, self.sites)


class CompileBaseline(Job[None], frozen=True):
    """Gets work that gates 3 and 4 will need done while candidates are tried."""

    subject: Subject
    call: int

    def execute(self) -> None:
        self.subject.host().prover(self.call).warm()


class GateModel(Job[GateResult], frozen=True):
    subject: Subject
    call: int
    staged: Bundle
    sample: int = 0

    def execute(self) -> GateResult:
        return self.subject.host().prover(self.call).accuracy(self.staged, self.sample)


class GateSpeed(Job[GateResult], frozen=True):
    """Times `staged` against another bundle, or else against torch.compile. The caller judges the timing."""

    subject: Subject
    call: int
    staged: Bundle
    against: Bundle | None = None
    sample: int = 0

    def execute(self) -> GateResult:
        return self.subject.host().prover(self.call).speed(self.staged, self.against, self.sample)


class RegionInputs(Struct, frozen=True):
    """A region, and the files that hold its captured inputs."""

    target: Target
    settings: Settings
    graph: Graph
    files: tuple[str, ...]


class TryCandidate(Job[Trial], frozen=True):
    """`frozen` holds a bundle's config and autotune choices; without it the fastest right ones are found.

    With `must_win`, a candidate that is slower than Inductor's code fails on speed, and gate 2 is not spent on it.
    """

    region: RegionInputs
    source: str
    frozen: tuple[dict[str, Setting], dict[str, int]] | None = None
    must_win: bool = False

    def execute(self) -> Trial:
        from kopt.pipeline.device.trial import try_candidate

        return try_candidate(self)


class CountRegion(Job[Counters], frozen=True):
    """Profiles a candidate that has passed with `frozen`, or Inductor's code for the region if `source` is None."""

    region: RegionInputs
    source: str | None
    frozen: tuple[dict[str, Setting], dict[str, int]] | None
    use_ncu: bool

    def execute(self) -> Counters:
        from kopt.pipeline.device.region_counters import count_region

        return count_region(self)


class LintCandidate(Job[str], frozen=True):
    """What would stop a candidate from compiling for a GPU that is not here; empty if nothing is known to."""

    graph: Graph
    environment: Environment
    source: str

    def execute(self) -> str:
        from kopt.gates.static import lint

        return lint(self.source, self.graph, self.environment)


class FindGpu(Job[bool], frozen=True):
    def execute(self) -> bool:
        import torch

        return torch.cuda.is_available()


class OpenGpu(Job[None], frozen=True):
    """Raises ResourceError if the GPU does not admit this worker."""

    index: int

    def execute(self) -> None:
        import torch

        from kopt.workers.device import start

        start(torch.device("cuda", self.index))


class ListGpus(Job[tuple[Environment, ...]], frozen=True):
    """The visible ones, by index."""

    def execute(self) -> tuple[Environment, ...]:
        import torch

        from kopt.graph.environment import environment

        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return tuple(environment(torch.device("cuda", index)) for index in range(count))


class DescribeDevice(Job[Environment], frozen=True):
    """What this worker would run candidates on, once it has taken the model's precision flags."""

    wanted: Environment

    def execute(self) -> Environment:
        import torch

        from kopt.graph.environment import environment, set_precision

        set_precision(self.wanted.device, self.wanted.precision)
        gpu = self.wanted.device == "cuda" and torch.cuda.is_available()
        return environment(torch.device("cuda", 0) if gpu else torch.device("cpu"))
