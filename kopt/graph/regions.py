"""Cutting convex regions out of a graph."""

import graphlib
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, structs

from kopt.graph.ir import LAUNCH, Arg, Atom, Graph, Node, Ref
from kopt.graph.launch import buffer_of
from kopt.graph.tables import shared_tables


class Site(Struct, frozen=True):
    """Where a region lies in a graph. `inputs` are in `run`'s order: data, then weights.

    A node that is inside but is no output stays in the graph if something else reads it, so that regions can share a
    view or a weight's transform.
    """

    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Cutter:
    """Cuts sites from one graph. The `shared` tables, such as a mask for all layers, are inputs of their readers."""

    def __init__(self, graph: Graph, shared: Collection[int] | None = None) -> None:
        self.graph = graph
        self.users = graph.users()
        self.weight_only = graph.weight_only()
        self.shared = shared_tables(graph, self.users, self.weight_only) if shared is None else set(shared)

    def cut(self, nodes: Iterable[int]) -> Site | None:
        """The site of these nodes and the weight-only nodes that feed them, as far as the shared tables.

        None if it is not a valid region.
        """
        graph = self.graph
        inside = self._closed(nodes)
        if any(map(graph.stays, inside)):
            return None
        order = sorted(inside)
        reads = dict.fromkeys(read for i in order for read in graph.nodes[i].reads() if read not in inside)
        inputs = sorted(reads, key=lambda i: graph.nodes[i].kind == "weight")
        outputs = [i for i in order if self.escapes(i, inside)]
        if not outputs or any(graph.nodes[i].tensor is None for i in (*inputs, *outputs)):
            return None
        if self._parts_aliases(outputs):
            return None
        return Site(tuple(order), tuple(inputs), tuple(outputs)) if self._convex(inside, inputs) else None

    def core(self, site: Site) -> set[int]:
        """The nodes that a site cannot share with another."""
        own = {i for i in site.nodes if i not in self.weight_only and self.graph.nodes[i].kind != "view"}
        return own | set(site.outputs)

    def compatible(self, sites: Sequence[Site]) -> bool:
        """Whether all can be replaced together. Two convex regions can still each need the other's result."""
        cores = [self.core(site) for site in sites]
        if sum(map(len, cores)) != len(set().union(*cores)):
            return False
        needs = {i: tuple(node.reads()) for i, node in enumerate(self.graph.nodes)}
        needs |= {output: site.inputs for site in sites for output in site.outputs}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError:
            return False
        return True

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
        returned = set()
        for i in graph.outputs:
            while i not in outputs and graph.nodes[i].kind == "view":
                i = next(graph.nodes[i].reads())
            if i in outputs:
                returned.add(i)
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
    numbers = {old: new for new, old in enumerate((*site.inputs, *site.nodes))}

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
