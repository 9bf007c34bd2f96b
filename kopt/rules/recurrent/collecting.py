"""Finding where a loop's results are stacked or concatenated, as they are or through a linear head."""

from collections import defaultdict

from msgspec import Struct

from kopt.graph.ir import Graph
from kopt.rules.linear import RESHAPES
from kopt.rules.recurrent.sums import Sums

_JOINS = ("aten.stack.default", "aten.cat.default")
_RESHAPES = (*RESHAPES, "aten.unsqueeze.default")
_MOST_RESHAPES = 4  # it bounds the work at each node


class Piece(Struct, frozen=True):
    """`state @ weight + biases`, or with no weight the state itself, in `shape`."""

    state: int
    weight: int | None
    biases: tuple[int, ...]
    shape: tuple[int, ...]
    nodes: tuple[int, ...]


class Collection(Struct, frozen=True):
    """`result` joins pieces along `axis`. They differ from `first` only in their states."""

    result: int
    axis: int
    first: Piece
    nodes: tuple[int, ...]


def collections(graph: Graph, sums: Sums) -> dict[tuple[int, ...], list[Collection]]:
    """By the states that they are made of, in order."""
    found = defaultdict(list)
    for number, node in enumerate(graph.nodes):
        axis = node.kwargs.get("dim", 0)
        if node.op not in _JOINS or node.tensor is None or not isinstance(axis, int):
            continue
        if any(graph.nodes[i].tensor is None for i in node.reads()):
            continue
        pieces = [_piece(graph, sums, i) for i in node.reads()]
        if len({(x.shape, sums.values(() if x.weight is None else (x.weight, *x.biases))) for x in pieces}) == 1:
            nodes = number, *(i for piece in pieces for i in piece.nodes)
            collection = Collection(number, axis % len(node.tensor.shape), pieces[0], nodes)
            found[tuple(piece.state for piece in pieces)].append(collection)
    return dict(found)


def _piece(graph: Graph, sums: Sums, number: int) -> Piece:
    shape = graph.tensor(number).shape
    *after, value = _reshapes(graph, number)
    if (head := sums.at(value)) and len(head.products) == 1:
        ((rows, weight),) = head.products
        *before, state = _reshapes(graph, rows)
        if graph.tensor(rows).shape == graph.tensor(state).shape:
            return Piece(state, weight, head.biases, shape, (*before, *head.nodes, *after))
    return Piece(value, None, (), shape, tuple(after))


def _reshapes(graph: Graph, number: int) -> list[int]:
    """The node, and each that it is a reshape of, the earliest last."""
    found = [number]
    while graph.nodes[found[-1]].op in _RESHAPES and len(found) <= _MOST_RESHAPES:
        if graph.nodes[earlier := next(graph.nodes[found[-1]].reads())].tensor is None:
            break
        found.append(earlier)
    return found
