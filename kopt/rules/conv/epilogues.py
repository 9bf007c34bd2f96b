"""What a convolution's kernel can take in after it, so that the large output is never written.

    crop -> chain -> [softmax] -> pool -> chain -> softmax -> chain -> reduction

Every stage is optional. A softmax is over channels, and the reduction over channels or over all pixels.
"""

import math

from msgspec import Struct

from kopt.graph.ir import Node
from kopt.graph.open_sizes import varies
from kopt.rules import chains
from kopt.rules.conv.operands import crops, in_3d
from kopt.rules.convolution import Convolution
from kopt.rules.matching import RuleGraph
from kopt.rules.pointwise import SOFTMAXES
from kopt.rules.shapes import integers, per_axis, reduced_dims

_WIDEST = 256  # channels that one tile can hold
_POOLS = {f"aten.max_pool{n}d_with_indices.default": ("max", n) for n in (2, 3)}
_POOLS |= {f"aten.avg_pool{n}d.default": ("mean", n) for n in (2, 3)}
_REDUCTIONS = {"aten.sum.dim_IntList": "sum", "aten.mean.dim": "mean", "aten.logsumexp.default": "logsumexp"}
_REDUCTIONS |= {"aten.amax.default": "max", "aten.max.dim": "max", "aten.amin.default": "min", "aten.min.dim": "min"}


class Epilogue(Struct, frozen=True):
    """`stages` are as `convolve` takes them, and `chains` hold the first and last value of each of the three chains.

    After a reduction of pixels, `total` is the ATen method that finishes it, and `over` the axes of [N, C, parts].
    """

    nodes: tuple[int, ...]
    chains: tuple[tuple[int, int], ...]
    stages: tuple[str, str, str, str]
    window: tuple[int, ...]
    total: str = "sum"
    over: tuple[int, ...] = ()

    @property
    def start(self) -> int:
        """The convolution's outputs that are computed: all of them, or a crop."""
        return self.chains[0][0]

    @property
    def pools(self) -> bool:
        return self.stages[1] != "none"

    @property
    def mixes_channels(self) -> bool:
        before, _, after, reduction = self.stages
        return before != "none" or after != "none" or reduction not in ("none", "pixels")


def bare(conv: Convolution) -> Epilogue:
    return Epilogue((conv.node,), ((conv.node, conv.node),) * 3, ("none",) * 4, (1, 1, 1))


def choices(graph: RuleGraph, conv: Convolution) -> list[Epilogue]:
    """The longest first: then one without a pool, and then none."""
    return [follow(graph, conv, pools=True), follow(graph, conv, pools=False), bare(conv)]


def follow(graph: RuleGraph, conv: Convolution, pools: bool) -> Epilogue:
    """The longest epilogue, with a pool only if `pools`."""
    walk = _Walk(graph, conv)
    first = walk.chain()
    before = walk.softmax()
    pool = walk.pools() if pools else "none"
    if pool == "none":
        second, before, after = (first[1], first[1]), "none", before
    else:
        second, after = walk.chain(), walk.softmax()
    third = walk.chain() if after != "none" else (second[1], second[1])
    reduction, total, over = walk.reduction()
    if walk.nodes[-1] == first[0]:  # a crop alone is a view, which costs nothing
        return bare(conv)
    return Epilogue(
        tuple(walk.nodes), (first, second, third), (before, pool, after, reduction), walk.window, total, over
    )


