"""Finding the pointwise chains that a kernel can take in, after its result or before an operand."""

import heapq
from collections.abc import Sequence

from kopt.graph.ir import Ref
from kopt.rules.matching import RuleGraph
from kopt.rules.pointwise import BATCH_NORM, FLOATS, expression, keeps_order

# A residual stream is one chain through the whole model, and only its start can be of use.
_MOST_NODES = 64


def after(graph: RuleGraph, values: Sequence[int]) -> list[int]:
    """The longest chain that is all that reads `values`, which have equal sizes. Its one result comes last."""
    size = graph.tensor(values[0]).numel
    reached, seen = list(values), set(values)
    waiting = sorted({user for value in values for user in graph.users[value]})
    while waiting and len(reached) < _MOST_NODES:
        number = heapq.heappop(waiting)
        if number in seen:
            continue
        seen.add(number)
        fed = [read for read in graph.nodes[number].reads() if read in reached]
        if is_pointwise(graph, number, size) and (graph.nodes[number].op != BATCH_NORM or fed == _first(graph, number)):
            reached.append(number)
            for user in graph.users[number]:
                heapq.heappush(waiting, user)
    for result in reversed(reached[len(values) :]):
        tensor = graph.nodes[result].tensor
        if tensor is None or tensor.dtype not in FLOATS or keeps_order(graph, result):
            continue
        members = {result}
        for number in sorted(reached, reverse=True):
            if number in members and number not in values:
                members.update(read for read in graph.nodes[number].reads() if read in reached)
        if members.issuperset(values) and all(_serves(graph, i, members) for i in members - {result}):
            return sorted(members.difference(values))
    return []


def before(graph: RuleGraph, operand: int, user: int) -> list[int]:
    """The chain that serves only to make `user`'s operand, which comes last. Empty if it would do no work."""
    size = graph.tensor(operand).numel
    members, waiting = {user}, [-operand]
    while waiting and len(members) < _MOST_NODES:
        number = -heapq.heappop(waiting)
        if number in members or number in graph.weight_only or not is_pointwise(graph, number, size):
            continue
        if _serves(graph, number, members):
            members.add(number)
            for read in graph.nodes[number].reads():
                heapq.heappush(waiting, -read)
    chain = sorted(members - {user})
    return [] if all(keeps_order(graph, i) for i in chain) else chain


def is_pointwise(graph: RuleGraph, number: int, size: int) -> bool:
    """Whether the emitter can write this node for `size` elements. A batch norm is two: the op, and its first item."""
    node = graph.nodes[number]
    if node.op == "getitem" and node.args[1] == 0:
        node = graph.nodes[graph.operand(number)]
        if node.op != BATCH_NORM:
            return False
    if node.op == BATCH_NORM:
        x = graph.tensor(next(node.reads()))
        return node.kind != "fixed" and x.numel == size and x.dtype in FLOATS
    return node.tensor is not None and node.tensor.numel == size and expression(graph, number) is not None


def _first(graph: RuleGraph, number: int) -> list[int]:
    return [arg.node for arg in graph.nodes[number].args[:1] if isinstance(arg, Ref)]


def _serves(graph: RuleGraph, number: int, members: set[int]) -> bool:
    return number not in graph.outputs and members.issuperset(graph.users[number])
