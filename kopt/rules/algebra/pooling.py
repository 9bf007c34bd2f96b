"""Following a convolution's result through sums, means, average pools and the affine steps among them."""

import math
from collections.abc import Iterator

from msgspec import Struct, structs

from kopt.graph.ir import Arg, Graph, Node
from kopt.graph.regions import Cutter
from kopt.rules.algebra.affine import FLOATS, REDUCTIONS, reduced_dims
from kopt.rules.algebra.channels import Term, channelwise
from kopt.rules.algebra.windows import Window
from kopt.rules.convolution import Convolution
from kopt.rules.linear import only_user

POOLS = {f"aten.{kind}avg_pool{rank}d.default": rank for kind in ("", "_adaptive_") for rank in (2, 3)}
_CHANNELS = 1


class Pooled(Struct, frozen=True):
    """What the last of `nodes` holds. `windows` has the batch, the channels and then the spatial axes.

    `terms` change the weight and the bias in turn, and None among them sums the channels. A sum over any other axis
    leaves the bias as it is, to be multiplied by `count` at the end; so offsets after it are divided by its count.
    """

    nodes: tuple[int, ...]
    windows: tuple[Window, ...]
    terms: tuple[Term | None, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(sum(window.counts) for axis, window in enumerate(self.windows) if axis != _CHANNELS)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(window.size for window in self.windows)


def stages(cutter: Cutter, conv: Convolution) -> Iterator[Pooled]:
    """Ever longer chains from the convolution, in which each value has one user."""
    graph = cutter.graph
    state: Pooled | None = Pooled((conv.node,), tuple(Window(size) for size in graph.tensor(conv.node).shape))
    while state and graph.tensor(state.nodes[-1]).dtype in FLOATS:
        yield state
        user = only_user(cutter, state.nodes[-1])
        state = None if user is None else _advance(cutter, state, user)


def _advance(cutter: Cutter, state: Pooled, user: int) -> Pooled | None:
    graph, value = cutter.graph, state.nodes[-1]
    node, held = graph.nodes[user], _held(graph.tensor(value).shape, state.sizes)
    if held is None or node.kind == "fixed":
        return None
    if node.op in REDUCTIONS:
        axes = [axis for dim in reduced_dims(node, len(held)) for axis in held[dim]] if held else []
        widths = {axis: (state.sizes[axis], 1) for axis in axes}
        return _summed(state, user, widths, math.prod(state.sizes[i] for i in axes) if node.name == "mean" else 1)
    if node.op in POOLS:
        return _pool(graph, state, user, held)
    found = channelwise(cutter, user, value, held.index((_CHANNELS,)) if (_CHANNELS,) in held else None)
    if found is None:
        return None
    result, terms = found
    terms = [Term("+", f"({x.text}) / {state.count}") if x.op == "+" and state.count > 1 else x for x in terms]
    return structs.replace(state, nodes=(*state.nodes, result), terms=(*state.terms, *terms))


def _held(shape: tuple[int, ...], sizes: tuple[int, ...]) -> list[tuple[int, ...]] | None:
    """The axes longer than 1 that make up each dimension. None where a reshape has split one."""
    waiting, held = [axis for axis, size in enumerate(sizes) if size > 1], []
    for size in shape:
        axes: list[int] = []
        while math.prod(sizes[axis] for axis in axes) < size:
            axes.append(waiting.pop(0))
        if math.prod(sizes[axis] for axis in axes) != size:
            return None
        held.append(tuple(axes))
    return held


def _pool(graph: Graph, state: Pooled, user: int, held: list[tuple[int, ...]]) -> Pooled | None:
    node = graph.nodes[user]
    rank = POOLS[node.op]
    before, after = graph.tensor(state.nodes[-1]).shape[-rank:], graph.tensor(user).shape[-rank:]
    if "adaptive" in node.op:
        if 0 in after or any(old % new for old, new in zip(before, after, strict=True)):
            return None
        kernel = strides = tuple(old // new for old, new in zip(before, after, strict=True))
    else:
        kernel, strides, padding = pool_settings(node)
        if any(padding):
            return None
    widths = {}
    for axes, old, new, width, stride in zip(held[-rank:], before, after, kernel, strides, strict=True):
        if width > old or new != (old - width) // stride + 1:  # ceil_mode has added a shorter window
            return None
        if width > 1 or new < old:
            if len(axes) != 1 or axes[0] <= _CHANNELS:
                return None
            widths[axes[0]] = width, stride
    divisor = node.kwargs.get("divisor_override")
    return _summed(state, user, widths, divisor if isinstance(divisor, int) else math.prod(kernel))


def pool_settings(node: Node) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """An average pool's kernel, stride and padding, with an entry for each axis."""

    def each(arg: Arg) -> tuple[int, ...]:
        values = tuple(n for n in (arg if isinstance(arg, tuple) else (arg,)) if isinstance(n, int))
        return values * POOLS[node.op] if len(values) == 1 else values

    kernel = each(node.args[1])
    return kernel, each(node.kwargs.get("stride")) or kernel, each(node.kwargs.get("padding", 0))


def _summed(state: Pooled, user: int, widths: dict[int, tuple[int, int]], divisor: int) -> Pooled:
    windows = tuple(old.pooled(*widths[axis]) if axis in widths else old for axis, old in enumerate(state.windows))
    terms: list[Term | None] = [None] if _CHANNELS in widths else []
    terms += [Term("*", f"1 / {divisor}")] if divisor != 1 else []
    return Pooled((*state.nodes, user), windows, (*state.terms, *terms))
