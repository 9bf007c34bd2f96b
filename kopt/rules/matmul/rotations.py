"""Recognising a rotary embedding: halves or neighbours as its pairs, on all of a head or on its first columns."""

from collections.abc import Iterator

from msgspec import Struct, structs

from kopt.graph.ir import Ref, Tensor
from kopt.rules.linear import RESHAPES
from kopt.rules.matching import RuleGraph
from kopt.rules.matmul.columns import offset
from kopt.rules.patterns import Either, Match, Op, Pattern, Several, Value
from kopt.rules.pointwise import is_cast
from kopt.rules.shapes import integers


def _is_along_last(graph: RuleGraph, number: int) -> bool:
    (dim,) = integers(graph.nodes[number].kwargs.get("dim")) or (0,)
    return dim in (-1, len(graph.tensor(number).shape) - 1)


def _merges_last_two(graph: RuleGraph, number: int) -> bool:
    return graph.tensor(number).shape[:-1] == graph.tensor(graph.operand(number)).shape[:-2]


def _paired(first: Pattern, second: Pattern) -> Pattern:
    stack = Op("aten.stack.default", Several(first, second), name="stack", where=_is_along_last)
    cat = Op("aten.cat.default", Several(first, second), where=_is_along_last)
    return Either(cat, Op(RESHAPES, stack, where=_merges_last_two))


def _times(x: Pattern, table: str) -> Op:
    return Op("aten.mul.Tensor", x, Value(table), commutative=True)


def _sum(a: Pattern, b: Pattern) -> Op:
    return Op("aten.add.Tensor", a, b, keywords={}, commutative=True)


_LOW, _HIGH = Value("low"), Value("high")
_PARTNERS = _paired(Op("neg", _HIGH), _LOW)
# x * cos + pairs(-high, low) * sin, or pairs(low * cos - high * sin, high * cos + low * sin)
_ROTATION = Either(
    _sum(_times(Value("x"), "cos"), _times(Either(_PARTNERS, Op("_to_copy", _PARTNERS, where=is_cast)), "sin")),
    _paired(
        Op("aten.sub.Tensor", _times(_LOW, "cos"), _times(_HIGH, "sin"), keywords={}),
        _sum(_times(_HIGH, "cos"), _times(_LOW, "sin")),
    ),
)
_WITH_THE_REST = Op("aten.cat.default", Several(Value("x"), Value("rest")), where=_is_along_last)


class Rotation(Struct, frozen=True):
    """`result` is `head` with its first `width` columns turned in pairs that lie `step` apart.

    `cos` and `sin` have a value for each of those columns, or for each pair if they are `halved`.
    """

    head: int
    result: int
    nodes: frozenset[int]
    cos: int
    sin: int
    width: int
    step: int
    halved: bool


class _Piece(Struct, frozen=True):
    """Some columns of a head, and the views and casts that take them."""

    head: int
    columns: range
    nodes: tuple[int, ...] = ()


def rotations(graph: RuleGraph) -> Iterator[Rotation]:
    for number in graph.of_data():
        found = (_rotation(graph, match) for match in _ROTATION.matches(graph, Ref(number), Match()))
        if (rotation := next(filter(None, found), None)) and (whole := _whole(graph, rotation)):
            yield whole


def _rotation(graph: RuleGraph, match: Match) -> Rotation | None:
    if not all(graph.tensor(match[name]).shape for name in match.named):
        return None
    joined = _WITH_THE_REST.after(graph, _past_cast(graph, match.root))
    size = graph.tensor((joined or match).root).shape[-1]
    low, high, halved = _piece(graph, match["low"], size), _piece(graph, match["high"], size), match["x"] is None
    width = 2 * len(low.columns)
    x = _Piece(low.head, range(width)) if halved else _piece(graph, match["x"], size)
    pairs = (
        (range(0, width, 2), range(1, width, 2)) if match["stack"] else (range(width // 2), range(width // 2, width))
    )
    if (low.columns, high.columns, x.columns) != (*pairs, range(width)) or not low.head == high.head == x.head:
        return None
    if graph.tensor(match.root).shape != (*graph.tensor(x.head).shape[:-1], width):
        return None
    nodes, step = frozenset((*match.nodes, *low.nodes, *high.nodes, *x.nodes)), 1 if match["stack"] else width // 2
    return Rotation(x.head, match.root, nodes, match["cos"], match["sin"], width, step, halved)


def _whole(graph: RuleGraph, rotation: Rotation) -> Rotation | None:
    """With the columns that pass unturned, and the casts that follow."""
    rotation, size = _with_cast(graph, rotation), graph.tensor(rotation.head).shape[-1]
    if match := _WITH_THE_REST.after(graph, rotation.result):
        rest = _piece(graph, match["rest"], size)
        if (rest.head, rest.columns) == (rotation.head, range(rotation.width, size)):
            nodes = rotation.nodes.union(match.nodes, rest.nodes)
            return _with_cast(graph, structs.replace(rotation, result=match.root, nodes=nodes))
    return rotation if rotation.width == size else None


def _with_cast(graph: RuleGraph, rotation: Rotation) -> Rotation:
    result = _past_cast(graph, rotation.result)
    return structs.replace(rotation, result=result, nodes=rotation.nodes | {result})


def _past_cast(graph: RuleGraph, number: int) -> int:
    user = graph.only_user(number)
    return number if user is None or not is_cast(graph, user) or graph.tensor(user).dtype == "float32" else user


def _piece(graph: RuleGraph, number: int, size: int) -> _Piece:
    """Of a head of at most this size, which may itself be cut from a wider row."""
    part, path = graph.tensor(number), [number]
    if is_cast(graph, number):
        outer = _piece(graph, graph.operand(number), size)
        return _Piece(outer.head, outer.columns, (*outer.nodes, number))
    while graph.nodes[path[-1]].kind == "view":
        path.append(viewed := graph.operand(path[-1]))
        whole = graph.nodes[viewed].tensor
        within = whole and _has_rows_of(part, whole) and whole.shape[-1] <= size
        if within and (first := offset(graph, number, viewed)) is not None:
            outer = _piece(graph, viewed, size)
            columns = outer.columns[first :: part.stride[-1]][: part.shape[-1]]
            if len(columns) == part.shape[-1]:
                return _Piece(outer.head, columns, (*outer.nodes, *path[:-1]))
    return _Piece(number, range(part.shape[-1]))


def _has_rows_of(part: Tensor, whole: Tensor) -> bool:
    if part.shape[:-1] != whole.shape[:-1] or whole.stride[-1:] != (1,) or not part.stride[-1]:
        return False
    return all(n == 1 or a == b for n, a, b in zip(part.shape[:-1], part.stride, whole.stride, strict=False))
