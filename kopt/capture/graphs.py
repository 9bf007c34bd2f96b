"""Running a model's example calls under Dynamo, to find their graphs and those graphs' real inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.interpreter import interpreting
from kopt._torch.serving.recurrent import depends_on_values, recurrent_layers
from kopt.bundle.schema import Argument
from kopt.bundle.sizes import Sizes, describe
from kopt.capture.blame import blame
from kopt.capture.dynamic_shapes import declared_range
from kopt.capture.schema import Sample, Settings, TracedCall, TracedGraph
from kopt.capture.writes import preserved
from kopt.errors import ResourceError, SpecError
from kopt.graph.open_sizes import dimension, formulas_of
from kopt.graph.trace import AtenGraph
from kopt.runtime.compiler import read_graph
from kopt.runtime.ranges import CallRange
from kopt.runtime.signature import arguments_of
from kopt.spec import Call, Spec


@dataclass
class CapturedGraph:
    """A graph, with the inputs of its first run in a call."""

    fingerprint: str
    source: AtenGraph
    runs: int = 0


@dataclass
class CapturedRun:
    """The graphs of one run of the model. `sizes` says where in a range it ran."""

    call: Call
    graphs: list[CapturedGraph]
    sizes: Sizes


@dataclass
class CapturedCall:
    """One run of a call with fixed shapes, or those runs in a range that share a graph."""

    arguments: tuple[Argument, ...]
    runs: list[CapturedRun]
    opener: CallRange | None = None
    recurrent: bool = False

    def describe(self) -> TracedCall:
        seen = self.runs[0].graphs
        graphs = tuple(TracedGraph(one.fingerprint, one.source.graph, one.runs) for one in seen)
        if not self.opener or not (symbolic := seen[0].source.symbolic):
            return TracedCall(self.arguments, graphs, recurrent=self.recurrent)
        bounds, samples = self.opener.bounds, tuple(Sample(run.sizes, symbolic.at(run.sizes)) for run in self.runs)
        varying = {x.name: dimension(x.name, x.max) for x in bounds if x.name in symbolic.dimensions}
        formulas = formulas_of(symbolic.at(samples[0].sizes | varying), [(x.sizes, x.graph) for x in samples])
        return TracedCall(self.arguments, graphs, bounds, samples, formulas, recurrent=self.recurrent)

    def fixed_sources(self) -> list[AtenGraph]:
        """The first run's graphs. Symbolic sizes compile only inside the trace that made them."""
        sources = [seen.source for seen in self.runs[0].graphs]
        if not sources or not sources[0].symbolic:
            return sources
        module, origins = sources[0].symbolic.fixed(self.runs[0].sizes)
        return [dataclasses.replace(sources[0], module=module, origins=origins, symbolic=None)]


def capture(spec: Spec, calls: Sequence[Call], settings: Settings, device: torch.device) -> list[CapturedCall]:
    """Calls are one where their arguments and their graphs are alike. An empty cache and a filled one give two."""
    found: dict[object, CapturedCall] = {}
    tracers: dict[tuple[Argument, ...], list[_Tracer]] = {}  # kept, so that Dynamo traces no repeat again
    for call in calls:
        arguments, opener = arguments_of(call.args, call.kwargs), _opener(spec, call, settings)
        if arguments not in tracers:
            tracers[arguments] = [_Tracer(spec, settings, device, opener, recurrent) for recurrent in (False, True)]
        plain, with_layers = tracers[arguments]
        whole = _with_recurrent_layers(spec, call, settings, with_layers)
        runs, recurrent = whole or plain.runs(call), bool(whole)
        if opener is None:
            graphs = frozenset(seen.fingerprint for seen in runs[0].graphs)
            found.setdefault((arguments, graphs), CapturedCall(arguments, runs, None, recurrent))
            continue
        for run in runs:
            key = opener.pattern, opener.bounds, run.graphs[0].fingerprint
            kept = found.setdefault(key, CapturedCall(opener.pattern, [], opener, recurrent)).runs
            kept += [] if any(known.sizes == run.sizes for known in kept) else [run]
    return list(found.values())


def run_without_kopt(spec: Spec, calls: Sequence[Call], settings: Settings, device: torch.device) -> None:
    """Raises SpecError if plain torch.compile fails on one of the calls."""
    compiled = torch.compile(spec.model, **settings.compile)
    for call in calls:
        opener = _opener(spec, call, settings)
        for sizes, sample in opener.spread(call) if opener else [({}, call)]:
            with (
                _isolated(spec, sample, settings.seed, device),
                opener.compiling(sample.args, sample.kwargs) if opener else contextlib.nullcontext(),
                blame("torch.compile fails on the model" + _where(sizes)),
                user_context(spec),
            ):
                compiled(*sample.args, **sample.kwargs)


