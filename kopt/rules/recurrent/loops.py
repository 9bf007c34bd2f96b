"""Finding unrolled loops of `h = activation(x[t] @ up + h @ back + biases)`."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import Node
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Number, Op, Value
from kopt.rules.recurrent.sums import Sum, Sums

_CELLS = {"aten.tanh.default": "rnn_tanh", "aten.relu.default": "rnn_relu"}
_AXES = 3  # of a sequence

_SEQUENCE = Value("sequence", lambda graph, i: len(graph.tensor(i).shape) == _AXES)
_SELECTED = Either(
    Op("aten.select.int", _SEQUENCE, Number("axis"), Number("index")),
    Op("getitem", Op("aten.unbind.int", _SEQUENCE, name="unbind"), Number("index")),
)


class Operand(Struct, frozen=True):
    """A matrix that multiplies the rows of `weight` from `first` on."""

    value: int
    weight: int
    first: int = 0


class TimeSlice(Struct, frozen=True):
    """`sequence.select(axis, index)`, with neither number negative, taken by `nodes`."""

    sequence: int
    axis: int
    index: int
    nodes: tuple[int, ...]


class TimeStep(Struct, frozen=True):
    """`result` is the new state. `nodes` compute it from the old one and the sequence."""

    cell: str
    time_slice: TimeSlice
    x: Operand
    state: Operand
    biases: tuple[int, ...]
    result: int
    nodes: tuple[int, ...]


def loops(graph: RuleGraph, sums: Sums) -> list[list[TimeStep]]:
    """The longest runs in which each step takes the last one's state, its weights, and the next index."""
    found: list[list[TimeStep]] = []
    waiting: dict[object, list[TimeStep]] = {}
    for step in (step for number in range(len(graph.nodes)) for step in _readings(graph, sums, number)):
        weights = sums.values((step.x.weight, step.state.weight, *step.biases)), step.x.first, step.state.first
        shared = step.cell, step.time_slice.sequence, step.time_slice.axis, weights
        if not (steps := waiting.pop((shared, step.state.value, step.time_slice.index), [])):
            found.append(steps)
        steps.append(step)
        waiting[shared, step.result, step.time_slice.index + 1] = steps
    return found


def _readings(graph: RuleGraph, sums: Sums, number: int) -> Iterator[TimeStep]:
    """There are two where the first state is also selected from a tensor. Only one of them is continued."""
    node = graph.nodes[number]
    total = sums.at(next(node.reads())) if node.op in _CELLS and node.tensor else None
    if total is None:
        return
    operands, joins = _operands(graph, total)
    for x, state in (operands, operands[::-1]) if len(operands) == 2 else ():
        time_slice = _time_slice(graph, x.value)
        alike = {graph.tensor(i).dtype for i in (x.value, state.value, number)}
        if time_slice and len(alike) == 1 and graph.tensor(state.value).shape == graph.tensor(number).shape:
            nodes = *time_slice.nodes, *joins, *total.nodes, number
            yield TimeStep(_CELLS[node.op], time_slice, x, state, total.biases, number, nodes)


def _operands(graph: RuleGraph, total: Sum) -> tuple[list[Operand], list[int]]:
    """With the concatenation, if one product takes both."""
    if len(total.products) != 1:
        return [Operand(*product) for product in total.products], []
    ((rows, weight),) = total.products
    node = graph.nodes[rows]
    parts = list(node.reads()) if node.op == "aten.cat.default" and node.kwargs.get("dim") in (1, -1) else []
    if len(parts) != 2 or any(_rank(graph.nodes[i]) != 2 for i in parts):
        return [], []
    return [Operand(parts[0], weight), Operand(parts[1], weight, graph.tensor(parts[0]).shape[1])], [rows]


def _time_slice(graph: RuleGraph, number: int) -> TimeSlice | None:
    if (match := _SELECTED.at(graph, number)) is None:
        return None
    axis = match["axis"] if match["unbind"] is None else graph.nodes[match["unbind"]].kwargs.get("dim", 0)
    nodes, sequence, index = [number], match["sequence"], match["index"]
    assert isinstance(axis, int)
    while len(nodes) <= _AXES and _is_whole_slice(graph, sequence):  # each colon of `x[:, t]` may leave one
        nodes.append(sequence)
        sequence = graph.operand(sequence)
    return TimeSlice(sequence, axis % _AXES, index + graph.tensor(sequence).shape[axis] * (index < 0), tuple(nodes))


def _is_whole_slice(graph: RuleGraph, number: int) -> bool:
    node = graph.nodes[number]
    return node.op == "aten.slice.Tensor" and graph.nodes[next(node.reads())].tensor == node.tensor


def _rank(node: Node) -> int | None:
    return len(node.tensor.shape) if node.tensor else None
