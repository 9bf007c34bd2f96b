"""Finding the pointwise chains that a kernel can take in, after its result or before an operand."""

import heapq
from collections.abc import Sequence

from kopt.graph.ir import Graph, Ref
from kopt.graph.regions import Cutter
from kopt.rules.formulas import BATCH_NORM, FLOATS, formula, keeps_order

# A residual stream is one chain through the whole model, and only its start can be of use.
_MOST_NODES = 64


def after(cutter: Cutter, values: Sequence[int]) -> list[int]:
    """The longest chain that is all that reads `values`, which have equal sizes. Its one result comes last."""
    graph, size = cutter.graph, cutter.graph.tensor(values[0]).numel
    reached, seen = list(values), set(values)
    waiting = sorted({user for value in values for user in cutter.users[value]})
    while waiting and len(reached) < _MOST_NODES:
        number = heapq.heappop(waiting)
        if number in seen:
            continue
        seen.add(number)
        fed = [read for read in graph.nodes[number].reads() if read in reached]
        if is_step(graph, number, size) and (graph.nodes[number].op != BATCH_NORM or fed == _first(graph, number)):
            reached.append(number)
            for user in cutter.users[number]:
                heapq.heappush(waiting, user)
    for result in reversed(reached[len(values) :]):
        tensor = graph.nodes[result].tensor
        if tensor is None or tensor.dtype not in FLOATS or keeps_order(graph, result):
            continue
        members = {result}
        for number in sorted(reached, reverse=True):
            if number in members and number not in values:
                members.update(read for read in graph.nodes[number].reads() if read in reached)
        if members.issuperset(values) and all(_serves(cutter, i, members) for i in members - {result}):
            return sorted(members.difference(values))
    return []


def before(cutter: Cutter, operand: int, user: int) -> list[int]:
    """The chain that serves only to make `user`'s operand, which comes last. Empty if it would do no work."""
    graph, size = cutter.graph, cutter.graph.tensor(operand).numel
    members, waiting = {user}, [-operand]
    while waiting and len(members) < _MOST_NODES:
        number = -heapq.heappop(waiting)
        if number in members or number in cutter.weight_only or not is_step(graph, number, size):
            continue
        if _serves(cutter, number, members):
            members.add(number)
            for read in graph.nodes[number].reads():
                heapq.heappush(waiting, -read)
    chain = sorted(members - {user})
    return [] if all(keeps_order(graph, i) for i in chain) else chain


def is_step(graph: Graph, number: int, size: int) -> bool:
    """Whether the emitter can write this node for `size` elements. A batch norm is two: the op, and its first item."""
    node = graph.nodes[number]
    if node.op == "getitem" and node.args[1] == 0:
        node = graph.nodes[next(node.reads())]
        if node.op != BATCH_NORM:
            return False
    if node.op == BATCH_NORM:
        x = graph.tensor(next(node.reads()))
        return node.kind != "fixed" and x.numel == size and x.dtype in FLOATS
    return node.tensor is not None and node.tensor.numel == size and formula(graph, number) is not None


def _first(graph: Graph, number: int) -> list[int]:
    return [arg.node for arg in graph.nodes[number].args[:1] if isinstance(arg, Ref)]


def _serves(cutter: Cutter, number: int, members: set[int]) -> bool:
    return number not in cutter.graph.outputs and members.issuperset(cutter.users[number])