def _with_recurrent_layers(spec: Spec, call: Call, settings: Settings, tracer: "_Tracer") -> list[CapturedRun]:
    """The call's runs with such layers in the graph. None if that is not one graph, or not one that the bundle has.

    After another break, Dynamo would skip each function that it had given up on for any torch.compile in the process.
    """
    layers = recurrent_layers(spec.model)
    # Under fullgraph, the user is to hear that torch.compile fails on the model.
    if not layers or any(x.training and x.dropout for x in layers) or settings.compile.get("fullgraph"):
        return []
    try:
        runs = tracer.runs(call)
        if len(tracer.run(call, {}, times=2).graphs) != 1:  # as where a state starts as None
            return []
    except (ResourceError, torch.OutOfMemoryError):
        raise
    except Exception:  # noqa: BLE001 - mostly a graph break; any other fault comes again in the ordinary trace
        return []
    graphs = {seen.fingerprint for run in runs for seen in run.graphs}
    return runs if not settings.graphs or graphs.intersection(settings.graphs) else []


def _opener(spec: Spec, call: Call, settings: Settings) -> CallRange | None:
    ranges = settings.ranges
    if ranges is None and spec.dynamic_shapes is not None:
        ranges = tuple(filter(None, [declared_range(spec.dynamic_shapes, spec.model, call)]))
    openers = (CallRange(one.arguments, one.bounds) for one in ranges or ())
    return next((opener for opener in openers if opener.covers(arguments_of(call.args, call.kwargs))), None)


class _Tracer:
    def __init__(
        self, spec: Spec, settings: Settings, device: torch.device, opener: CallRange | None, recurrent: bool
    ) -> None:
        self._spec, self._seed, self._device, self._opener = spec, settings.seed, device, opener
        self._known, self._recurrent = settings.graphs, recurrent
        self._graphs: dict[str, CapturedGraph] = {}
        fullgraph = recurrent or bool(settings.compile.get("fullgraph"))
        self._compiled = compile_isolated(
            spec.model, self._backend, False, fullgraph, opener.compiling if opener else None, recurrent
        )

    def runs(self, call: Call) -> list[CapturedRun]:
        """One, or one for each size at which a range is gated."""
        if self._opener is None:
            return [self.run(call, {})]
        runs = []
        for sizes, sample in self._opener.spread(call):
            runs.append(run := self.run(sample, sizes))
            if len(run.graphs) != 1 or not run.graphs[0].source.symbolic:
                raise SpecError(
                    f"At {describe(sizes)}, torch.compile captures {len(run.graphs)} graphs, and dynamic_shapes needs "
                    "one, whose sizes all follow from the named dimensions. Remove the graph breaks "
                    "(TORCH_LOGS=graph_breaks lists them), or give a list of example inputs instead."
                )
        return runs

    def run(self, call: Call, sizes: Sizes, times: int = 1) -> CapturedRun:
        spec, self._graphs = self._spec, {}
        eager = blame("The model fails on its own example inputs" + _where(sizes))
        for fn, failing in ((spec.model, eager), (self._compiled, contextlib.nullcontext())):
            with _isolated(spec, call, self._seed, self._device), failing, user_context(spec):
                for _ in range(times):
                    fn(*call.args, **call.kwargs)
        return CapturedRun(call, list(self._graphs.values()), sizes)

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._recurrent and depends_on_values(module):
            raise SpecError("A loaded model would break this graph.")
        traced, source, key = read_graph(module, inputs, self._spec.model, self._opener, self._known)
        source = dataclasses.replace(source, inputs=())

        def run(*args: Any) -> Any:
            if key not in self._graphs:
                self._graphs[key] = CapturedGraph(key, with_own_inputs(dataclasses.replace(source, inputs=args)))
            self._graphs[key].runs += 1
            return traced.module(*args)

        return traced.bind(run)


def _where(sizes: Sizes) -> str:
    return f" at {describe(sizes)}, which dynamic_shapes allows" if sizes else ""


def user_context(spec: Spec) -> contextlib.AbstractContextManager[Any]:
    """What the user wants each call to run in, such as autocast."""
    return spec.context() if spec.context else contextlib.nullcontext()


@contextlib.contextmanager
def _isolated(spec: Spec, call: Call, seed: int, device: torch.device) -> Iterator[None]:
    """A run inside the block starts from the seed, and leaves no trace in the model or the call."""
    with own_kernels(device), preserved(spec.model, call), seeded(seed, device):
        yield


def with_own_inputs(source: AtenGraph) -> AtenGraph:
    """With copies of the inputs that the graph writes, so that running it changes nothing of the model's."""
    written = _written(source)
    inputs = [
        x.new_empty_strided(x.shape, x.stride()).copy_(x) if i in written else x for i, x in enumerate(source.inputs)
    ]
    # Outside inference mode, the compiler cannot make a stand-in for an inference tensor that requires gradients.
    inputs = [x.detach() if isinstance(x, torch.Tensor) and x.is_inference() else x for x in inputs]
    return dataclasses.replace(source, inputs=inputs, examples=inputs)


def rewind(copy: AtenGraph, source: AtenGraph) -> None:
    """Undoes a run of `with_own_inputs(source)`. A graph that advances a cache would otherwise overrun it."""
    for i in _written(source):
        copy.inputs[i].copy_(source.inputs[i])


def _written(source: AtenGraph) -> set[int]:
    return {next(node.reads()) for node in source.graph.nodes if node.op == "aten.copy_.default"}


def own_kernels(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Lets a model that launches Triton kernels run on the device."""
    return interpreting() if device.type == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield
