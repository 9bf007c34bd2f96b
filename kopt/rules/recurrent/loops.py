"""Finding unrolled loops of `h = activation(x[t] @ up + h @ back + biases)`."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import Graph, Node
from kopt.rules.recurrent.sums import Sum, Sums

_CELLS = {"aten.tanh.default": "rnn_tanh", "aten.relu.default": "rnn_relu"}
_AXES = 3  # of a sequence


class Operand(Struct, frozen=True):
    """A matrix that multiplies the rows of `weight` from `first` on."""

    value: int
    weight: int
    first: int = 0


class Place(Struct, frozen=True):
    """`sequence.select(axis, index)`, with neither number negative, taken by `nodes`."""

    sequence: int
    axis: int
    index: int
    nodes: tuple[int, ...]


class Step(Struct, frozen=True):
    """`result` is the new state. `nodes` compute it from the old one and the sequence."""

    cell: str
    place: Place
    x: Operand
    state: Operand
    biases: tuple[int, ...]
    result: int
    nodes: tuple[int, ...]


def loops(graph: Graph, sums: Sums) -> list[list[Step]]:
    """The longest runs in which each step takes the last one's state, its weights, and the next index."""
    found: list[list[Step]] = []
    waiting: dict[object, list[Step]] = {}
    for step in (step for number in range(len(graph.nodes)) for step in _readings(graph, sums, number)):
        weights = sums.values((step.x.weight, step.state.weight, *step.biases)), step.x.first, step.state.first
        shared = step.cell, step.place.sequence, step.place.axis, weights
        if not (steps := waiting.pop((shared, step.state.value, step.place.index), [])):
            found.append(steps)
        steps.append(step)
        waiting[shared, step.result, step.place.index + 1] = steps
    return found


def _readings(graph: Graph, sums: Sums, number: int) -> Iterator[Step]:
    """There are two where the first state is also selected from a tensor. Only one of them is continued."""
    node = graph.nodes[number]
    total = sums.at(next(node.reads())) if node.op in _CELLS and node.tensor else None
    if total is None:
        return
    operands, joins = _operands(graph, total)
    for x, state in (operands, operands[::-1]) if len(operands) == 2 else ():
        place = _place(graph, x.value)
        alike = {graph.tensor(i).dtype for i in (x.value, state.value, number)}
        if place and len(alike) == 1 and graph.tensor(state.value).shape == graph.tensor(number).shape:
            nodes = *place.nodes, *joins, *total.nodes, number
            yield Step(_CELLS[node.op], place, x, state, total.biases, number, nodes)


def _operands(graph: Graph, total: Sum) -> tuple[list[Operand], list[int]]:
    """With the concatenation, if one product takes both."""
    if len(total.products) != 1:
        return [Operand(*product) for product in total.products], []
    ((rows, weight),) = total.products
    node = graph.nodes[rows]
    parts = list(node.reads()) if node.op == "aten.cat.default" and node.kwargs.get("dim") in (1, -1) else []
    if len(parts) != 2 or any(_rank(graph.nodes[i]) != 2 for i in parts):
        return [], []
    return [Operand(parts[0], weight), Operand(parts[1], weight, graph.tensor(parts[0]).shape[1])], [rows]


def _place(graph: Graph, number: int) -> Place | None:
    node = graph.nodes[number]
    if node.op == "aten.select.int":
        axis, index = node.args[1:]
    elif node.op == "getitem" and (maker := graph.nodes[next(node.reads())]).op == "aten.unbind.int":
        node, axis, index = maker, maker.kwargs.get("dim", 0), node.args[1]
    else:
        return None
    nodes, sequence = [number], next(node.reads())
    if _rank(graph.nodes[sequence]) != _AXES or not isinstance(axis, int) or not isinstance(index, int):
        return None
    while len(nodes) <= _AXES and _is_whole_slice(graph, sequence):  # each colon of `x[:, t]` may leave one
        nodes.append(sequence)
        sequence = next(graph.nodes[sequence].reads())
    return Place(sequence, axis % _AXES, index + graph.tensor(sequence).shape[axis] * (index < 0), tuple(nodes))


def _is_whole_slice(graph: Graph, number: int) -> bool:
    node = graph.nodes[number]
    return node.op == "aten.slice.Tensor" and graph.nodes[next(node.reads())].tensor == node.tensor


def _rank(node: Node) -> int | None:
    return len(node.tensor.shape) if node.tensor else None
