"""Following a convolution's result through sums, means, average pools and the affine steps among them."""

import math
from collections.abc import Iterator

from msgspec import Struct, structs

from kopt.graph.ir import Node
from kopt.graph.open_sizes import varies
from kopt.rules.algebra.affine import ALL_FLOATS, REDUCTIONS
from kopt.rules.algebra.channels import ChannelOp, channelwise
from kopt.rules.algebra.windows import Window
from kopt.rules.convolution import Convolution
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import per_axis, reduced_dims

POOLS = {f"aten.{kind}avg_pool{rank}d.default": rank for kind in ("", "_adaptive_") for rank in (2, 3)}
_CHANNELS = 1


class Pooled(Struct, frozen=True):
    """What the last of `nodes` holds. `windows` has the batch, the channels and then the spatial axes.

    `terms` change the weight and the bias in turn, and None among them sums the channels. A sum over any other axis
    leaves the bias as it is, to be multiplied by `count` at the end; so offsets after it are divided by its count.
    """

    nodes: tuple[int, ...]
    windows: tuple[Window, ...]
    terms: tuple[ChannelOp | None, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(sum(window.counts) for axis, window in enumerate(self.windows) if axis != _CHANNELS)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(window.size for window in self.windows)


def stages(graph: RuleGraph, conv: Convolution) -> Iterator[Pooled]:
    """Ever longer chains from the convolution, in which each value has one user."""
    state: Pooled | None = Pooled((conv.node,), tuple(Window(size) for size in graph.tensor(conv.node).shape))
    while state and graph.tensor(state.nodes[-1]).dtype in ALL_FLOATS:
        yield state
        user = graph.only_user(state.nodes[-1])
        state = None if user is None else _advance(graph, state, user)


def _advance(graph: RuleGraph, state: Pooled, user: int) -> Pooled | None:
    value = state.nodes[-1]
    node, held = graph.nodes[user], _held(graph.tensor(value).shape, state.sizes)
    if held is None or node.kind == "fixed":
        return None
    if node.op in REDUCTIONS:
        axes = [axis for dim in reduced_dims(node, len(held)) for axis in held[dim]] if held else []
        widths = {axis: (state.sizes[axis], 1) for axis in axes}
        return _summed(state, user, widths, math.prod(state.sizes[i] for i in axes) if node.name == "mean" else 1)
    if node.op in POOLS:
        return _pool(graph, state, user, held)
    found = channelwise(graph, user, value, held.index((_CHANNELS,)) if (_CHANNELS,) in held else None)
    if found is None:
        return None
    result, terms = found
    terms = [ChannelOp("+", f"({x.text}) / {state.count}") if x.op == "+" and state.count > 1 else x for x in terms]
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


def _pool(graph: RuleGraph, state: Pooled, user: int, held: list[tuple[int, ...]]) -> Pooled | None:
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
    given = node.args[1], node.kwargs.get("stride"), node.kwargs.get("padding", 0)
    kernel, stride, padding = (per_axis(arg, POOLS[node.op]) for arg in given)
    return kernel, stride or kernel, padding


def _summed(state: Pooled, user: int, widths: dict[int, tuple[int, int]], divisor: int) -> Pooled | None:
    if varies(*widths.values()):  # `prepare` would have to know the count
        return None
    windows = tuple(old.pooled(*widths[axis]) if axis in widths else old for axis, old in enumerate(state.windows))
    terms: list[ChannelOp | None] = [None] if _CHANNELS in widths else []
    terms += [ChannelOp("*", f"1 / {divisor}")] if divisor != 1 else []
    return Pooled((*state.nodes, user), windows, (*state.terms, *terms))
