"""Getting a loaded model's graphs compiled: from the bundle's precompiled code where it fits, and else from source."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec import structs
from torch import Tensor, fx

from kopt._torch.serving import inductor
from kopt._torch.serving.call_overhead import without_idle_wrapper
from kopt._torch.serving.encoder_layer import fused_layers
from kopt._torch.serving.tensors import storage_id
from kopt.bundle.schema import Placement
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Node
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, Traced, bind_directly, trace
from kopt.runtime.precompiled import Request, Shelf
from kopt.runtime.prepared import WeightStore
from kopt.runtime.ranges import CallRange
from kopt.runtime.stitching import PlacedReplacement, Plan, compile_code, wired

Compiled = Callable[..., Any]

_PLAIN = "a graph without replacements"


class Compiler:
    def __init__(
        self,
        model: Any,
        programs: Mapping[str, LoadedReplacement],
        store: WeightStore,
        config: Mapping[str, Any],
        shelf: Shelf,
    ) -> None:
        self._model, self._programs, self._store, self._config = model, programs, store, config
        self.shelf = shelf

    def request(self, module: fx.GraphModule, inputs: list[Any]) -> Request:
        return self.shelf.request(module, inputs, self._model, self._config)

    def plain(self, request: Request) -> Compiled:
        """What torch.compile would run."""
        _, code = self.shelf.find(request, self._config) or (None, None)
        if code:
            self.shelf.loaded(request, _PLAIN)
            return code
        with self.shelf.compiling(), without_idle_wrapper():  # which pays for routing the call
            code = inductor.compile_graph(request.module, request.inputs, self._config)
        self.shelf.compiled(request, _PLAIN, code)
        return code

    def stitched(
        self, request: Request, placements: Mapping[str, Sequence[Placement]], opener: CallRange | None
    ) -> tuple[Plan, Compiled | None]:
        """No code where `placements` lacks the graph's fingerprint, or a range's graph has nothing to place."""

        def recipe(fingerprint: str) -> str:
            return self._recipe(placements[fingerprint], opener) if fingerprint in placements else ""

        found_on_shelf = self.shelf.find(request, self._config, lambda x: x.recipe == recipe(x.fingerprint))
        saved, code = found_on_shelf or (None, None)
        plan = saved.plan if saved else None
        bind = bind_directly
        # The key stands for the fingerprint, so the trace is needed only for the wrapper that some graphs run in.
        if plan is None or not plan.direct:
            traced, source, found = read_graph(request.module, request.inputs, self._model, opener, placements)
            bind = traced.bind
            if found not in placements:
                return Plan(found, ""), None
            if plan is None or plan.fingerprint != found:
                plan = Plan(found, recipe(found), direct=traced.direct)
                plan, code = self._from_source(request, source, placements[found], plan)
                saved = None
        if code is None:
            return plan, None
        if saved:
            self.shelf.loaded(request, _describe(plan))
        programs = [self._programs[p.replacement] for p in placements[plan.fingerprint]]
        return plan, bind(wired(code, plan.wiring, programs, self._store))

    def _from_source(
        self, request: Request, source: AtenGraph, placements: Sequence[Placement], plan: Plan
    ) -> tuple[Plan, Compiled | None]:
        if symbolic := source.symbolic:
            if not placements:
                self.shelf.compiled(request, _describe(plan), None, plan)
                return plan, None
            symbolic.state_bounds()
            dimensions = tuple(map(symbolic.origins.index, symbolic.dimensions.values()))
            plan = structs.replace(plan, dimensions=dimensions, fixed=symbolic.work()([1] * len(request.inputs)))
        placed = [PlacedReplacement(self._programs[p.replacement], p.inputs, p.outputs) for p in placements]
        with self.shelf.compiling():
            code, wiring = compile_code(source, placed, self._store, self._config)
        nodes = (source.graph.nodes[i] for p in placements for i in p.nodes)
        replaced = tuple(Node(*kind) for kind in dict.fromkeys((x.op, x.kind, x.tensor) for x in nodes))
        plan = structs.replace(plan, wiring=wiring, replaced=replaced)
        on_cpu = not any(x.tensor and x.tensor.device == "cuda" for x in replaced)
        if request.key and on_cpu and any(piece.program.uses_triton for piece in placed):
            request.why = "its Triton kernels run in the interpreter"
        self.shelf.compiled(request, _describe(plan), code, plan)
        return plan, code

    def _recipe(self, placements: Sequence[Placement], opener: CallRange | None) -> str:
        used = {p.replacement: self._programs[p.replacement] for p in placements}
        programs = [(x.source, sorted(x.config.items()), sorted(x.autotune.items())) for x in used.values()]
        sites = [(p.replacement, p.nodes, p.inputs, p.outputs) for p in placements]
        sizes = opener and (opener.pattern, opener.bounds)
        return hashlib.sha256(repr((programs, sites, sizes, self._store.frozen)).encode()).hexdigest()


def with_own_outputs(backend: Callable[..., Compiled]) -> Callable[..., Compiled]:
    """A CUDA graph overwrites its last outputs. Callers keep a recurrent layer's, which is eager in torch.compile."""

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        compiled = backend(module, inputs)

        def run(*args: Any) -> list[Any]:
            outputs = compiled(*args)
            given = {storage_id(x) for x in args if isinstance(x, Tensor)}
            return [x.clone() if isinstance(x, Tensor) and storage_id(x) not in given else x for x in outputs]

        return run

    return compile_graph


def _describe(plan: Plan) -> str:
    return f"the graph {plan.fingerprint[:8]}"


def read_graph(
    module: fx.GraphModule, inputs: Sequence[Any], model: Any, opener: CallRange | None, known: Collection[str]
) -> tuple[Traced, AtenGraph, str]:
    """A graph that Dynamo has just captured, and its fingerprint.

    A bundle may hold a graph with its fused layers whole. If that form is among the `known` ones, it is the answer.
    """
    found = _read(trace(module, inputs), model, opener)
    if known and found[2] not in known and fused_layers(module):
        whole = _read(Traced(module, inputs), model, opener)
        return whole if whole[2] in known else found
    return found


def _read(traced: Traced, model: Any, opener: CallRange | None) -> tuple[Traced, AtenGraph, str]:
    symbolic = opener.symbolic(traced, model) if opener else None
    graph, origins = (symbolic.graph, symbolic.origins) if symbolic else traced.convert(model)
    inputs = list(map(traced.inputs.get, range(len(traced.fakes))))
    source = AtenGraph(traced.module, graph, origins, inputs, traced.fakes, traced.static, symbolic)
    return traced, source, symbolic.fingerprint if symbolic else fingerprint(graph)
