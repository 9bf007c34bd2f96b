"""Max and average pools whose windows overlap. Inductor loads every window anew, or calls ATen for a large average."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from kopt.graph.ir import Arg, Node
from kopt.graph.open_sizes import varies
from kopt.rules.draft import Call, Config, Draft, Role
from kopt.rules.hardware import tilings
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Op
from kopt.rules.reductions.fused import OPERAND, Fused, first_result, fuse
from kopt.rules.shapes import ceil_div, per_axis

_RANKS = {"aten.max_pool2d_with_indices.default": 2, "aten.avg_pool2d.default": 2}
_RANKS |= {"aten.max_pool3d_with_indices.default": 3, "aten.avg_pool3d.default": 3}
_POOL = Op(_RANKS, OPERAND)
# A lane's loads are unrolled, and compile time grows with them.
_MOST_LOADS = 256


class _Window(Struct, frozen=True):
    """Each along depth, height and width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def overlaps(self) -> bool:
        return any((k - 1) * gap >= s for k, s, gap in zip(self.size, self.stride, self.dilation, strict=True))

    def loads(self, rows: int) -> int:
        depth, height, width = self.size
        return depth * width * ((rows - 1) * self.stride[1] + (height - 1) * self.dilation[1] + 1)


def pool(graph: RuleGraph) -> Iterator[Draft]:
    for match in _POOL.find(graph):
        number, node, operand = match.root, graph.nodes[match.root], match["operand"]
        window, value = _window(node), first_result(graph, number)
        if value is None or not window.overlaps or window.loads(1) > _MOST_LOADS:
            continue
        x = graph.tensor(operand)
        flat = _RANKS[node.op] == 2 and {window.size[1], window.stride[1], x.shape[-2], x.stride[-1]} == {1}
        axes, result_axes = (_axes(graph.tensor(i).shape, node, flat) for i in (operand, value))
        if max(x.numel, graph.tensor(value).numel) // axes[0] >= 2**30 or varies(window.size, window.stride):
            continue
        if (fused := fuse(graph, [number, value], operand)) and (steps := fused.steps(axes)):
            yield _draft(fused, node, window, axes, result_axes, _tilings(window, result_axes[3], steps[1] == 1))


def _window(node: Node) -> _Window:
    rank = _RANKS[node.op]

    def triple(given: Arg, unused: int) -> tuple[int, ...]:
        return (unused,) * (3 - rank) + per_axis(given, rank)

    size, get = node.args[1], node.kwargs.get
    stride = get("stride") or size
    return _Window(triple(size, 1), triple(stride, 1), triple(get("padding", 0), 0), triple(get("dilation", 1), 1))


def _axes(shape: tuple[int, ...], node: Node, flat: bool) -> tuple[int, ...]:
    """N, C, D, H and W. A `flat` (1-D) pool's channels stand in for its height, so that rows share their masks."""
    rank = _RANKS[node.op]
    n, c = (1, *shape[:-rank])[-2:]
    d, h, w = (1, *shape[-rank:])[-3:]
    return (n, 1, 1, c, w) if flat else (n, c, d, h, w)


def _tilings(window: _Window, height: int, channels_last: bool) -> Sequence[Config]:
    def rows(most: int) -> int:
        """No more than there are, or than can be unrolled; and evened out, so that the last strip is not idle."""
        fitting = max(count for count in range(1, most + 1) if window.loads(count) <= _MOST_LOADS)
        return ceil_div(height, ceil_div(height, fitting))

    if channels_last:
        return tilings("ROWS BLOCK WARPS", (rows(4), 512, 4), (rows(2), 1024, 4))
    tall = rows(16 if window.loads(16) <= _MOST_LOADS // 2 else 8)
    return tilings("ROWS BLOCK WARPS", (rows(8), 128, 4), (rows(4), 256, 8), (tall, 128, 4))


def _draft(
    fused: Fused,
    node: Node,
    window: _Window,
    axes: tuple[int, ...],
    result_axes: tuple[int, ...],
    configs: Sequence[Config],
) -> Draft:
    is_max = node.name.startswith("max")
    divisor = int(node.kwargs.get("count_include_pad") is not False), node.kwargs.get("divisor_override") or 0
    form = (*window.size, *window.stride, *window.padding, *window.dilation, is_max, *divisor)
    hooks = [fused.prologue(axes), fused.epilogue(result_axes)]
    call = Call("pool", ["x", "out", form, *(hook.arguments for hook in hooks), "**config"])
    size = "x".join(map(str, window.size[-_RANKS[node.op] :]))
    return Draft(
        fused.region,
        f"{size} {'max' if is_max else 'average'} pool in strips that share their loads",
        kernels=["reductions.kernels.pools"],
        hooks=hooks,
        configs=configs,
        role=Role.LAYER,
        run=fused.launch(call, axes, result_axes),
    )
