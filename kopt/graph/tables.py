"""Masks, positions and rotary tables: what a graph makes from no data, once, for several of its ops to read."""

import itertools
from collections.abc import Collection, Sequence

from kopt.graph.ir import Graph

_POSITIONAL = ("arange", "linspace", "eye", "tril", "triu")


def shared_tables(graph: Graph, users: Sequence[Sequence[int]], weight_only: Collection[int]) -> set[int]:
    """The values that are made from positions, and that reach several ops on data. Views are not listed.

    A table that goes into a weight's own transform is not among them, since `prepare` has to make it.
    """
    order, readers = sorted(weight_only), dict[int, set[int]]()
    for i in reversed(order):
        reached = set[int]().union(*(readers.get(user, {user}) for user in users[i]))
        readers[i] = set(itertools.islice(reached, 2))
    weighted, tables, own = set[int](), set[int](), set[int]()
    for i in order:
        node, reads = graph.nodes[i], set(graph.nodes[i].reads())
        if node.is_input or reads & weighted:
            weighted.add(i)
        masks_weight = any(_shape(graph, read) == _shape(graph, i) for read in reads & own)
        if (reads & tables and not masks_weight) or (node.name in _POSITIONAL and i not in weighted):
            tables.add(i)
        if node.is_input or (reads & own and not (i in tables and len(readers[i]) > 1)):
            own.add(i)
    for i in reversed(order):
        own.update(graph.nodes[i].reads() if i in own else ())
    return {i for i in tables - own if len(readers[i]) > 1 and graph.nodes[i].kind != "view"}


def _shape(graph: Graph, number: int) -> tuple[int, ...] | None:
    tensor = graph.nodes[number].tensor
    return tensor.shape if tensor else None
