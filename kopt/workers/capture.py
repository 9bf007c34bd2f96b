"""Running a model's example calls under Dynamo, to find their graphs and those graphs' real inputs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.bundle.schema import Argument
from kopt.bundle.sizes import Sizes, describe
from kopt.errors import KoptError, ResourceError, SpecError
from kopt.gates.state import preserved
from kopt.graph import internals
from kopt.graph.interpreter import interpreting
from kopt.runtime.compiled import Source
from kopt.runtime.ranges import Opener, read
from kopt.runtime.signature import arguments_of
from kopt.spec import Call, Spec
from kopt.workers.declared import declared
from kopt.workers.jobs import Sample, Settings, TracedCall, TracedGraph
from kopt.workers.loader import user_error


@dataclass
class Seen:
    """A graph, with the inputs of its first run in a call."""

    fingerprint: str
    source: Source
    runs: int = 0


@dataclass
class Run:
    call: Call
    graphs: list[Seen]
    sizes: Sizes


@dataclass
class Captured:
    """One run of a call with fixed shapes, or those runs in a range that share a graph."""

    arguments: tuple[Argument, ...]
    runs: list[Run]
    opener: Opener | None = None
    recurrent: bool = False

    def describe(self) -> TracedCall:
        seen = self.runs[0].graphs
        graphs = tuple(TracedGraph(one.fingerprint, one.source.graph, one.runs) for one in seen)
        if not self.opener or not (symbolic := seen[0].source.symbolic):
            return TracedCall(self.arguments, graphs, recurrent=self.recurrent)
        points = [run.sizes for run in self.runs], symbolic.probes()
        samples, probes = (tuple(Sample(sizes, symbolic.at(sizes)) for sizes in some) for some in points)
        return TracedCall(self.arguments, graphs, self.opener.bounds, samples, probes, recurrent=self.recurrent)

    def fixed_sources(self) -> list[Source]:
        """The first run's graphs. Symbolic sizes compile only inside the trace that made them."""
        sources = [seen.source for seen in self.runs[0].graphs]
        if not sources or not sources[0].symbolic:
            return sources
        module, origins = sources[0].symbolic.fixed(self.runs[0].sizes)
        return [dataclasses.replace(sources[0], module=module, origins=origins, symbolic=None)]


def capture(spec: Spec, calls: Sequence[Call], settings: Settings, device: torch.device) -> list[Captured]:
    found: dict[object, Captured] = {}
    for call in calls:
        arguments, opener = arguments_of(call.args, call.kwargs), _opener(spec, call, settings)
        whole = _with_recurrent_layers(spec, call, settings, device, opener)
        runs, recurrent = whole or _Tracer(spec, settings, device, opener).runs(call), bool(whole)
        if opener is None:
            found[arguments] = Captured(arguments, runs, None, recurrent)
            continue
        for run in runs:
            key = opener.pattern, opener.bounds, run.graphs[0].fingerprint
            kept = found.setdefault(key, Captured(opener.pattern, [], opener, recurrent)).runs
            kept += [] if any(known.sizes == run.sizes for known in kept) else [run]
    return list(found.values())


def _with_recurrent_layers(
    spec: Spec, call: Call, settings: Settings, device: torch.device, opener: Opener | None
) -> list[Run]:
    """The call's runs with such layers in the graph. None if that is not one graph, or not one that the bundle has.

    After another break, Dynamo would skip each function that it had given up on for any torch.compile in the process.
    """
    layers = internals.recurrent_layers(spec.model)
    # Under fullgraph, the user is to hear that torch.compile fails on the model.
    if not layers or any(x.training and x.dropout for x in layers) or settings.compile.get("fullgraph"):
        return []
    tracer = _Tracer(spec, settings, device, opener, recurrent=True)
    try:
        runs = tracer.runs(call)
        if len(tracer.run(call, {}, times=2).graphs) != 1:  # as where a state starts as None
            return []
    except SpecError:
        return []
    graphs = {seen.fingerprint for run in runs for seen in run.graphs}
    return runs if not settings.graphs or graphs.intersection(settings.graphs) else []


def _opener(spec: Spec, call: Call, settings: Settings) -> Opener | None:
    ranges = settings.ranges
    if ranges is None and spec.dynamic_shapes is not None:
        ranges = tuple(filter(None, [declared(spec.dynamic_shapes, spec.model, call)]))
    openers = (Opener(one.arguments, one.bounds) for one in ranges or ())
    return next((opener for opener in openers if opener.covers(arguments_of(call.args, call.kwargs))), None)


class _Tracer:
    def __init__(
        self, spec: Spec, settings: Settings, device: torch.device, opener: Opener | None, recurrent: bool = False
    ) -> None:
        self._spec, self._seed, self._device, self._opener = spec, settings.seed, device, opener
        self._known, self._recurrent = settings.graphs, recurrent
        self._graphs: dict[str, Seen] = {}
        fullgraph = recurrent or bool(settings.compile.get("fullgraph"))
        self._compiled = internals.compile_apart(
            spec.model, self._backend, False, fullgraph, opener.compiling if opener else None, recurrent
        )

    def runs(self, call: Call) -> list[Run]:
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

    def run(self, call: Call, sizes: Sizes, times: int = 1) -> Run:
        model, self._graphs = self._spec.model, {}
        where = f" at {describe(sizes)}, which dynamic_shapes allows" if sizes else ""
        steps = {"The model fails on its own example inputs": model, "torch.compile fails on the model": self._compiled}
        for failure, fn in steps.items():
            context = self._spec.context or contextlib.nullcontext
            with (
                blame(failure + where),
                context(),
                own_kernels(self._device),
                preserved(model, call),
                seeded(self._seed, self._device),
            ):
                for _ in range(times):
                    fn(*call.args, **call.kwargs)
        return Run(call, list(self._graphs.values()), sizes)

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._recurrent and internals.depends_on_values(module):
            raise SpecError("A loaded model would break this graph.")
        traced, source, key = read(module, inputs, self._spec.model, self._opener, self._known)
        source = dataclasses.replace(source, inputs=())

        def run(*args: Any) -> Any:
            if key not in self._graphs:
                self._graphs[key] = Seen(key, fresh(dataclasses.replace(source, inputs=args)))
            self._graphs[key].runs += 1
            return traced.module(*args)

        return traced.bind(run)


def fresh(source: Source) -> Source:
    """With its own copies of the inputs that the graph writes."""
    written = {next(node.reads()) for node in source.graph.nodes if node.op == "aten.copy_.default"}
    inputs = [
        x.new_empty_strided(x.shape, x.stride()).copy_(x) if i in written else x for i, x in enumerate(source.inputs)
    ]
    # Outside inference mode, the compiler cannot make a stand-in for an inference tensor that requires gradients.
    inputs = [x.detach() if isinstance(x, torch.Tensor) and x.is_inference() else x for x in inputs]
    return dataclasses.replace(source, inputs=inputs, examples=inputs)


def own_kernels(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Lets a model that launches Triton kernels run on the device."""
    return interpreting() if device.type == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@contextlib.contextmanager
def blame(failure: str) -> Iterator[None]:
    try:
        yield
    except KoptError:
        raise
    except torch.OutOfMemoryError as error:
        raise ResourceError(f"The GPU ran out of memory: {user_error(error)}. Free it, or build smaller.") from error
    except Exception as error:  # the user's code, or the compiler on it
        raise SpecError(f"{failure}: {user_error(error)}. Fix that first, then build again.") from error
