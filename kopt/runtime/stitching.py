"""Compiling one graph with its replacements stitched in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct, structs
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.call_overhead import trusting_last_inputs
from kopt._torch.serving.tracing import as_fakes
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Node, Tensor
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.stitch import Patch, drop_inputs, stitch
from kopt.graph.trace import AtenGraph
from kopt.runtime.prepared import Feed, WeightStore, layout_of, on_gpu_of, picker


@dataclass(frozen=True)
class PlacedReplacement:
    """A program, and the numbers of the nodes that it reads (data, then weights) and replaces."""

    program: LoadedReplacement
    inputs: Sequence[int]
    outputs: Sequence[int]


class Wiring(Struct, frozen=True):
    """How compiled code is called: with the graph's inputs at `kept`, then what is stored for each piece.

    `weights` holds the inputs that a piece's stored tensors are prepared from, or None if nothing is stored for it.
    """

    weights: tuple[tuple[int, ...] | None, ...] = ()
    kept: tuple[int, ...] | None = None  # None for all, where nothing is stored
    layouts: tuple[str, ...] = ()  # of the stored tensors
    temporary_bytes: int = 0  # the most that one piece prepares within a call


class Plan(Struct, frozen=True):
    """All that serving a covered graph needs from its trace, besides the code.

    `recipe` is a digest of what was stitched in, and `replaced` has the ops that went. `direct` is the trace's. In a
    range, the call's work is `fixed` times the inputs at `dimensions`.
    """

    fingerprint: str
    recipe: str
    wiring: Wiring = Wiring()
    replaced: tuple[Node, ...] = ()
    direct: bool = True
    dimensions: tuple[int, ...] = ()
    fixed: int = 1


def compile_stitched(
    source: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore, config: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function of the graph's own inputs."""
    code, wiring = compile_code(source, placed, store, config)
    return wired(code, wiring, [piece.program for piece in placed], store)


def compile_code(
    source: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore, config: Mapping[str, Any]
) -> tuple[Callable[..., Any], Wiring]:
    patches, prepared, wiring = patches_for(source, placed, store)
    examples = [*source.examples, *as_fakes(prepared)]
    static: Collection[int] = {*source.static, *range(len(source.examples), len(examples))}
    module = stitch(source.module, patches)
    if not prepared:
        return inductor.compile_aten(module, examples, static, config), wiring
    # Weights that only a frozen `prepare` reads are left out, because every input costs time on every call.
    kept = drop_inputs(module, {position for positions in wiring.weights for position in positions or ()})
    static = [new for new, old in enumerate(kept) if old in static]
    with trusting_last_inputs(len(prepared)):  # `Feed` checks them when it makes them
        code = inductor.compile_aten(module, [examples[i] for i in kept], static, config)
    return code, structs.replace(wiring, kept=tuple(kept[: -len(prepared)]), layouts=tuple(map(layout_of, prepared)))


def wired(
    code: Callable[..., Any], wiring: Wiring, programs: Sequence[LoadedReplacement], store: WeightStore
) -> Callable[..., Any]:
    """Stored tensors are looked up on each call, never bound."""
    store.temporary_bytes = max(store.temporary_bytes, wiring.temporary_bytes)
    if wiring.kept is None:
        return code
    needs = [(program, found) for program, found in zip(programs, wiring.weights, strict=True) if found is not None]
    pick, feed = picker(wiring.kept), Feed(store, needs, wiring.layouts)
    return lambda *args: code(*pick(args), *feed(args))


def patches_for(
    source: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore
) -> tuple[list[Patch], list[torch.Tensor], Wiring]:
    """Each piece traced in the store's mode, and the stored tensors that the patches take as further inputs."""
    graph, patches, prepared = source.graph, [], list[torch.Tensor]()
    sources: list[tuple[int, ...] | None] = []
    traces: dict[object, fx.GraphModule] = {}  # which spares equal layers a second trace
    temporary_bytes = 0
    with store.lock, on_gpu_of(source.inputs):
        for piece in placed:
            program = piece.program
            weights = tuple(i for i in piece.inputs if graph.nodes[i].kind == "weight")
            live = tuple(map(graph.tensor, weights)) if program.prepares and not store.frozen else None
            stores = program.prepares
            if live is not None:
                traced = program.traced_prepare(live)
                stores, temporary_bytes = bool(traced.constants), max(temporary_bytes, traced.nbytes)
            stored = store.get(program, [source.inputs[i] for i in weights]) if stores else ()
            direct = [i for i in piece.inputs if not (program.prepares and store.frozen and i in weights)]
            patches.append(_patch(source, piece, direct, stored, live, traces))
            sources.append(weights if stores else None)
            prepared += stored
    return patches, prepared, Wiring(tuple(sources), temporary_bytes=temporary_bytes)


def _patch(
    source: AtenGraph,
    piece: PlacedReplacement,
    direct: Sequence[int],
    stored: Sequence[torch.Tensor],
    live: tuple[Tensor, ...] | None,
    traces: dict[object, fx.GraphModule],
) -> Patch:
    """It reads the graph's nodes `direct`, then `stored`. `live` holds the weights' types if it prepares them too."""
    graph, program = source.graph, piece.program
    inputs, outputs = ([source.origins[i] for i in numbers] for numbers in (direct, piece.outputs))
    extra = list(filter(None, map(tensor_type, stored)))
    if source.symbolic:
        module = source.symbolic.trace(program, direct, extra, piece.outputs, live)
        inputs = [*source.symbolic.dimensions.values(), *inputs]
    else:
        types = (*map(graph.tensor, direct), *extra)
        if (program, types) not in traces:
            traces[program, types] = program.trace(types, [graph.tensor(i) for i in piece.outputs], weights=live)
        module = traces[program, types]
    views = [source.origins[i] for i in piece.outputs if graph.base(i) in set(piece.outputs) - {i}]
    return Patch(module, inputs, outputs, len(stored), views)
