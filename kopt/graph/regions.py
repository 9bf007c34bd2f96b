"""Cutting convex regions out of a graph."""

import graphlib
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, structs

from kopt.graph.ir import LAUNCH, Arg, Atom, Graph, Node, Ref
from kopt.graph.launch import buffer_of
from kopt.graph.tables import shared_tables


class Site(Struct, frozen=True):
    """Where a region lies in a graph. `inputs` are in `run`'s order: data, then weights.

    `outputs` are what `run` returns, and then those of the inputs that it writes in place.

    A node that is inside but is no output stays in the graph if something else reads it, so that regions can share a
    view or a weight's transform.
    """

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def numbering(self) -> dict[int, int]:
        """The number that each input and node has in the region's own graph."""
        return {old: new for new, old in enumerate((*self.inputs, *self.nodes))}


class Cutter:
    """Cuts sites from one graph. The `shared` tables, such as a mask for all layers, are inputs of their readers."""

    def __init__(self, graph: Graph, shared: Collection[int] | None = None) -> None:
        self.graph = graph
        self.users = graph.users()
        self.writes = graph.writes
        self.weight_only = graph.weight_only()
        self.shared = shared_tables(graph, self.users, self.weight_only) if shared is None else set(shared)

    def cut(self, nodes: Iterable[int], writing: bool = True) -> Site | None:
        """The site of these nodes and the weight-only nodes that feed them, as far as the shared tables.

        If `writing`, it also writes each input that it reads and makes the new value of. Otherwise it has only those
        writes that are among the nodes. None if it is not a valid region.
        """
        graph, nodes = self.graph, set(nodes)
        asked = nodes.intersection(self.writes.values())
        inside = self._closed(nodes - asked)
        possible = self._possible_writes(inside)
        if any(map(graph.stays, inside)) or not asked.issubset(possible.values()):
            return None
        writes = {target: write for target, write in possible.items() if writing or write in asked}
        if writes:
            inside = self._closed(inside | self._views_of(writes, inside)).union(writes.values())
        order = sorted(inside)
        reads = dict.fromkeys(read for i in order for read in graph.nodes[i].reads() if read not in inside)
        inputs = sorted(reads, key=lambda i: graph.nodes[i].kind == "weight")
        new = self._new_values(writes)
        escaping = (i for i in order if self.escapes(i, inside) and not graph.stays(i))
        results = [i for i in escaping if self._behind(i, new) not in new]
        if not (results or writes) or any(graph.nodes[i].tensor is None for i in (*inputs, *results)):
            return None
        if self._parts_aliases(results) or not self._convex(inside, inputs):
            return None
        return Site(tuple(order), tuple(inputs), (*results, *(i for i in inputs if i in writes)))

    def core(self, site: Site) -> set[int]:
        """The nodes that a site cannot share with another."""
        own = {i for i in site.nodes if i not in self.weight_only and self.graph.nodes[i].kind != "view"}
        return own | set(self._made(site))

    def compatible(self, sites: Sequence[Site]) -> bool:
        """Whether all can be replaced together. Two convex regions can still each need the other's result."""
        cores = [self.core(site) for site in sites]
        if sum(map(len, cores)) != len(set().union(*cores)):
            return False
        needs = {i: tuple(node.reads()) for i, node in enumerate(self.graph.nodes)}
        needs |= {made: site.inputs for site in sites for made in self._made(site)}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            return False
        return True

    def _made(self, site: Site) -> list[int]:
        """The nodes that its replacement stands in for."""
        results = [i for i in site.outputs if i not in self.writes]
        return [*results, *self._new_values(i for i in site.outputs if i in self.writes)]

    def _new_values(self, targets: Iterable[int]) -> set[int]:
        return {self.graph.new_value(self.writes[target]) for target in targets}

    def _possible_writes(self, inside: set[int]) -> dict[int, int]:
        graph, found = self.graph, {}
        read = {graph.base(i) for user in inside for i in graph.nodes[user].reads()} if self.writes else set()
        for target in read.intersection(self.writes):
            value = graph.new_value(self.writes[target])
            old, new = graph.nodes[target].tensor, graph.nodes[value].tensor
            made = inside.issuperset((value, graph.base(value))) and value not in self.weight_only
            fits = old and new and old.is_dense and (old.shape, old.dtype) == (new.shape, new.dtype)
            # A new value that the graph returns needs memory of its own.
            if made and fits and graph.base(value) not in map(graph.base, graph.outputs):
                found[target] = self.writes[target]
        return found

    def _views_of(self, targets: Collection[int], inside: set[int]) -> set[int]:
        """Those that the nodes read. As inputs of their own, they would change under the replacement's writes."""
        graph, views = self.graph, set()
        for read in (read for i in inside for read in graph.nodes[i].reads() if graph.base(read) in targets):
            while read not in targets:
                views.add(read)
                read = next(graph.nodes[read].reads())
        return views

    def _behind(self, number: int, values: Collection[int]) -> int:
        """The nearest of the values that it views, or else its base."""
        while number not in values and self.graph.nodes[number].kind == "view":
            number = next(self.graph.nodes[number].reads())
        return number

    def _closed(self, nodes: Iterable[int]) -> set[int]:
        inside: set[int] = set()
        todo = list(nodes)
        while todo:
            i = todo.pop()
            node = self.graph.nodes[i]
            if i in inside or node.is_input:
                continue
            inside.add(i)
            joining = (read for read in node.reads() if read in self.weight_only and read not in self.shared)
            todo += node.reads() if node.op == "getitem" else joining
            if node.op == LAUNCH:
                todo += [made for read in node.reads() for made in buffer_of(self.graph, self.users, read)]
            if node.tensor is None:
                todo += [user for user in self.users[i] if self.graph.nodes[user].op == "getitem"]
        return inside

    def escapes(self, i: int, inside: set[int]) -> bool:
        """Whether a site of the nodes `inside` would have this one as an output."""
        if i in self.weight_only or self.graph.base(i) not in inside:
            return False
        return i in self.graph.outputs or any(user not in inside for user in self.users[i])

    def _parts_aliases(self, outputs: Sequence[int]) -> bool:
        """Whether the graph returns overlapping views of a value that only the replacement would hold."""
        graph = self.graph
        returned = {self._behind(i, outputs) for i in graph.outputs}.intersection(outputs)
        for base in {graph.base(i) for i in returned}.difference(outputs):
            sizes = [graph.tensor(i).nbytes for i in returned if graph.base(i) == base]
            if len(sizes) > 1 and sum(sizes) > graph.tensor(base).nbytes:
                return True
        return False

    def _convex(self, inside: set[int], inputs: Sequence[int]) -> bool:
        own = inside - self.weight_only
        first, seen, todo = min(own), set(inputs), list(inputs)
        while todo:
            for read in self.graph.nodes[todo.pop()].reads():
                if read in own:
                    return False
                if read > first and read not in seen:
                    seen.add(read)
                    todo.append(read)
        return True


def extract(graph: Graph, site: Site) -> Graph:
    """The region as a graph of its own, whose inputs and outputs are those of its replacement."""
    numbers = site.numbering()

    def atom(value: Atom) -> Atom:
        return Ref(numbers[value.node]) if isinstance(value, Ref) else value

    def arg(value: Arg) -> Arg:
        return tuple(map(atom, value)) if isinstance(value, tuple) else atom(value)

    nodes = [
        Node("input", "weight" if graph.nodes[i].kind == "weight" else "data", graph.tensor(i)) for i in site.inputs
    ]
    for node in (graph.nodes[i] for i in site.nodes):
        kwargs = {name: arg(value) for name, value in node.kwargs.items()}
        nodes.append(structs.replace(node, args=tuple(map(arg, node.args)), kwargs=kwargs))
    return Graph(tuple(nodes), tuple(numbers[i] for i in site.outputs))
