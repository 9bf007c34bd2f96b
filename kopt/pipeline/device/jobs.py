"""Every kind of device work. A job imports the code that executes it only when it runs, since that needs torch."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from msgspec import field, structs

from kopt.bundle.schema import Bundle, Environment, GateResult
from kopt.capture.schema import Trace
from kopt.gates.trial import Trial
from kopt.graph.ir import Graph
from kopt.graph.regions import Site
from kopt.pipeline.device.schema import ModelRef, Pinned, Placed, Precompiled, RegionInputs
from kopt.profile.schema import Counters, Profile
from kopt.workers.job import Job, R

if TYPE_CHECKING:
    from kopt.capture.model import CapturedModel
    from kopt.pipeline.device.model_gates import ModelGates


def _model(ref: ModelRef) -> "CapturedModel":
    from kopt.pipeline.device.models import model_for

    return model_for(ref)


def _gates(ref: ModelRef, call: int, ahead: bool = False) -> "ModelGates":
    from kopt.pipeline.device.models import gates_for

    return gates_for(ref, call, ahead)


# Jobs for the process that holds the model.


class TraceModel(Job[Trace], frozen=True):
    model: ModelRef

    def execute(self) -> Trace:
        return _model(self.model).trace()


class ProfileModel(Job[Profile], frozen=True):
    model: ModelRef

    def execute(self) -> Profile:
        from kopt.profile.launches import profile_model

        return profile_model(_model(self.model))


class ExportTensors(Job[None], frozen=True):
    """Writes the values of these nodes to files."""

    model: ModelRef
    call: int
    graph: int
    files: dict[int, str]
    sample: int = 0

    def execute(self) -> None:
        _model(self.model).export(self.call, self.graph, self.files, self.sample)


class GateOpenSizes(Job[GateResult], frozen=True):
    """The part of gate 1 that only a range needs."""

    model: ModelRef
    call: int
    source: str
    pinned: Pinned
    sites: tuple[Site, ...]

    def execute(self) -> GateResult:
        from kopt.gates.static import gate_open_sizes

        return gate_open_sizes(_model(self.model), self.call, self.source, self.pinned, self.sites)


class CompileAhead(Job[None], frozen=True):
    """Compiles what gates 3 and 4 will need, while the workers are busy: the references, and `staged` if given."""

    model: ModelRef
    call: int
    staged: Bundle | None = None

    def execute(self) -> None:
        _gates(self.model, self.call, ahead=True).compile_ahead(self.staged)


class GateModel(Job[GateResult], frozen=True):
    """Gate 3."""

    model: ModelRef
    call: int
    staged: Bundle
    sample: int = 0

    def execute(self) -> GateResult:
        return _gates(self.model, self.call).accuracy(self.staged, self.sample)


class GateSpeed(Job[GateResult], frozen=True):
    """Gate 4 times `staged` against another bundle, or else against torch.compile. The caller judges the timing."""

    model: ModelRef
    call: int
    staged: Bundle
    against: Bundle | None = None
    sample: int = 0

    def execute(self) -> GateResult:
        return _gates(self.model, self.call).speed(self.staged, self.against, self.sample)


class GateWorkload(Job[tuple[GateResult, ...]], frozen=True):
    """The end of gate 3, and if `timed` of gate 4."""

    model: ModelRef
    bundle: Bundle
    timed: bool

    def execute(self) -> tuple[GateResult, ...]:
        from kopt.pipeline.device.workload_gates import gate_workload

        return gate_workload(_model(self.model), self.bundle, self.timed)


class Precompile(Job[Precompiled], frozen=True):
    model: ModelRef
    bundle: Bundle

    def execute(self) -> Precompiled:
        from kopt.pipeline.device.precompiling import precompile_graphs

        return precompile_graphs(_model(self.model), self.bundle)


# Jobs for any worker on a device like the model's.


class RegionJob(Job[R], frozen=True):
    region: RegionInputs

    def input_files(self) -> tuple[str, ...]:
        return self.region.files

    def moved(self, input_files: Sequence[str]) -> Self:
        target = structs.replace(self.region.target, index=0)
        return structs.replace(self, region=structs.replace(self.region, target=target, files=tuple(input_files)))


class TryCandidate(RegionJob[Trial], frozen=True):
    """Gates 1 and 2, with the `pinned` choices or else with the fastest right ones.

    With `must_win`, a candidate that is slower than Inductor's code fails on speed, and gate 2 is not spent on it.
    `sizes` are keywords of `run` that are added to each of its CONFIGS.
    """

    source: str
    pinned: Pinned | None = None
    must_win: bool = False
    sizes: dict[str, int] = field(default_factory=dict)

    def execute(self) -> Trial:
        from kopt.pipeline.device.region_gates import try_candidate

        return try_candidate(self.region, self.source, self.pinned, self.must_win, self.sizes)


class TimeBlock(RegionJob[GateResult], frozen=True):
    """The region is a block. It is timed with these candidates in it, against Inductor's code."""

    placed: tuple[Placed, ...]

    def execute(self) -> GateResult:
        from kopt.pipeline.device.block_timing import time_block

        return time_block(self.region, self.placed)


class CountRegion(RegionJob[Counters], frozen=True):
    """Profiles a candidate that has passed with `pinned`, or Inductor's code for the region if `source` is None."""

    source: str | None
    pinned: Pinned | None
    use_ncu: bool

    def execute(self) -> Counters:
        from kopt.pipeline.device.region_counters import count_region

        return count_region(self.region, self.source, self.pinned, self.use_ncu)


class LintCandidate(Job[str], frozen=True):
    """What would stop a candidate from compiling for a GPU that is not here; empty if nothing is known to."""

    graph: Graph
    environment: Environment
    source: str

    def execute(self) -> str:
        from kopt.gates.static import lint

        return lint(self.source, self.graph, self.environment)


# Questions about the hardware.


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


class DescribeDevice(Job[tuple[Environment, dict[str, str]]], frozen=True):
    """What this worker would run candidates on, once it has the model's precision flags, and its `variables`."""

    wanted: Environment
    variables: tuple[str, ...]

    def execute(self) -> tuple[Environment, dict[str, str]]:
        import torch

        from kopt.graph.environment import environment, set_precision

        set_precision(self.wanted.device, self.wanted.precision)
        gpu = self.wanted.device == "cuda" and torch.cuda.is_available()
        found = environment(torch.device("cuda", 0) if gpu else torch.device("cpu"))
        return found, {name: os.environ.get(name, "unset") for name in self.variables}
