"""Compiling one ATen graph with replacements stitched in, and passing it their prepared tensors."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import Struct, structs
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.call_overhead import trusting_last_inputs
from kopt._torch.serving.tracing import as_fakes, picker
from kopt.graph.common_work import read_by_launches
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Graph, Tensor
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.stitch import Patch, drop_inputs, stitch
from kopt.graph.trace import AtenGraph
from kopt.graph.traced_prepare import storages
from kopt.runtime.prepared import PreparedInputs, WeightStore, layout_of, on_gpu_of

Compiled = Callable[..., Any]


@dataclass(frozen=True)
class PlacedReplacement:
    """With the numbers of the nodes that it reads (data, then weights) and replaces.

    An output that is also an input is written in place.
    """

    replacement: LoadedReplacement
    inputs: Sequence[int]
    outputs: Sequence[int]


class CallingConvention(Struct, frozen=True):
    """Compiled code takes the graph's inputs at `kept`, and then the tensors that are stored for each replacement.

    `weights` holds, for each replacement, the inputs that those are prepared from, or None if it stores nothing.
    """

    weights: tuple[tuple[int, ...] | None, ...] = ()
    kept: tuple[int, ...] | None = None  # None for all, where nothing is stored
    layouts: tuple[str, ...] = ()  # of the stored tensors
    temporary_bytes: int = 0  # the most that one replacement prepares within a call


def compile_stitched(
    aten: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore, config: Mapping[str, Any]
) -> Compiled:
    """A function of the graph's own inputs."""
    code, convention = compile_code(aten, placed, store, config)
    return with_prepared_inputs(code, convention, [one.replacement for one in placed], store)


def compile_code(
    aten: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore, config: Mapping[str, Any]
) -> tuple[Compiled, CallingConvention]:
    patches, prepared, convention = patches_for(aten, placed, store)
    examples = [*aten.examples, *as_fakes(prepared)]
    static: Collection[int] = {*aten.static, *range(len(aten.examples), len(examples))}
    module = stitch(aten.module, patches)
    if not prepared:
        return inductor.compile_aten(module, examples, static, config), convention
    # Weights that only a frozen `prepare` reads are left out, because every input costs time on every call.
    kept = drop_inputs(module, {position for positions in convention.weights for position in positions or ()})
    static = [new for new, old in enumerate(kept) if old in static]
    with trusting_last_inputs(len(prepared)):  # `PreparedInputs` checks them when it makes them
        code = inductor.compile_aten(module, [examples[i] for i in kept], static, config)
    layouts = tuple(map(layout_of, prepared))
    return code, structs.replace(convention, kept=tuple(kept[: -len(prepared)]), layouts=layouts)


def with_prepared_inputs(
    code: Compiled, convention: CallingConvention, replacements: Sequence[LoadedReplacement], store: WeightStore
) -> Compiled:
    """Stored tensors are looked up on each call, never bound."""
    store.temporary_bytes = max(store.temporary_bytes, convention.temporary_bytes)
    if convention.kept is None:
        return code
    needs = [(one, found) for one, found in zip(replacements, convention.weights, strict=True) if found is not None]
    pick, prepared = picker(convention.kept), PreparedInputs(store, needs, convention.layouts)
    return lambda *args: code(*pick(args), *prepared(args))


def patches_for(
    aten: AtenGraph, placed: Sequence[PlacedReplacement], store: WeightStore
) -> tuple[list[Patch], list[torch.Tensor], CallingConvention]:
    """Each replacement traced in the store's mode, and the stored tensors that the patches take as further inputs."""
    graph, patches, prepared = aten.graph, [], list[torch.Tensor]()
    prepared_from: list[tuple[int, ...] | None] = []
    traces: dict[object, fx.GraphModule] = {}  # which spares equal layers a second trace
    temporary_bytes, shared = 0, _shared(graph, placed)
    with store.lock, on_gpu_of(aten.inputs):
        for one in placed:
            replacement = one.replacement
            weights = tuple(i for i in one.inputs if graph.nodes[i].kind == "weight")
            live = tuple(map(graph.tensor, weights)) if replacement.prepares and not store.frozen else None
            stores = replacement.prepares
            if live is not None:
                traced = replacement.traced_prepare(live)
                stores, temporary_bytes = bool(traced.constants), max(temporary_bytes, traced.nbytes)
            stored = store.get(replacement, [aten.inputs[i] for i in weights]) if stores else ()
            direct = [i for i in one.inputs if not (replacement.prepares and store.frozen and i in weights)]
            patch = _patch(aten, one, direct, stored, live, traces)
            twice = _read_twice(patch)
            reread = shared.union(graph.base(i) for i in direct if aten.origins[i] in twice)
            kept = (i for i in map(graph.base, direct) if i in reread and _is_pointwise(graph, i))
            patches.append(replace(patch, shared=[aten.origins[i] for i in kept]))
            prepared_from.append(weights if stores else None)
            prepared += stored
    return patches, prepared, CallingConvention(tuple(prepared_from), temporary_bytes=temporary_bytes)


def _shared(graph: Graph, placed: Sequence[PlacedReplacement]) -> set[int]:
    """The values that one replacement's kernels may read at several sites."""
    launching = (one for one in placed if one.replacement.uses_triton)
    reads = Counter((one.replacement, i) for one in launching for i in set(map(graph.base, one.inputs)))
    return {i for (_, i), count in reads.items() if count > 1}


def _read_twice(patch: Patch) -> list[fx.Node]:
    """Its inputs that several of its launches read."""
    reads = read_by_launches(patch.module)
    pairs = zip(patch.inputs, patch.module.graph.find_nodes(op="placeholder"), strict=False)
    return [given for given, own in pairs if any(reads[memory] > 1 for memory in storages(own))]


def _is_pointwise(graph: Graph, number: int) -> bool:
    node = graph.nodes[number]
    return (node.kind == "pointwise" or node.name == "_to_copy") and graph.tensor(number).is_dense


def _patch(
    aten: AtenGraph,
    placed: PlacedReplacement,
    direct: Sequence[int],
    stored: Sequence[torch.Tensor],
    live: tuple[Tensor, ...] | None,
    traces: dict[object, fx.GraphModule],
) -> Patch:
    """It reads the graph's nodes `direct`, then `stored`. `live` holds the weights' types if it prepares them too."""
    graph, replacement = aten.graph, placed.replacement
    results = [i for i in placed.outputs if i not in direct]
    written = tuple(direct.index(i) for i in placed.outputs if i in direct)
    made, likes = list(results), list(results)
    for target in (direct[position] for position in written):
        made.append(value := graph.new_value(write := graph.writes[target]))
        # Only other readers of the new value need it in eager's strides.
        likes.append(target if [*aten.origins[value].users] == [aten.origins[write]] else value)
    inputs, outputs = ([aten.origins[i] for i in numbers] for numbers in (direct, made))
    extra = list(filter(None, map(tensor_type, stored)))
    if aten.symbolic:
        module = aten.symbolic.trace(replacement, direct, extra, likes, live, written)
        inputs = [*aten.symbolic.dimensions.values(), *inputs]
    else:
        types, wanted = (*map(graph.tensor, direct), *extra), tuple(map(graph.tensor, likes))
        if (key := (replacement, types, wanted)) not in traces:
            traces[key] = replacement.trace(types, wanted, weights=live, written=written)
        module = traces[key]
    views = [aten.origins[i] for i in results if graph.base(i) in set(results) - {i}]
    return Patch(module, inputs, outputs, len(stored), views)
