"""Compiling one graph with its replacements stitched in."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import fx

from kopt.graph import internals
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Graph, Node
from kopt.graph.replacement import Program
from kopt.graph.stitch import Patch, drop_inputs, stitch
from kopt.graph.symbolic import Symbolic
from kopt.runtime.prepared import Feed, WeightStore, layout_of, picker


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


class Wiring(Struct, frozen=True):
    """How compiled code is called: with the graph's inputs at `kept`, then what each piece prepares from `weights`."""

    weights: tuple[tuple[int, ...], ...] = ()
    kept: tuple[int, ...] | None = None  # None for all, where nothing is prepared
    layouts: tuple[str, ...] = ()  # of the prepared tensors
    hasty: bool = False  # it may start before the weights are checked, since a second run would undo the first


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
    source: Source, placed: Sequence[Placed], store: WeightStore, config: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function of the graph's own inputs."""
    code, wiring = compile_code(source, placed, store, config)
    return wired(code, wiring, [piece.program for piece in placed], store)


def compile_code(
    source: Source, placed: Sequence[Placed], store: WeightStore, config: Mapping[str, Any]
) -> tuple[Callable[..., Any], Wiring]:
    graph = source.graph
    weights = tuple(
        tuple(i for i in piece.inputs if piece.program.prepares and graph.nodes[i].kind == "weight") for piece in placed
    )
    groups = _feed(Wiring(weights), [piece.program for piece in placed], store).groups(source.inputs)
    remaining = iter(groups)
    traces: dict[object, fx.GraphModule] = {}
    patches = [patch_for(source, piece, next(remaining) if piece.program.prepares else (), traces) for piece in placed]
    prepared: list[torch.Tensor] = [tensor for group in groups for tensor in group]
    examples = [*source.examples, *internals.as_fakes(prepared)]
    static: Collection[int] = {*source.static, *range(len(source.examples), len(examples))}
    module = stitch(source.module, patches)
    if not prepared:
        return internals.inductor_for_aten(module, examples, static, config), Wiring(weights)
    # Weights that only `prepare` reads are left out, because every input costs time on every call.
    sources = {position for positions in weights for position in positions}
    kept = drop_inputs(module, sources)
    static = [new for new, old in enumerate(kept) if old in static]
    with internals.trusting_last_inputs(len(prepared)):  # `Feed` checks them when they change
        code = internals.inductor_for_aten(module, [examples[i] for i in kept], static, config)
    hasty = bool(config.get("triton.cudagraphs")) and _is_harmless(graph, sources)
    return code, Wiring(weights, tuple(kept[: -len(prepared)]), tuple(map(layout_of, prepared)), hasty)


def _is_harmless(graph: Graph, stale: Collection[int]) -> bool:
    """Whether a run with old values for these inputs leaves no trace. An old index could be out of bounds."""
    reached = set(stale)
    for number, node in enumerate(graph.nodes):
        if node.kind == "fixed" and node.op not in ("constant", "getitem"):
            return False
        if read := reached.intersection(node.reads()):
            if any((tensor := graph.nodes[i].tensor) and "int" in tensor.dtype for i in read):
                return False
            reached.add(number)
    return True


def wired(
    code: Callable[..., Any], wiring: Wiring, programs: Sequence[Program], store: WeightStore
) -> Callable[..., Any]:
    """Prepared tensors are looked up on each call, never bound."""
    if wiring.kept is None:
        return code
    pick, feed = picker(wiring.kept), _feed(wiring, programs, store)

    def hastily(*args: Any) -> Any:
        """A CUDA graph leaves the host idle while it runs, and the GPU idle until it starts. So it starts first."""
        if (likely := feed.likely) is None:
            return code(*pick(args), *feed(args))
        outputs = code(*pick(args), *likely)
        if (prepared := feed(args)) is likely:
            return outputs
        del outputs
        return code(*pick(args), *prepared)

    return hastily if wiring.hasty else lambda *args: code(*pick(args), *feed(args))


def _feed(wiring: Wiring, programs: Sequence[Program], store: WeightStore) -> Feed:
    needs = [need for need in zip(programs, wiring.weights, strict=True) if need[0].prepares]
    return Feed(store, needs, wiring.layouts)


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
