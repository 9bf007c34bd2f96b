"""Norms and softmax that Inductor reads twice, in one pass over memory."""

import math
from collections.abc import Iterator

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import Arg, Graph, Ref
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter
from kopt.rules import source
from kopt.rules.formulas import SOFTMAXES
from kopt.rules.hardware import power_of_two, tilings
from kopt.rules.proposal import Proposal
from kopt.rules.reductions import spelled
from kopt.rules.reductions.fused import Config, Fused, first_result, fuse, large_operand
from kopt.rules.reductions.layout import around

_GROUP, _LAYER = "aten.native_group_norm.default", "aten.native_layer_norm.default"
_INSTANCE = ("aten.native_batch_norm.default", "aten._native_batch_norm_legit.no_stats")

# Inductor makes one launch for a row up to this long, and rereads it from cache. A group norm takes it two.
_SHORT_ROW = 4096
_MOST_RESIDENT = 16384
# Every chunk of a row reads the statistics of all the others.
_MOST_ROW = 2**23
_MOST_COLUMN = 1024
# A relay needs a whole row, and as much output, to fit in L2.
_MOST_RELAY_BYTES = 2**23 + 2**22


class _Norm(Struct, frozen=True):
    """The kernel's arguments. `weight` and `bias` are numbered in the whole graph."""

    kind: str
    axes: tuple[int, int, int]
    eps: Arg = 0.0
    groups: int = 1
    span: int = 1
    weight: Arg = None
    bias: Arg = None


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for number, node in enumerate(graph.nodes):
        named = node.op in (*SOFTMAXES, _GROUP, _LAYER, *_INSTANCE)
        if not (named or node.op in spelled.REDUCTIONS) or (operand := large_operand(cutter, number)) is None:
            continue
        if named:
            norm, value = _named(graph, number, graph.tensor(operand).shape), first_result(cutter, number)
            fused = fuse(cutter, [number, value], operand) if norm and value is not None else None
        elif found := spelled.match(cutter, number):
            norm, fused = _Norm(found.kind, found.axes), found.fused
        else:
            continue
        if norm and fused and (configs := _tilings(fused, norm, node.op == _GROUP)):
            yield _write(fused, norm, configs)


def _named(graph: Graph, number: int, shape: tuple[int, ...]) -> _Norm | None:
    op, args, size = graph.nodes[number].op, graph.nodes[number].args, math.prod(shape)
    if op in SOFTMAXES:
        axes = around(shape, args[1])
        return _Norm(SOFTMAXES[op], axes) if axes else None
    if op == _LAYER:
        assert isinstance(args[1], tuple)
        length = math.prod(shape[-len(args[1]) :])
        return _Norm("standard", (size // length, length, 1), args[4], weight=args[2], bias=args[3])
    groups = args[6] if op == _GROUP else shape[1]
    assert isinstance(groups, int)
    # An instance norm is traced as a batch norm of one sample, in training mode and with no running statistics.
    if op in _INSTANCE and (shape[0] > 1 or not args[-3] or any(args[3:-3])):
        return None
    rows = shape[0] * groups
    return _Norm("standard", (rows, size // rows, 1), args[-1], groups, math.prod(shape[2:]), args[1], args[2])


def _tilings(fused: Fused, norm: _Norm, is_group: bool) -> list[Config]:
    (_, length, inner), steps = norm.axes, fused.steps(norm.axes)
    block = power_of_two(length)
    if steps is None or length < 2:
        return []
    if inner >= 32 and steps[2] == 1 and length <= _MOST_COLUMN:
        return _resident(block, *(min(max(16, size // block), power_of_two(inner)) for size in (8192, 4096)))
    if inner > 1 or steps[1] != 1 or length > _MOST_ROW or (length <= _SHORT_ROW and not is_group):
        return []
    if length <= _MOST_RESIDENT:
        return _resident(block, max(1, 2048 // block))
    apart = (1, 8192, 8, 0)
    if fused.region.tensor(fused.x).nbytes // norm.axes[0] > _MOST_RELAY_BYTES:
        return tilings("LANES BLOCK WARPS SLACK", apart, (1, 4096, 8, 0))
    return tilings("LANES BLOCK WARPS SLACK", (1, 8192, 8, 128), (1, 4096, 4, 256), (1, 16384, 16, 32), apart)


def _resident(block: int, *lanes: int) -> list[Config]:
    """32 elements a thread, or 16."""
    rows = [(count, block, max(1, count * block // each)) for count in lanes for each in (1024, 512)]
    return tilings("LANES BLOCK WARPS", *rows[:3])


def _write(fused: Fused, norm: _Norm, configs: list[Config]) -> Proposal:
    tables = [fused.number(arg.node) if isinstance(arg, Ref) else None for arg in (norm.weight, norm.bias)]
    names = ["None" if i is None else f"{variable(fused.region, i)}.contiguous()" for i in tables]
    hooks = [fused.prologue(norm.axes), fused.epilogue(norm.axes, with_input=True)]
    form = f'("{norm.kind}", {norm.eps}, {norm.groups}, {norm.span})'
    call = f"normalise(x, out, {form}, {', '.join(names)}, {hooks[0].arguments}, {hooks[1].arguments}, **tiling)"
    run = source.replay(fused.region, [i for i in tables if i is not None]) + fused.launch(call, norm.axes, norm.axes)
    what = norm.kind if norm.kind in SOFTMAXES.values() else "norm"
    return fused.proposal("norm", f"{what} over {norm.axes[1]} elements in one pass", "norms", hooks, run, configs)
