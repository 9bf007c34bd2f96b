"""A slice of a result, such as the class token or the last one, taken before the layers that treat rows apart."""

import math
from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import Arg, Node, Ref
from kopt.rules.draft import Draft
from kopt.rules.linear import RESHAPES, as_linear
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import integers, reduced_dims


class _Slice(Struct, frozen=True):
    """`count` positions from `start`, of an axis of `size`."""

    dim: int
    size: int
    start: int
    count: int


class _Place(Struct, frozen=True):
    """Where the sliced axis lies in a value: in dimension `dim`, with `inner` of that one's positions to each step."""

    dim: int
    inner: int = 1


# For a node that is computed in part: the place in its result, and in each operand that it needs only in part.
_Parts = dict[int, tuple[_Place, dict[int, _Place]]]


def slice_first(graph: RuleGraph) -> Iterator[Draft]:
    taken: set[int] = set()
    for number in reversed(graph.of_data()):
        wanted = None if number in taken else _slice(graph, number)
        parts = _parts(graph, number, wanted) if wanted else {}
        if any(as_linear(graph, i) for i in parts) and (region := graph.region([number, *parts])):
            taken.update(parts)
            yield _draft(region)


def _slice(graph: RuleGraph, number: int) -> _Slice | None:
    """None unless the node keeps at most half of an axis, in one run."""
    node = graph.nodes[number]
    if node.op not in ("aten.select.int", "aten.slice.Tensor") or node.kind == "fixed" or "step" in node.kwargs:
        return None
    shape = graph.tensor(next(node.reads())).shape
    dim, start = _sliced_dim(node) % len(shape), node.args[2] if node.name == "select" else node.kwargs.get("start", 0)
    count = 1 if node.name == "select" else graph.tensor(number).shape[dim]
    if not isinstance(start, int) or not graph.tensor(number).numel or 2 * count > shape[dim]:
        return None
    return _Slice(dim, shape[dim], max(start + shape[dim], 0) if start < 0 else start, count)


def _sliced_dim(node: Node) -> int:
    return integers(node.args[1] if node.name == "select" else node.kwargs.get("dim", 0))[0]


def _parts(graph: RuleGraph, root: int, wanted: _Slice) -> _Parts:
    """The nodes upstream of which all users need the same part, and nothing else."""
    parts = _Parts()
    asked = {next(graph.nodes[root].reads()): {root: _Place(wanted.dim)}}
    while asked:
        number = max(asked)
        askers = asked.pop(number)
        users = {i for i in graph.users[number] if graph.nodes[i].op != "getitem" or graph.is_used(i)}
        if number in graph.weight_only or number in graph.outputs or graph.nodes[number].kind in ("data", "fixed"):
            continue
        place, *others = set(askers.values())
        operands = None if others or not users <= set(askers) else _operands(graph, number, place, wanted.size)
        if operands is not None:
            parts[number] = place, operands
            for read, found in operands.items():
                asked.setdefault(read, {})[number] = found
    return parts


def _operands(graph: RuleGraph, number: int, place: _Place, size: int) -> dict[int, _Place] | None:
    """None where the node mixes positions of the axis, or is not known not to."""
    node, reads = graph.nodes[number], list(graph.nodes[number].reads())
    if node.op == "getitem":
        rowwise = node.args[1] == 0 and _operands(graph, reads[0], place, size) is not None
        return {reads[0]: place} if rowwise else None
    if not reads or any(graph.nodes[i].tensor is None for i in reads):
        return None
    first, shape = reads[0], graph.tensor(reads[0]).shape
    if node.name == "native_layer_norm":
        return {first: place} if place.dim < len(shape) - len(integers(node.args[1])) else None
    if "scaled_dot_product" in node.name:
        alike = len(reads) == 3 and len({graph.tensor(i).shape[0] for i in reads}) == 1
        return dict.fromkeys(reads, place) if alike and place.dim == 0 else None
    if node.tensor is None or not node.tensor.numel:
        return None
    if node.kind == "view" and (found := _in_viewed(node, shape, node.tensor.shape, place, size)):
        return {first: found}
    if linear := as_linear(graph, number):
        rows = len(node.tensor.shape) - 2
        if place.dim > rows or (place.dim == rows and linear.left == linear.right):
            return None
        factors = [linear.left] if place.dim == rows else [linear.left, linear.right]
        added = _broadcast(graph, reads[:-2], node.tensor.shape, place)
        return None if linear.right in added else added | dict.fromkeys(factors, place)
    if node.name in ("_softmax", "_safe_softmax", "_log_softmax", "mean", "sum"):
        apart = len(node.tensor.shape) == len(shape) and place.dim not in reduced_dims(node, len(shape))
        return {first: place} if apart else None
    if node.kind == "pointwise" or node.name in ("_to_copy", "clone", "expand"):
        return _broadcast(graph, reads, node.tensor.shape, place)
    return None