class _Walk:
    """Each method takes in the stage that it is named for, if that comes next."""

    def __init__(self, graph: RuleGraph, conv: Convolution) -> None:
        self.graph, self.conv = graph, conv
        self.nodes = [conv.node, *crops(graph, conv)]
        self.window: tuple[int, ...] = (1, 1, 1)
        self.shape = self.graph.tensor(self.nodes[-1]).shape
        step = conv.stride[-1] if conv.transposed else 1  # a program holds up to four of its phases at once
        self.one_tile = conv.groups == 1 and self.shape[1] * (4 if step > 2 else step) <= _WIDEST

    def chain(self) -> tuple[int, int]:
        start = self.nodes[-1]
        self.nodes += chains.after(self.graph, [start])
        return start, self.nodes[-1]

    def softmax(self) -> str:
        node, steps, shape = self._next()
        if node and node.op in SOFTMAXES and self.one_tile and reduced_dims(node, len(shape)) == {1}:
            self.nodes += steps
            return SOFTMAXES[node.op]
        return "none"

    def pools(self) -> str:
        """Pools of one kind in a row make one window."""
        kind, ups = "none", in_3d(self.conv.stride if self.conv.transposed else ())
        outs = in_3d(self.shape[2:])
        while True:
            node, steps, shape = self._next()
            found = _pool(node, shape) if node else None
            if found is None or kind not in ("none", found[0]) or in_3d(shape[2:]) != self._cells(self.window):
                return kind
            window = tuple(a * b for a, b in zip(self.window, found[1], strict=True))
            # All cells must start on the same phase.
            if any(size % up and out // size > 1 for size, up, out in zip(window, ups, outs, strict=True)):
                return kind
            kind, self.window = found[0], window
            self.nodes += steps

    def reduction(self) -> tuple[str, str, tuple[int, ...]]:
        node, steps, shape = self._next()
        if node and node.op in _REDUCTIONS and "dtype" not in node.kwargs:
            kind, dims, pixels = _REDUCTIONS[node.op], reduced_dims(node, len(shape)), set(range(2, len(shape)))
            if dims == {1} and self.one_tile:
                self.nodes += steps
                return kind, "sum", ()
            # Across a range the count of partial sums may be 1, which torch would trace apart.
            if kind in ("sum", "mean") and pixels and dims >= pixels and not varies(shape[2:]):
                self.nodes += steps
                return "pixels", kind, (*sorted(dims - pixels), 2)
        return "none", "sum", ()

    def _cells(self, window: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(out // size for out, size in zip(in_3d(self.shape[2:]), window, strict=True))

    def _next(self) -> tuple[Node | None, list[int], tuple[int, ...]]:
        """The one op that reads the last value, the nodes up to its own value, and the shape that it sees."""
        graph, last = self.graph, self.nodes[-1]
        steps: list[int] = []
        while (user := graph.only_user(last)) is not None and graph.nodes[user].name in ("squeeze", "unsqueeze"):
            steps.append(last := user)
        shape = graph.tensor(last).shape
        if user is None or graph.nodes[user].kind == "fixed" or shape[:2] != self.shape[:2] or len(shape) > 5:
            return None, [], ()
        if graph.nodes[user].tensor is not None:
            return graph.nodes[user], [*steps, user], shape
        items = [i for i in graph.users[user] if graph.is_used(i)]
        if [graph.nodes[i].args[1:] for i in items] == [(0,)]:
            return graph.nodes[user], [*steps, user, items[0]], shape
        return None, [], ()


def _pool(node: Node, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]] | None:
    """The kind and window of a pool whose windows tile its input. A reduction of some spatial axes is one."""
    if node.op in _REDUCTIONS and node.name != "logsumexp" and "dtype" not in node.kwargs:
        dims = reduced_dims(node, len(shape))
        window = [size if dim in dims else 1 for dim, size in enumerate(shape)][2:]
        partial = dims < set(range(2, len(shape))) and 1 < math.prod(window) < math.prod(shape[2:])
        return (_REDUCTIONS[node.op], in_3d(window)) if partial and not varies(window) else None
    kind, rank = _POOLS.get(node.op, ("", 0))
    if not kind or len(shape) != rank + 2:
        return None
    kernel, stride = (per_axis(arg, rank) for arg in (node.args[1], node.kwargs.get("stride")))
    ragged = node.kwargs.get("ceil_mode") and any(size % step for size, step in zip(shape[2:], kernel, strict=True))
    plain = not any(integers(node.kwargs.get("padding"))) and set(integers(node.kwargs.get("dilation"))) <= {1}
    if stride in ((), kernel) and plain and not ragged and not varies(kernel) and "divisor_override" not in node.kwargs:
        return kind, in_3d(kernel)
    return None
