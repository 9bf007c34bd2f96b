"""Norms and softmax that Inductor reads twice, in one pass over memory."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct

from kopt.graph.ir import Arg, Ref
from kopt.graph.open_sizes import varies
from kopt.rules.draft import Call, Config, Draft, Role
from kopt.rules.hardware import tilings
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Op
from kopt.rules.pointwise import SOFTMAXES
from kopt.rules.reductions import spelled
from kopt.rules.reductions.axes import around
from kopt.rules.reductions.fused import OPERAND, Fused, first_result, fuse
from kopt.rules.shapes import power_of_two

_GROUP, _LAYER = "aten.native_group_norm.default", "aten.native_layer_norm.default"
_INSTANCE = ("aten.native_batch_norm.default", "aten._native_batch_norm_legit.no_stats")
_NORM = Op((*SOFTMAXES, _GROUP, _LAYER, *_INSTANCE, *spelled.REDUCTIONS), OPERAND)

# Inductor makes one launch for a row up to this long, and rereads it from cache. A group norm takes it two.
_SHORT_ROW = 4096
_MOST_RESIDENT = 16384
# Every chunk of a row reads the statistics of all the others.
_MOST_ROW = 2**23
_MOST_COLUMN = 1024
# A relay needs a whole row, and as much output, to fit in L2.
_MOST_RELAY_BYTES = 2**23 + 2**22


class _Form(Struct, frozen=True):
    """The kernel's arguments. `weight` and `bias` are numbered in the whole graph."""

    kind: str
    axes: tuple[int, int, int]
    eps: Arg = 0.0
    groups: int = 1
    span: int = 1
    weight: Arg = None
    bias: Arg = None


def norm(graph: RuleGraph) -> Iterator[Draft]:
    for match in _NORM.find(graph):
        number, operand, op = match.root, match["operand"], graph.nodes[match.root].op
        if op not in spelled.REDUCTIONS:
            form, value = _named(graph, number, graph.tensor(operand).shape), first_result(graph, number)
            fused = fuse(graph, [number, value], operand) if form and value is not None else None
        elif found := spelled.match(graph, number):
            form, fused = _Form(found.kind, found.axes), found.fused
        else:
            continue
        if form and fused and (configs := _tilings(fused, form, op == _GROUP)):
            yield _draft(fused, form, configs)


def _named(graph: RuleGraph, number: int, shape: tuple[int, ...]) -> _Form | None:
    op, args, size = graph.nodes[number].op, graph.nodes[number].args, math.prod(shape)
    if op in SOFTMAXES:
        axes = around(shape, graph.nodes[number])
        return _Form(SOFTMAXES[op], axes) if axes else None
    if op == _LAYER:
        assert isinstance(args[1], tuple)
        length = math.prod(shape[-len(args[1]) :])
        return _Form("standard", (size // length, length, 1), args[4], weight=args[2], bias=args[3])
    groups = args[6] if op == _GROUP else shape[1]
    assert isinstance(groups, int)
    # An instance norm is traced as a batch norm of one sample, in training mode and with no running statistics.
    if op in _INSTANCE and (shape[0] > 1 or not args[-3] or any(args[3:-3])):
        return None
    rows = shape[0] * groups
    return _Form("standard", (rows, size // rows, 1), args[-1], groups, math.prod(shape[2:]), args[1], args[2])


def _tilings(fused: Fused, form: _Form, is_group: bool) -> Sequence[Config]:
    (_, length, inner), steps = form.axes, fused.steps(form.axes)
    block = power_of_two(length)
    if steps is None or length < 2 or varies(form.groups):
        return []
    if inner >= 32 and steps[2] == 1 and length <= _MOST_COLUMN:
        return _resident(block, *(min(max(16, size // block), power_of_two(inner)) for size in (8192, 4096)))
    if inner > 1 or steps[1] != 1 or length > _MOST_ROW or (length <= _SHORT_ROW and not is_group):
        return []
    if length <= _MOST_RESIDENT:
        return _resident(block, max(1, 2048 // block))
    apart = (1, 8192, 8, 0)
    if fused.region.tensor(fused.x).nbytes // form.axes[0] > _MOST_RELAY_BYTES:
        return tilings("LANES BLOCK WARPS SLACK", apart, (1, 4096, 8, 0))
    return tilings("LANES BLOCK WARPS SLACK", (1, 8192, 8, 128), (1, 4096, 4, 256), (1, 16384, 16, 32), apart)


def _resident(block: int, *lanes: int) -> Sequence[Config]:
    """32 elements a thread, or 16."""
    rows = [(count, block, max(1, count * block // each)) for count in lanes for each in (1024, 512)]
    return tilings("LANES BLOCK WARPS", *rows[:3])


def _draft(fused: Fused, form: _Form, configs: Sequence[Config]) -> Draft:
    region, hooks = fused.region, [fused.prologue(form.axes), fused.epilogue(form.axes, with_input=True)]
    tables = [region.inner(arg.node) if isinstance(arg, Ref) else None for arg in (form.weight, form.bias)]
    names = ["None" if i is None else f"{region.variable(i)}.contiguous()" for i in tables]
    constants = f'("{form.kind}", {form.eps}, {form.groups}, {form.span})'
    call = Call("normalise", ["x", "out", constants, *names, *(hook.arguments for hook in hooks), "**config"])
    return Draft(
        region,
        f"{form.kind if form.kind in SOFTMAXES.values() else 'norm'} over {form.axes[1]} elements in one pass",
        kernels=["reductions.kernels.norms"],
        hooks=hooks,
        configs=configs,
        role=Role.LAYER,
        run=[region.replay(tables), *fused.launch(call, form.axes, form.axes)],
    )
