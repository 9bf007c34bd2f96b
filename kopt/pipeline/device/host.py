"""The process that holds the model: tracing it, profiling it and handing out its activations."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec import structs
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.ops import tree_leaves
from kopt._torch.serving.tracing import autocast_off
from kopt.bundle.schema import Argument, GateResult, Launch
from kopt.capture import tensor_files
from kopt.capture.blame import blame, own_work
from kopt.capture.graphs import Captured, capture, fresh, own_kernels, rewind, run_without_kopt, seeded
from kopt.capture.spec_loader import load_spec
from kopt.errors import SpecError, UsageError
from kopt.gates.errors import failed_by
from kopt.graph.environment import environment
from kopt.graph.launch import own_launch
from kopt.graph.regions import Site
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph
from kopt.graph.weights import owned_tensors
from kopt.pipeline.device.jobs import Profile, Settings, Subject, Target, Trace
from kopt.pipeline.device.prover import Prover
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.launches import profile_launches
from kopt.runtime.helion import function_of, generate, helion_code, is_helion, signature
from kopt.runtime.prepared import WeightStore
from kopt.runtime.signature import arguments_of
from kopt.runtime.snapshot import Reachable
from kopt.runtime.stitching import PlacedReplacement, patches_for
from kopt.spec import Call, Spec, as_calls, split_spec
from kopt.workers.device import lock_for, start, using
from kopt.workers.exclusive import is_exclusive

_hosts: dict[str, "Host"] = {}
_tokens = itertools.count()


class Host:
    def __init__(self, spec: Spec, settings: Settings, name: str | None = None) -> None:
        if not callable(spec.model):
            raise SpecError(f"The model is a {type(spec.model).__name__}. Give an nn.Module or a function.")
        self.spec, self.settings = spec, settings
        self.name = name or getattr(spec.model, "__name__", type(spec.model).__name__)
        if any(map(torch.nn.parameter.is_lazy, owned_tensors(spec.model))):
            raise SpecError("The model has lazy layers that are not initialised. Call it once, then build.")
        self.calls = as_calls(spec.inputs)
        devices = {tensor.device for tensor in self._tensors()} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise SpecError(
                f"The model and its inputs are on {', '.join(sorted(map(str, devices)))}. "
                "Put them on one CUDA GPU, or on the CPU."
            )
        self.device = devices.pop() if devices else torch.device("cpu")
        try:
            self.config = inductor.config_for(settings.compile)
        except RuntimeError as error:
            cause = str(error).split(", known options")[0].rstrip(".")
            raise UsageError(f"torch.compile refuses the compile arguments: {cause}. Correct them.") from None
        self._prover: tuple[int, Prover] | None = None
        self._generated = self._generate() if is_helion(spec.model) else {}
        if self._generated:
            self.spec = dataclasses.replace(spec, model=function_of(self._generated.values()))

    def trace(self) -> Trace:
        calls = tuple(captured.describe() for captured in self._captured)
        if self._generated:
            calls = tuple(structs.replace(call, generated=self._generated[call.arguments]) for call in calls)
        with using(self.device):
            content = tensor_files.digest([*owned_tensors(self.spec.model), *self._given()])
        shape = [
            (call.arguments, call.bounds, [(graph.fingerprint, graph.runs) for graph in call.graphs]) for call in calls
        ]
        content += " with draw" if self.spec.draw else ""
        digest = hashlib.sha256(repr((shape, content)).encode()).hexdigest()
        warnings = []
        if isinstance(self.spec.model, torch.nn.Module) and self.spec.model.training:
            warnings.append("The model is in train mode. Call model.eval() first if it serves in eval mode.")
        if not all(call.graphs for call in calls):
            warnings.append("torch.compile captures no graph of a call, so nothing in that call can be replaced.")
        fixed = [traced.graph for call in calls if not call.bounds for traced in call.graphs]
        if any(not graph.nodes[i].tensor for graph in fixed for i in graph.inputs):
            warnings.append("A graph has an input of no fixed shape, and ops on it stay. Declare it in dynamic_shapes.")
        nodes = (node for call in calls for traced in call.graphs for node in traced.graph.nodes)
        kept = dict.fromkeys((own_launch(node).name, node.obstacle) for node in nodes if node.obstacle)
        warnings += [f"The kernel {name} stays as it is, because {obstacle}." for name, obstacle in kept]
        target = Target(environment(self.device, self.settings.frozen), self.device.index or 0)
        exclusive = self.device.type == "cuda" and is_exclusive(target.index)
        return Trace(self.name, target, calls, digest, tuple(warnings), exclusive)

    def profile(self) -> Profile:
        def launches_of(source: AtenGraph) -> tuple[tuple[Launch, ...], dict[str, str]]:
            copy = fresh(source)
            return profile_launches(copy, self.config, self.device, functools.partial(rewind, copy, source))

        calls = self._captured
        with self._working("profiling the model"):
            found = [list(map(launches_of, captured.fixed_sources())) for captured in calls]
            ceilings = measure_ceilings(self.device)
        launches = tuple(tuple(launches for launches, _ in call) for call in found)
        return Profile(launches, tuple(tuple(sources for _, sources in call) for call in found), ceilings)

    def export(self, call: int, graph: int, files: dict[int, str], sample: int = 0) -> None:
        source = self._captured[call].runs[sample].graphs[graph].source
        wanted = {source.origins[number]: path for number, path in files.items()}
        saver = tensor_files.Saver(lock_for(self.device))

        class Export(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                value: Any = super().run_node(node) if wanted else None
                if node in wanted:
                    saver.add(value, wanted.pop(node))
                return value

        device = self.device
        with using(device), own_kernels(device), autocast_off(), seeded(self.settings.seed, device):
            Export(source.module).run(*fresh(source).inputs)
        saver.flush()

    def trace_open(self, call: int, text: str, frozen: tuple[Any, Any], sites: Sequence[Site]) -> GateResult:
        source = self._captured[call].runs[0].graphs[0].source
        try:
            program = LoadedReplacement(text, *frozen)
            with using(self.device):
                placed = [PlacedReplacement(program, site.inputs, site.outputs) for site in sites]
                patches_for(source, placed, WeightStore(frozen=self.settings.frozen))
        except Exception as error:  # noqa: BLE001 - a gate that throws has failed
            return failed_by(error, "static")
        return GateResult("static", "passed", "It assumes nothing of the sizes but their bounds.")

    def examples(self) -> list[Call]:
        """A call for each set of graphs, and for each size at which a range is gated."""
        return [run.call for captured in self._captured for run in captured.runs]

    def prover(self, call: int) -> Prover:
        if self._prover is None or self._prover[0] != call:
            self._prover = call, Prover(self.spec, self._captured[call], self.settings, self.device)
        return self._prover[1]

    def _generate(self) -> dict[tuple[Argument, ...], str]:
        if self.spec.dynamic_shapes is not None:
            raise SpecError("A Helion kernel is built for fixed shapes. Give a list of inputs, not dynamic_shapes.")
        calls = {arguments_of(call.args, call.kwargs): signature(call.args, call.kwargs) for call in self.calls}

        def without_kopt() -> None:
            for call in calls.values():
                with blame("Helion fails on the kernel"):
                    helion_code(self.spec.model, call)

        with own_work("reading the Helion kernel", self.device, without_kopt), using(self.device):
            return {arguments: generate(self.spec.model, call) for arguments, call in calls.items()}

    def _tensors(self) -> list[torch.Tensor]:
        leaves = tree_leaves([(call.args, call.kwargs) for call in self.calls])
        return [*owned_tensors(self.spec.model), *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]

    def _given(self) -> Iterator[torch.Tensor]:
        """The calls' tensors, with those inside a cache or another object."""
        return (tensor for call in self.calls for tensor in Reachable(None, call).tensors.values())

    @contextlib.contextmanager
    def _working(self, doing: str) -> Iterator[None]:
        def without_kopt() -> None:
            with lock_for(self.device).held(), torch.no_grad():  # `using` would patch the compilers
                run_without_kopt(self.spec, self.calls, self.settings, self.device)

        with own_work(doing, self.device, without_kopt), using(self.device):
            yield

    @functools.cached_property
    def _captured(self) -> list[Captured]:
        with self._working("tracing the model"):
            return capture(self.spec, self.calls, self.settings, self.device)


@contextlib.contextmanager
def hosting(spec: Spec, settings: Settings) -> Iterator[Subject]:
    """Makes a live model the subject of jobs that run in this process."""
    token = f"live-{next(_tokens)}"
    _hosts[token] = Host(spec, settings)
    try:
        yield Subject(token, settings)
    finally:
        del _hosts[token]


def host_for(subject: Subject) -> Host:
    if isinstance(subject.spec, str):
        return _hosts[subject.spec]
    key, ref = repr(subject), subject.spec
    if key not in _hosts:
        gpu = ref.device != "cpu" and torch.cuda.is_available()
        if gpu and not split_spec(ref.text)[1]:  # a factory may choose another device
            start(torch.device("cuda", 0))
        with lock_for(torch.device("cuda", 0)).held() if gpu else contextlib.nullcontext():
            spec = load_spec(ref, subject.settings.seed)
        host = Host(spec, subject.settings, ref.text.rpartition("/")[2])
        if ref.device and ref.device != host.device.type:
            raise SpecError(
                f"--device is {ref.device}, and the factory's model is on {host.device}. "
                "A factory's model is used as returned, so move it there in the factory."
            )
        _hosts[key] = host
    return _hosts[key]
