"""Compiling a loaded model's graphs from source: trace, look the fingerprint up in the bundle, and stitch."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.call_overhead import without_idle_wrapper
from kopt._torch.serving.tracing import FunctionalGraph, has_fused_layers
from kopt.bundle.schema import Bundle, Placement, StitchedGraph
from kopt.errors import BundleError, IncompatibleBundle, ReplacementError
from kopt.graph.convert import from_module
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Node
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace, weight_positions
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.prepared import WeightStore
from kopt.runtime.status import add_reason
from kopt.runtime.stitching import CallingConvention, Compiled, PlacedReplacement, compile_code, with_prepared_inputs

if TYPE_CHECKING:
    from kopt.runtime.ranges import CallRange
    from kopt.runtime.replay import ReplayedGraph

_log = logging.getLogger("kopt")


@dataclass
class DynamoGraph:
    """A graph as Dynamo hands it over. `placements` holds those of its call's graphs in the bundle, by fingerprint.

    Where there is precompiled code, `key` and `settings` find it, and `not_precompiled` says what stands in its way.
    One that is `replayed` is compiled without torch's CUDA graphs.
    """

    module: fx.GraphModule
    inputs: list[Any]
    placements: Mapping[str, Sequence[Placement]] = field(default_factory=dict)
    call_range: "CallRange | None" = None
    replayed: "ReplayedGraph | None" = None
    key: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    not_precompiled: str = ""
    read: tuple[FunctionalGraph, AtenGraph, str] | None = None
    started: float = field(default_factory=time.perf_counter)


class StitchedMetadata(Struct, frozen=True):
    """All that serving a covered graph needs from its trace, besides the code.

    `direct` and `order` are the trace's, and `replaced` has the ops that went. In a range, the product of the call's
    dimensions is `fixed` times the inputs at `dimensions`.
    """

    fingerprint: str
    direct: bool
    order: tuple[int, ...] | None = None
    convention: CallingConvention = CallingConvention()
    replaced: tuple[Node, ...] = ()
    dimensions: tuple[int, ...] = ()
    fixed: int = 1


class Compiler:
    """For one model with one bundle. Subclasses load precompiled code, or save it."""

    def __init__(self, model: Callable[..., Any], bundle: Bundle, options: LoadOptions) -> None:
        self.model, self.bundle, self.options = model, bundle, options
        self.replacements = _load_replacements(bundle, options.exclude)
        self.config = _inductor_config(bundle.stitch.compile)
        self.uses_cuda_graphs = bool(self.config.get("triton.cudagraphs"))
        self.store = WeightStore(model, options.frozen)
        self.counts = {"precompiled": 0, "from_source": 0}
        self.not_precompiled: dict[str, None] = {}

    def placements(self, graph: StitchedGraph) -> list[Placement]:
        """Those that are not excluded."""
        return [placement for placement in graph.placements if placement.replacement in self.replacements]

    def plain(self, graph: DynamoGraph) -> Compiled:
        with self._compiling(), without_idle_wrapper():  # which pays for routing the call
            code = inductor.compile_graph(graph.module, graph.inputs, self._config_for(graph))
        self._compiled(graph, code, None)
        return code

    def stitched(self, graph: DynamoGraph) -> tuple[StitchedMetadata, Compiled | None]:
        """No code where the bundle lacks the graph, or a range's graph has nothing to place."""
        functional, aten, found = self._read(graph)
        metadata = StitchedMetadata(found, functional.direct, functional.order)
        if (placements := graph.placements.get(found)) is None:
            return metadata, None
        if symbolic := aten.symbolic:
            if not placements:
                self._compiled(graph, None, metadata)
                return metadata, None
            symbolic.state_bounds()
            dimensions, fixed = symbolic.size_factors()
            dimensions = tuple(functional.order[i] for i in dimensions) if functional.order else dimensions
            metadata = structs.replace(metadata, dimensions=dimensions, fixed=fixed)
        placed = [PlacedReplacement(self.replacements[p.replacement], p.inputs, p.outputs) for p in placements]
        with self._compiling():
            code, convention = compile_code(aten, placed, self.store, self._config_for(graph))
        nodes = (aten.graph.nodes[i] for placement in placements for i in placement.nodes)
        replaced = tuple(Node(*kind) for kind in dict.fromkeys((x.op, x.kind, x.tensor) for x in nodes))
        metadata = structs.replace(metadata, convention=convention, replaced=replaced)
        self._compiled(graph, code, metadata)
        return metadata, functional.bind(self._with_prepared_inputs(graph, code, metadata))

    def _config_for(self, graph: DynamoGraph) -> dict[str, Any]:
        return self.config | {"triton.cudagraphs": False} if graph.replayed else self.config

    def _read(self, graph: DynamoGraph) -> tuple[FunctionalGraph, AtenGraph, str]:
        graph.read = graph.read or read_graph(
            graph.module, graph.inputs, self.model, graph.call_range, graph.placements
        )
        return graph.read

    def _with_prepared_inputs(self, graph: DynamoGraph, code: Compiled, metadata: StitchedMetadata) -> Compiled:
        used = [self.replacements[placement.replacement] for placement in graph.placements[metadata.fingerprint]]
        return with_prepared_inputs(code, metadata.convention, used, self.store)

    def _compiling(self) -> contextlib.AbstractContextManager[Any]:
        """Around Inductor's work."""
        return contextlib.nullcontext()

    def _compiled(self, graph: DynamoGraph, code: Compiled | None, metadata: StitchedMetadata | None) -> None:
        """After a graph has been compiled from source. torch.compile's own code has no `metadata`."""
        if code:
            self.counts["from_source"] += 1
            _log.info("Compiled %s in %.1f s", describe(metadata), time.perf_counter() - graph.started)
        if graph.not_precompiled:
            add_reason(self.not_precompiled, f"A graph is compiled from source, because {graph.not_precompiled}.")


