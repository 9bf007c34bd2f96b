"""Finding dense blocks: layers that each read the concatenation of all earlier results, and add to it."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.rules.conv import operands
from kopt.rules.convolution import Convolution
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Op, Value, Weight, first_result
from kopt.rules.pointwise import BATCH_NORM

_MOST_TAPS = 25
_MOST_TERMS = 640  # taps times output channels: each is a float32 that is written and read again for every pixel

_PARAMETER = Either(Weight(), None)
_NORM_AND_RELU = Op("relu", first_result(Op(BATCH_NORM, Value("x"), *[_PARAMETER] * 4, name="norm")))


class Unit(Struct, frozen=True):
    """convolution(relu(norm(x))), which keeps the size of its image."""

    x: int
    norm: int
    conv: Convolution
    nodes: tuple[int, ...]


class Block(Struct, frozen=True):
    """`result` joins the `given` values and then each layer's. A layer is one unit, or two in a row."""

    given: tuple[int, ...]
    layers: tuple[tuple[Unit, ...], ...]
    result: int
    nodes: tuple[int, ...]


def blocks(graph: RuleGraph) -> Iterator[Block]:
    """The longest, each with at least two layers."""
    units = {conv.node: unit for conv in operands.convolutions(graph) if (unit := _unit(graph, conv))}
    taken: set[int] = set()
    for result in reversed(range(len(graph.nodes))) if units else ():
        if result in taken or not _joins(graph, result):
            continue
        block = _block(graph, units, result, set())
        # A concatenation that others read has to be made anyway, so the block starts from it.
        inside = set(block.nodes)
        if shared := {i for i in inside - {result} if _joins(graph, i) and graph.escapes(i, inside)}:
            block = _block(graph, units, result, shared)
        values = (*block.given, *(layer[0].x for layer in block.layers))
        alike = all(graph.tensor(i).dtype == graph.tensor(result).dtype for i in values)
        if len(block.layers) > 1 and alike and graph.weight_only.isdisjoint(block.given):
            taken.update(block.nodes)
            yield block


def _block(graph: RuleGraph, units: dict[int, Unit], result: int, shared: set[int]) -> Block:
    (pieces, nodes), layers = _pieces(graph, result, shared), list[tuple[Unit, ...]]()
    while layer := _layer(graph, units, pieces, shared):
        layers.append(layer)
        nodes |= _pieces(graph, layer[0].x, shared)[1].union(*(unit.nodes for unit in layer))
        pieces.pop()
    return Block(tuple(pieces), tuple(reversed(layers)), result, tuple(sorted(nodes)))


def _layer(graph: RuleGraph, units: dict[int, Unit], pieces: list[int], shared: set[int]) -> tuple[Unit, ...]:
    """The units that make the last piece from all the others."""
    if last := units.get(pieces[-1]):
        for layer in ((last,), *([(units[last.x], last)] if last.x in units else [])):
            if _pieces(graph, layer[0].x, shared)[0] == pieces[:-1]:
                return layer
    return ()


def _joins(graph: RuleGraph, number: int) -> bool:
    node = graph.nodes[number]
    if node.op != "aten.cat.default" or node.kind == "fixed" or node.kwargs.get("dim") not in (1, -3):
        return False
    return all((x := graph.nodes[i].tensor) and len(x.shape) == 4 and x.numel for i in node.reads())


def _pieces(graph: RuleGraph, value: int, shared: set[int]) -> tuple[list[int], set[int]]:
    """What a value joins along the channels, however the concatenations nest; and those. `shared` ones stay whole."""
    pieces, joins, todo = [], set(), [value]
    while todo:
        if _joins(graph, number := todo.pop()) and number not in shared:
            joins.add(number)
            todo += reversed(list(graph.nodes[number].reads()))
        else:
            pieces.append(number)
    return pieces, joins


def _unit(graph: RuleGraph, conv: Convolution) -> Unit | None:
    spans = zip(conv.kernel, conv.dilation, conv.padding, strict=True)
    centred = {*conv.stride, conv.groups} == {1} and all((taps - 1) * gap == 2 * pad for taps, gap, pad in spans)
    thin = conv.taps <= _MOST_TAPS and conv.taps * conv.channels(graph)[1] <= _MOST_TERMS
    if conv.rank == 2 and not conv.transposed and centred and thin and (match := _NORM_AND_RELU.at(graph, conv.x)):
        return Unit(match["x"], match["norm"], conv, (*match.nodes, conv.node))
    return None
