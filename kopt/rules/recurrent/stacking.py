"""Finding where a loop's results are stacked or concatenated, as they are or through a linear head."""

from collections import defaultdict

from msgspec import Struct

from kopt.rules.linear import RESHAPES
from kopt.rules.matching import RuleGraph
from kopt.rules.recurrent.sums import Sums

_JOINS = ("aten.stack.default", "aten.cat.default")
_RESHAPES = (*RESHAPES, "aten.unsqueeze.default")
_MOST_RESHAPES = 4  # it bounds the work at each node


class Entry(Struct, frozen=True):
    """`state @ weight + biases`, or with no weight the state itself, in `shape`."""

    state: int
    weight: int | None
    biases: tuple[int, ...]
    shape: tuple[int, ...]
    nodes: tuple[int, ...]


class Stack(Struct, frozen=True):
    """`result` joins entries along `axis`. They differ from `first` only in their states."""

    result: int
    axis: int
    first: Entry
    nodes: tuple[int, ...]


def stacks(graph: RuleGraph, sums: Sums) -> dict[tuple[int, ...], list[Stack]]:
    """By the states that they are made of, in order."""
    found = defaultdict(list)
    for number, node in enumerate(graph.nodes):
        axis = node.kwargs.get("dim", 0)
        if node.op not in _JOINS or node.tensor is None or not isinstance(axis, int):
            continue
        if any(graph.nodes[i].tensor is None for i in node.reads()):
            continue
        entries = [_entry(graph, sums, i) for i in node.reads()]
        if len({(x.shape, sums.values(() if x.weight is None else (x.weight, *x.biases))) for x in entries}) == 1:
            nodes = number, *(i for entry in entries for i in entry.nodes)
            stack = Stack(number, axis % len(node.tensor.shape), entries[0], nodes)
            found[tuple(entry.state for entry in entries)].append(stack)
    return dict(found)


def _entry(graph: RuleGraph, sums: Sums, number: int) -> Entry:
    shape = graph.tensor(number).shape
    *after, value = _reshapes(graph, number)
    if (head := sums.at(value)) and len(head.products) == 1:
        ((rows, weight),) = head.products
        *before, state = _reshapes(graph, rows)
        if graph.tensor(rows).shape == graph.tensor(state).shape:
            return Entry(state, weight, head.biases, shape, (*before, *head.nodes, *after))
    return Entry(value, None, (), shape, tuple(after))


def _reshapes(graph: RuleGraph, number: int) -> list[int]:
    """The node, and each that it is a reshape of, the earliest last."""
    found = [number]
    while graph.nodes[found[-1]].op in _RESHAPES and len(found) <= _MOST_RESHAPES:
        if graph.nodes[earlier := next(graph.nodes[found[-1]].reads())].tensor is None:
            break
        found.append(earlier)
    return found