def _broadcast(graph: RuleGraph, reads: list[int], shape: tuple[int, ...], place: _Place) -> dict[int, _Place]:
    dims = {i: place.dim - len(shape) + len(graph.tensor(i).shape) for i in reads}
    return {i: _Place(dim, place.inner) for i, dim in dims.items() if dim >= 0 and graph.tensor(i).shape[dim] > 1}


def _in_viewed(node: Node, old: tuple[int, ...], new: tuple[int, ...], place: _Place, size: int) -> _Place | None:
    if _only_reshapes(node, old, new):
        step = place.inner * math.prod(new[place.dim + 1 :])
        for dim, length in enumerate(old):
            inner, missed = step // math.prod(old[dim + 1 :]), step % math.prod(old[dim + 1 :])
            if inner and not missed and length % (inner * size) == 0:
                return _Place(dim, inner)
        return None
    order = list(range(len(old)))
    if node.name == "permute":
        order = [dim % len(old) for dim in integers(node.args[1])]
    elif node.name in ("t", "transpose"):
        one, other = integers(node.args[1]) + integers(node.args[2]) if node.name == "transpose" else (0, -1)
        order[one], order[other] = order[other], order[one]
    elif node.name == "select":
        del order[_sliced_dim(node)]
    elif node.name != "slice" or _sliced_dim(node) % len(old) == place.dim:
        return None
    return _Place(order[place.dim], place.inner)


def _only_reshapes(node: Node, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return node.op in RESHAPES or node.name in ("squeeze", "unsqueeze") or (node.name == "slice" and old == new)


def _draft(region: Region) -> Draft:
    root = region.outputs[0]
    wanted = _slice(region, root)
    assert wanted is not None
    parts, last = _parts(region, root, wanted), region.variable(region.operand(root))
    weights = sorted({read for i in parts for read in region.nodes[i].reads()} & region.weight_only)
    return Draft(
        region,
        f"{wanted.count} of {wanted.size} positions taken before {len(region.op_names(parts))} ops",
        kernels=["algebra.kernels.slices"],
        beats_floor=True,
        prepare=[region.replay(weights)],
        prepared=[region.variable(i) for i in weights],
        run=[
            f"positions = {wanted.size}, {wanted.start}, {wanted.count}",
            *(f"{region.variable(i)} = {_call(region, i, parts, wanted)}" for i in sorted(parts)),
            f"return {last}.squeeze({wanted.dim})" if region.nodes[root].name == "select" else f"return {last}",
        ],
    )


def _call(region: Region, number: int, parts: _Parts, wanted: _Slice) -> str:
    node, (place, operands) = region.nodes[number], parts[number]

    def text(arg: Arg) -> str:
        if isinstance(arg, Ref) and arg.node in operands and arg.node not in parts:
            return f"sliced({region.literal(arg)}, {operands[arg.node].dim}, {operands[arg.node].inner}, *positions)"
        return region.literal(arg)

    if node.kind == "view":
        old, shape = region.tensor(next(node.reads())).shape, list(region.tensor(number).shape)
        if node.name == "expand" or _only_reshapes(node, old, tuple(shape)):
            shape[place.dim] = shape[place.dim] // wanted.size * wanted.count
            return f"{text(node.args[0])}.{'expand' if node.name == 'expand' else 'reshape'}({shape})"
    return region.call(number, text)
