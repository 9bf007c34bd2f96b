"""What capturing a model gives, as plain data. Imports no torch."""

from typing import Any

from msgspec import Struct

from kopt.bundle.schema import Argument, Bound, Environment, Example
from kopt.graph.ir import Graph
from kopt.graph.open_sizes import Formulas, opened


class Range(Struct, frozen=True):
    """The calls of an entry point that fit a pattern. A bundle's has the `sizes` at which it was gated."""

    arguments: tuple[Argument, ...]
    bounds: tuple[Bound, ...]
    entry: str = ""
    sizes: tuple[dict[str, int], ...] = ()


class Settings(Struct, frozen=True, omit_defaults=True):
    """The options that a job's result depends on.

    `ranges` and `graphs` hold the calls and fingerprints of a bundle that is being verified. If `ranges` is None, they
    come from `dynamic_shapes` or the workload.
    """

    compile: dict[str, Any]
    seed: int
    tolerance: float | None
    ranges: tuple[Range, ...] | None = ()
    graphs: tuple[str, ...] = ()
    frozen: bool = False


class Target(Struct, frozen=True):
    """The device that the model is on. `index` is a GPU's, as the model's process counts them."""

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

    `samples` are the sizes to gate it at, and `formulas` say how its nodes follow from the sizes.
    """

    arguments: tuple[Argument, ...]
    graphs: tuple[TracedGraph, ...]
    bounds: tuple[Bound, ...] = ()
    samples: tuple[Sample, ...] = ()
    formulas: Formulas = {}
    generated: str | None = None
    recurrent: bool = False
    entry: str = ""
    example: Example | None = None

    def open_graph(self) -> Graph:
        """A range's graph, with a Size for each size that varies."""
        return opened(self.samples[0].graph, self.formulas, {bound.name: bound.max for bound in self.bounds})


class Trace(Struct, frozen=True):
    """A model as jobs know it. `digest` covers its graphs and the content of its inputs and weights."""

    name: str
    target: Target
    calls: tuple[TracedCall, ...]
    digest: str
    warnings: tuple[str, ...]
    exclusive: bool = False  # its GPU is in exclusive-process mode
    workload: bool = False
