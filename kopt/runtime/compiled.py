"""Compiling one graph with its replacements stitched in."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.graph import internals
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Graph, Tensor
from kopt.graph.replacement import Program
from kopt.graph.stitch import Patch, drop_inputs, stitch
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
    traces: dict[tuple[Program, tuple[Tensor, ...]], fx.GraphModule] = {}
    patches = []
    # A traced `torch.empty(..., device=x.device)` names the current GPU, which need not be the model's.
    gpu = next((x.device for x in source.inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)
    for piece in placed:
        extra = next(remaining) if piece.program.prepares else ()
        direct = [i for i in piece.inputs if not (piece.program.prepares and graph.nodes[i].kind == "weight")]
        key = (piece.program, (*map(graph.tensor, direct), *filter(None, map(tensor_type, extra))))
        if key not in traces:
            with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
                traces[key] = piece.program.trace(key[1], [graph.tensor(i) for i in piece.outputs])
        inputs, outputs = ([source.origins[i] for i in numbers] for numbers in (direct, piece.outputs))
        views = [source.origins[i] for i in piece.outputs if graph.base(i) in set(piece.outputs) - {i}]
        patches.append(Patch(traces[key], inputs, outputs, len(extra), views))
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
