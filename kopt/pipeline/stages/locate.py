"""Finding a region in a graph from the little that a bundle keeps of it.

A fingerprint can confirm a site, but cannot be searched for. So this lists the sites that have the region's ops in
order and its numbers of nodes, inputs and outputs. The fingerprint then tells which of them are the region.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kopt.bundle.schema import Placement
from kopt.graph.printing import op_names
from kopt.graph.regions import Cutter, Site
from kopt.pipeline.stages.survey import with_views_between

# Shared by the nodes that a search starts from. From each, a region with one output takes about one step an op.
_MOST_STEPS = 500_000
_MOST_VIEW_SETS = 2000


class Locator:
    """Searches one graph. A node that works is one that `op_names` lists; views and getitems only join those."""

    def __init__(self, cutter: Cutter) -> None:
        self._cutter, graph = cutter, cutter.graph
        self._names = {i: name for i in range(len(graph.nodes)) for name in op_names(graph, [i])}
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._sources: dict[int, set[int]] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        for i, name in self._names.items():
            self._by_name[name].append(i)
            self._sources[i] = set(map(self._source, graph.nodes[i].reads()))
            for source in self._sources[i]:
                self._readers[source].append(i)

    def sites(self, old: Placement, ops: Sequence[str]) -> list[Site]:
        """Those that look like `old`. `ops` may be only the first of its ops, or none."""
        likely = itertools.chain(self._shifted(old, ops), self._grown(old, ops))
        cuts = (self._cutter.cut(nodes, writing=False) for nodes in likely)
        return list(dict.fromkeys(site for site in cuts if site and outline(site) == outline(old)))

    def _shifted(self, old: Placement, ops: Sequence[str]) -> Iterator[list[int]]:
        """The same nodes, moved as one block. This finds a region of any size, if no edit fell inside it."""
        graph = self._cutter.graph
        for shift in range(-min(old.nodes), len(graph.nodes) - max(old.nodes)) if old.nodes else ():
            names = (self._names[i + shift] for i in old.nodes if i + shift in self._names)
            if all(found == wanted for found, wanted in zip(names, ops, strict=False)):
                yield [i + shift for i in old.nodes]

    def _grown(self, old: Placement, ops: Sequence[str]) -> Iterator[frozenset[int]]:
        starts = self._by_name[ops[0]] if ops else []
        for first in starts:
            for chosen in itertools.islice(self._chains([], first, old, ops), _MOST_STEPS // len(starts)):
                if len(chosen) == len(ops):
                    yield from self._with_views(chosen, len(old.nodes))

    def _chains(self, before: list[int], node: int, old: Placement, ops: Sequence[str]) -> Iterator[list[int]]:
        """Each step of a search for the next op among the later nodes, the nearest first."""
        chosen, weight_only = [*before, node], self._cutter.weight_only
        outside = {source for i in chosen for source in self._sources[i]}.difference(chosen)
        transforms = (i in weight_only and i in self._names for i in outside - self._cutter.shared)
        if len(outside) > len(old.inputs) or any(transforms):
            yield []
            return
        yield chosen
        if len(chosen) == len(ops):
            return
        # To pass a node's reader makes that node an output, and there are only so many. The last node is one too.
        passed = sorted(
            min(readers)
            for i in chosen
            if i not in weight_only and (readers := set(self._readers[i]).difference(chosen))
        )
        ends = passed[len(old.outputs) - 1 : len(old.outputs)]
        # A transform of weights is in the region only for the sake of a reader.
        ends += [
            max(self._readers[i], default=0)
            for i in chosen
            if i in weight_only and set(self._readers[i]).isdisjoint(chosen)
        ]
        named = self._by_name[ops[len(chosen)]]
        is_write = ops[len(chosen)] == "copy_"  # which stands at the graph's end, past every reader
        end = bisect.bisect_right(named, min(ends)) if ends and not is_write else len(named)
        for later in named[bisect.bisect_right(named, node) : end]:
            yield from self._chains(chosen, later, old, ops)

    def _with_views(self, working: Sequence[int], size: int) -> set[frozenset[int]]:
        """The ways to reach `size` nodes, by taking in views of the inputs and of the results."""
        cutter, nodes = self._cutter, self._cutter.graph.nodes
        least = cutter.cut(with_views_between(cutter.graph, working), writing=False)
        if least is None or len(least.nodes) > size:
            return set()
        sets = {frozenset(least.nodes)}
        for _ in range(size - len(least.nodes)):
            sets = {
                inside | {view}
                for inside in itertools.islice(sets, _MOST_VIEW_SETS)
                for i in inside - cutter.weight_only
                for view in (*nodes[i].reads(), *cutter.users[i])
                if view not in inside and nodes[view].kind == "view" and view not in cutter.weight_only
            }
        return sets

    def _source(self, number: int) -> int:
        """The input or working node behind a value."""
        nodes = self._cutter.graph.nodes
        while number not in self._names and not nodes[number].is_input:
            number = next(nodes[number].reads())
        return number


def outline(site: Site | Placement) -> tuple[int, int, tuple[bool, ...]]:
    """What equal regions have in common, whatever their node numbers."""
    outputs = set(site.outputs)
    return len(site.inputs), len(outputs), tuple(i in outputs for i in site.nodes)
