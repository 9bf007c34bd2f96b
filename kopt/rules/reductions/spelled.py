"""A norm that is spelled out: a reduction, small steps on its result, and a broadcast back over the same input."""

from msgspec import Struct, structs

from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.rules.chains import after, is_pointwise
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS, expression, is_cast, keeps_order
from kopt.rules.reductions.axes import around, steps
from kopt.rules.reductions.fused import Fused, cut

_VECTOR_NORM = "aten.linalg_vector_norm.default"
REDUCTIONS = ("aten.sum.default", "aten.sum.dim_IntList", "aten.mean.default", "aten.mean.dim", _VECTOR_NORM)
_MOST_DEPTH = 8


class Spelled(Struct, frozen=True):
    """In `fused.region` the small steps have the input's shape, so that the emitter takes them as an epilogue."""

    kind: str
    axes: tuple[int, int, int]
    fused: Fused


def match(graph: RuleGraph, number: int) -> Spelled | None:
    node = graph.nodes[number]
    term = next(node.reads())
    full = graph.tensor(term)
    kind, axes = _kind(node), around(full.shape, node)
    if kind is None or axes is None or "dtype" in node.kwargs:
        return None
    small = [number]
    while (user := graph.only_user(small[-1])) is not None and _is_small_step(graph, user, small[-1]):
        small.append(user)
    if user is None or not is_pointwise(graph, user, full.numel) or graph.nodes[user].tensor is None:
        return None
    if graph.tensor(user).shape != full.shape or not _lines_up(graph, small, full.shape, axes):
        return None
    measured, scaled = _sources(graph, term, full.numel), _sources(graph, user, full.numel)
    shared = [i for i in measured & scaled if graph.tensor(i).dtype in FLOATS and i not in graph.weight_only]
    if not shared or graph.tensor(user).dtype not in FLOATS:
        return None
    x = max(shared)
    between = {i for i in measured | scaled if i > x and x in _sources(graph, i, full.numel)}
    nodes = {*between, *small, *after(graph, [user])}
    if _is_private_cast(graph, x, nodes):
        nodes, x = nodes | {x}, next(graph.nodes[x].reads())
    fused = cut(graph, nodes, x, term, number)
    return Spelled(kind, axes, _widened(graph, fused, small, full)) if fused else None


def _kind(node: Node) -> str | None:
    order = node.kwargs.get("ord", 2)
    return node.name if node.op != _VECTOR_NORM else "l1" if order == 1 else "l2" if order == 2 else None


def _is_small_step(graph: RuleGraph, number: int, previous: int) -> bool:
    node = graph.nodes[number]
    return set(node.reads()) == {previous} and (node.name == "expand" or expression(graph, number) is not None)


def _lines_up(graph: RuleGraph, small: list[int], shape: tuple[int, ...], axes: tuple[int, int, int]) -> bool:
    """Whether broadcasting gives every element its own row's statistic. Without `keepdim` it may give another's."""
    spread = next((k for k, i in enumerate(small) if graph.tensor(i).numel > graph.tensor(small[0]).numel), len(small))
    if any(graph.tensor(i).shape != shape for i in small[spread:]):
        return False
    own = graph.tensor(small[spread - 1]).shape
    strides, step = [], 1
    for size in reversed((1,) * (len(shape) - len(own)) + own):
        strides.append(step if size > 1 else 0)
        step *= size
    outer, _, inner = axes
    broadcast = Tensor(shape, tuple(reversed(strides)), "float32", "cpu")
    return steps(broadcast, axes) == (inner * (outer > 1), 0, int(inner > 1))


def _sources(graph: RuleGraph, number: int, size: int) -> set[int]:
    """The node, and those of its size that reach it through a few pointwise steps."""
    found = layer = {number}
    for _ in range(_MOST_DEPTH):
        pointwise = [i for i in layer if expression(graph, i) is not None]
        layer = {read for i in pointwise for read in graph.nodes[i].reads() if graph.tensor(read).numel == size}
        found = found | layer
    return found


def _is_private_cast(graph: RuleGraph, number: int, nodes: set[int]) -> bool:
    return is_cast(graph, number) and number not in graph.outputs and nodes >= set(graph.users[number])


def _widened(graph: RuleGraph, fused: Fused, small: list[int], full: Tensor) -> Fused:
    nodes = list(fused.region.nodes)
    for i in map(fused.region.inner, small):
        node = nodes[i]
        if node.name == "expand" or keeps_order(fused.region, i):
            node = Node("aten.alias.default", "view", node.tensor, (Ref(next(node.reads())),))
        nodes[i] = structs.replace(node, tensor=structs.replace(full, dtype=fused.region.tensor(i).dtype))
    return structs.replace(fused, region=Region(Graph(tuple(nodes), fused.region.outputs), fused.region.site, graph))
