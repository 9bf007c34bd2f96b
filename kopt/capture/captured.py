"""What tracing keeps of a model's calls: their graphs, and those graphs' real inputs."""

import dataclasses
from dataclasses import dataclass

import torch
from msgspec import structs

from kopt.bundle.schema import Example
from kopt.bundle.sizes import Sizes
from kopt.capture.forms import forms_of
from kopt.capture.groups import Group
from kopt.capture.schema import Sample, TracedCall, TracedGraph
from kopt.graph.open_sizes import dimension, formulas_of
from kopt.graph.trace import AtenGraph
from kopt.spec import Call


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

    group: Group
    runs: list[CapturedRun]
    recurrent: bool = False

    def describe(self) -> TracedCall:
        found, seen = self.group.range, self.runs[0].graphs
        graphs = tuple(TracedGraph(one.fingerprint, one.source.graph, one.runs) for one in seen)
        forms = forms_of(self.runs[0].call, found.arguments, self.group.spec.model)
        example = Example(forms, self.group.mode, tuple(run.sizes for run in self.runs))
        call = TracedCall(found.arguments, graphs, recurrent=self.recurrent, entry=found.entry, example=example)
        if not seen:
            return structs.replace(call, bounds=found.bounds)
        if not found.bounds or not (symbolic := seen[0].source.symbolic):
            return call
        samples = tuple(Sample(run.sizes, symbolic.at(run.sizes)) for run in self.runs)
        varying = {x.name: dimension(x.name, x.max) for x in found.bounds if x.name in symbolic.dimensions}
        formulas = formulas_of(symbolic.at(samples[0].sizes | varying), [(x.sizes, x.graph) for x in samples])
        return structs.replace(call, bounds=found.bounds, samples=samples, formulas=formulas)

    def fixed_sources(self) -> list[AtenGraph]:
        """The first run's graphs. Symbolic sizes compile only inside the trace that made them."""
        sources = [seen.source for seen in self.runs[0].graphs]
        if not sources or not sources[0].symbolic:
            return sources
        module, origins = sources[0].symbolic.fixed(self.runs[0].sizes)
        return [dataclasses.replace(sources[0], module=module, origins=origins, symbolic=None)]


def with_own_inputs(source: AtenGraph) -> AtenGraph:
    """With copies of the inputs that the graph writes, so that running it changes nothing of the model's."""
    written = source.graph.writes
    inputs = [
        x.new_empty_strided(x.shape, x.stride()).copy_(x) if i in written else x for i, x in enumerate(source.inputs)
    ]
    # Outside inference mode, the compiler cannot make a stand-in for an inference tensor that requires gradients.
    inputs = [x.detach() if isinstance(x, torch.Tensor) and x.is_inference() else x for x in inputs]
    return dataclasses.replace(source, inputs=inputs, examples=inputs)


def rewind(copy: AtenGraph, source: AtenGraph) -> None:
    """Undoes a run of `with_own_inputs(source)`. A graph that advances a cache would otherwise overrun it."""
    for i in source.graph.writes:
        copy.inputs[i].copy_(source.inputs[i])