def describe(metadata: StitchedMetadata | None) -> str:
    return f"the graph {metadata.fingerprint[:8]}" if metadata else "a graph without replacements"


def read_graph(
    module: fx.GraphModule, inputs: Sequence[Any], model: Any, call_range: "CallRange | None", known: Collection[str]
) -> tuple[FunctionalGraph, AtenGraph, str]:
    """A graph that Dynamo has just captured, and its fingerprint.

    A bundle may hold a graph with its fused layers whole, or a range's with its inputs as Dynamo ordered them. If such
    a form is among the `known` ones, it is the answer.
    """

    def read(functional: FunctionalGraph) -> tuple[FunctionalGraph, AtenGraph, str]:
        weights = weight_positions(functional, model)
        symbolic = call_range.symbolic(functional, weights) if call_range else None
        if call_range and symbolic and symbolic.fingerprint not in known:
            functional.order_inputs(list(symbolic.dimensions.values()))
            symbolic = call_range.symbolic(functional, weights := weight_positions(functional, model))
        graph, origins = (symbolic.graph, symbolic.origins) if symbolic else from_module(functional.module, weights)
        real = list(map(functional.inputs.get, range(len(functional.fakes))))
        aten = AtenGraph(functional.module, graph, origins, real, functional.fakes, functional.static, symbolic)
        return functional, aten, symbolic.fingerprint if symbolic else fingerprint(graph)

    found = read(trace(module, inputs))
    if known and found[2] not in known and has_fused_layers(module):
        whole = read(FunctionalGraph(module, inputs))
        return whole if whole[2] in known else found
    return found


def _load_replacements(bundle: Bundle, excluded: Collection[str]) -> dict[str, LoadedReplacement]:
    loaded = {}
    for one in bundle.stitch.replacements:
        if one.id not in excluded:
            try:
                loaded[one.id] = LoadedReplacement(bundle.sources[one.id], one.config, one.autotune)
            except ReplacementError as error:
                raise BundleError(f"Replacement {one.id} is not allowed to run: {error}") from None
    return loaded


def _inductor_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return inductor.config_for(arguments)
    except RuntimeError as error:
        cause = str(error).split(", known options")[0]
        raise IncompatibleBundle(f"This torch refuses the bundle's compile arguments: {cause}. Build again.") from None
