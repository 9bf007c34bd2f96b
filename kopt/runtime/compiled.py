"""Compiling one graph with its replacements stitched in."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.graph import internals
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Graph
from kopt.graph.replacement import Program
from kopt.graph.stitch import Patch, drop_inputs, stitch
from kopt.graph.symbolic import Symbolic
from kopt.runtime.prepared import Feed, WeightStore, picker


@dataclass(frozen=True)
class Placed:
    """A program, and the numbers of the nodes that it reads (data, then weights) and replaces."""

    program: Program
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclass(frozen=True)
class Source:
    """An ATen graph in both forms, with real inputs, the inputs to compile for, and which of them stay in place."""

    module: fx.GraphModule
    graph: Graph
    origins: Sequence[fx.Node]
    inputs: Sequence[Any]
    examples: Sequence[Any]
    static: Sequence[int]
    symbolic: Symbolic | None = None


def compile_stitched(
    source: Source, placed: Sequence[Placed], store: WeightStore, config: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function of the graph's own inputs. Prepared tensors are looked up on each call, never bound."""
    graph = source.graph
    preparing = [piece for piece in placed if piece.program.prepares]
    needs = [(piece.program, [i for i in piece.inputs if graph.nodes[i].kind == "weight"]) for piece in preparing]
    feed = Feed(store, needs)
    groups = feed.groups(source.inputs)
    remaining = iter(groups)
    traces: dict[object, fx.GraphModule] = {}
    patches = [patch_for(source, piece, next(remaining) if piece.program.prepares else (), traces) for piece in placed]
    prepared: list[torch.Tensor] = [tensor for group in groups for tensor in group]
    examples = [*source.examples, *internals.as_fakes(prepared)]
    static: Collection[int] = {*source.static, *range(len(source.examples), len(examples))}
    module = stitch(source.module, patches)
    if not prepared:
        return internals.inductor_for_aten(module, examples, static, config)
    # Weights that only `prepare` reads are left out, because every input costs time on every call.
    kept = drop_inputs(module, {position for _, positions in needs for position in positions})
    static = [new for new, old in enumerate(kept) if old in static]
    compiled = internals.inductor_for_aten(module, [examples[i] for i in kept], static, config)
    pick = picker(kept[: -len(prepared)])
    return lambda *args: compiled(*pick(args), *feed(args))


def patch_for(
    source: Source, piece: Placed, prepared: Sequence[torch.Tensor], traces: dict[object, fx.GraphModule]
) -> Patch:
    """`traces` spares equal layers a second trace."""
    graph, program = source.graph, piece.program
    direct = [i for i in piece.inputs if not (program.prepares and graph.nodes[i].kind == "weight")]
    inputs, outputs = ([source.origins[i] for i in numbers] for numbers in (direct, piece.outputs))
    extra = list(filter(None, map(tensor_type, prepared)))
    key = (program, (*map(graph.tensor, direct), *extra))
    # A traced `torch.empty(..., device=x.device)` names the current GPU, which need not be the model's.
    gpu = next((x.device for x in source.inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)
    with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
        if source.symbolic:
            module = source.symbolic.trace(program, direct, extra, piece.outputs)
            inputs = [*source.symbolic.dimensions.values(), *inputs]
        else:
            module = traces[key] = traces.get(key) or program.trace(key[1], [graph.tensor(i) for i in piece.outputs])
    views = [source.origins[i] for i in piece.outputs if graph.base(i) in set(piece.outputs) - {i}]
    return Patch(module, inputs, outputs, len(prepared), views)
