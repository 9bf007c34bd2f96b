"""Dividing a graph into blocks: the stretches that repeat, such as a transformer's layers, and those between them."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import LAUNCH, RECURRENT, Arg, Graph, Node, Ref
from kopt.graph.regions import Cutter, Site, extract

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm", "convolution")
# In heavy ops. A decoder layer with cross-attention has 12, and a block of more takes too long to compile.
_SMALLEST, _LARGEST = 2, 16


@dataclass(frozen=True)
class Block:
    """Stretches that are equal in ops and types. `spans` holds their nodes, and `sites` each of them as a region."""

    fingerprint: str
    spans: tuple[range, ...]
    sites: tuple[Site, ...]


def find_blocks(graph: Graph) -> list[Block]:
    """In the graph's order. Nodes that can enter no region are in none."""
    cutter, found = Cutter(graph), dict[str, list[tuple[range, Site]]]()
    for piece in _Divider(graph).pieces(range(len(graph.inputs), len(graph.nodes))):
        for stays, group in itertools.groupby(piece, graph.stays):
            nodes = list(group)
            if not stays and (site := cutter.cut(nodes)):
                found.setdefault(fingerprint(extract(graph, site)), []).append((range(nodes[0], nodes[-1] + 1), site))
    return [Block(key, tuple(x for x, _ in pairs), tuple(x for _, x in pairs)) for key, pairs in found.items()]


def with_neighbours(graph: Graph, span: range) -> range:
    """The span out to the nearest heavy op on each side. That settles what fuses with its ends, and their layouts."""

    def reach(numbers: range) -> int:
        for taken, number in enumerate(numbers):
            if graph.nodes[number].is_input or graph.stays(number):
                return taken
            if is_heavy(graph.nodes[number]):
                return taken + 1
        return len(numbers)

    return range(span.start - reach(range(span.start)[::-1]), span.stop + reach(range(span.stop, len(graph.nodes))))


def is_heavy(node: Node) -> bool:
    """Whether it is a launch of its own, which Inductor fuses with nothing."""
    return node.name in _PRODUCTS or "scaled_dot_product" in node.name or node.op in (LAUNCH, *RECURRENT)


class _Divider:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        numbers: dict[Hashable, int] = {}
        self._tokens = [numbers.setdefault(_likeness(node), len(numbers)) for node in graph.nodes]
        self._heavy_before = [0, *itertools.accumulate(map(is_heavy, graph.nodes))]
        self._widths = _widths(graph)

    def pieces(self, span: range) -> list[range]:
        """The repeats that cover most, and then likewise in what lies before, between and after them."""
        if repeats := max(self._runs(span), key=lambda run: (len(run) * len(run[0]), len(run)), default=None):
            before, after = range(span.start, repeats[0].start), range(repeats[-1].stop, span.stop)
            inner = self.pieces(repeats[0]) if self._heavy(repeats[0]) > _LARGEST else repeats[:1]
            shifts = [repeat.start - repeats[0].start for repeat in repeats]
            shifted = [range(piece.start + shift, piece.stop + shift) for shift in shifts for piece in inner]
            return [*self.pieces(before), *shifted, *self.pieces(after)]
        pieces = []
        while self._heavy(span) > _LARGEST:
            passed = self._heavy_before[span.start]
            ends = range(*(bisect.bisect_left(self._heavy_before, passed + n) for n in (_SMALLEST, _LARGEST // 2 + 1)))
            end = min(reversed(ends), key=self._widths.__getitem__)
            pieces.append(range(span.start, end))
            span = range(end, span.stop)
        return [*pieces, span] if span else pieces

    def _heavy(self, span: range) -> int:
        return self._heavy_before[span.stop] - self._heavy_before[span.start]

    def _runs(self, span: range) -> Iterator[list[range]]:
        """Each longest row of equal stretches. The distance between two equal nodes is a period to try."""
        tokens, last, reached = self._tokens, dict[int, int](), dict[int, int]()
        for later in span:
            earlier, last[tokens[later]] = last.get(tokens[later]), later
            if earlier is None or later < reached.get(period := later - earlier, 0):
                continue
            start, stop = earlier, later
            while start > span.start and tokens[start - 1] == tokens[start - 1 + period]:
                start -= 1
            while stop < span.stop and tokens[stop] == tokens[stop - period]:
                stop += 1
            reached[period] = stop
            if stop - start >= 2 * period and self._heavy(range(start, start + period)) >= _SMALLEST:
                # A row may begin anywhere in its period. It is cut where the fewest values cross.
                starts = range(start, min(start + period, stop - 2 * period + 1))
                first = min(starts, key=lambda at: (self._widths[at + period], (at - stop) // period, -at))
                repeats = [range(at, at + period) for at in range(first, stop - period + 1, period)]
                if self._feeds(*repeats[:2]):
                    yield repeats

    def _feeds(self, first: range, second: range) -> bool:
        """Parallel branches, such as the products for queries, keys and values, are parts of one block."""
        return any(read in first for i in second for read in self._graph.nodes[i].reads())


def _likeness(node: Node) -> Hashable:
    """All of a node but which values it reads. Strides are left out, since a first layer's often differ."""

    def blank(arg: Arg) -> Hashable:
        return tuple(map(blank, arg)) if isinstance(arg, tuple) else Ref if isinstance(arg, Ref) else arg

    made = node.tensor and (node.tensor.shape, node.tensor.dtype)
    return node.op, made, tuple(map(blank, node.args)), tuple((name, blank(x)) for name, x in node.kwargs.items())


def _widths(graph: Graph) -> list[float]:
    """For each node, how many earlier results it or a later node still computes with. No cut can cross a tuple."""
    changes = [[0, 0] for _ in range(len(graph.nodes) + 1)]
    for number, users in enumerate(graph.users()):
        node = graph.nodes[number]
        if not node.is_input and (readers := [user for user in users if graph.nodes[user].name != "copy_"]):
            changes[number + 1][node.tensor is None] += 1
            changes[readers[-1] + 1][node.tensor is None] -= 1
    tensors, tuples = (itertools.accumulate(column) for column in zip(*changes, strict=True))
    return [math.inf if open_tuples else count for count, open_tuples in zip(tensors, tuples, strict=True)]
