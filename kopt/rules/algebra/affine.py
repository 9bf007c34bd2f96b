"""Following a linear op's result through reshapes, scales and offsets to a sum or mean."""

import math
from typing import Literal

from msgspec import Struct

from kopt.graph.ir import Arg, Node, Ref
from kopt.graph.open_sizes import varies
from kopt.rules.linear import RESHAPES, Linear
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import reduced_dims

ALL_FLOATS = ("float16", "bfloat16", "float32", "float64")
REDUCTIONS = ("aten.sum.default", "aten.sum.dim_IntList", "aten.mean.default", "aten.mean.dim")
_ARITHMETIC = {f"aten.{op}.{form}" for op in ("add", "sub", "rsub", "mul", "div") for form in ("Tensor", "Scalar")}

# A shape, cut into the sizes that the linear op's batch, rows and columns have become.
Groups = tuple[tuple[int, ...], ...]


class Affine(Struct, frozen=True):
    """Applies `number`, times `node` if there is one. That broadcasts against `groups`, and is data only if added."""

    op: Literal["+", "*", "/"]
    number: float = 1
    node: int | None = None
    groups: Groups = ()

    def differs(self, graph: RuleGraph, group: int) -> bool:
        """Whether it differs along the batch (0), the rows (1) or the columns (2)."""
        if self.node is None:
            return False
        owners = [i for i, sizes in enumerate(self.groups) for _ in sizes]
        shape = graph.tensor(self.node).shape
        return any(size > 1 and owner == group for size, owner in zip(shape[::-1], owners[::-1], strict=False))


class Chain(Struct, frozen=True):
    """From a linear op to a reduction. `summed` numbers the reduced sizes within each of `groups`."""

    nodes: tuple[int, ...]
    steps: tuple[Affine, ...]
    groups: Groups
    summed: Groups

    def count(self, group: int) -> int:
        """How many of the group's positions go into one result."""
        return math.prod(self.groups[group][i] for i in self.summed[group])


def follow(graph: RuleGraph, linear: Linear) -> Chain | None:
    """None unless each value on the way has one user and is affine in the product."""
    nodes = [linear.node]
    sizes = linear.sizes(graph)[:3]
    steps = [Affine("*", linear.alpha)]
    while graph.tensor(nodes[-1]).dtype in ALL_FLOATS and (groups := _cut(graph.tensor(nodes[-1]).shape, sizes)):
        if len(nodes) == 1 and linear.bias is not None:
            steps.append(Affine("+", linear.beta, linear.bias, groups))
        user = graph.only_user(nodes[-1])
        if user is None or graph.nodes[user].tensor is None:
            return None
        node = graph.nodes[user]
        if node.op in REDUCTIONS:
            data = [step for step in steps if step.node is not None and step.node not in graph.weight_only]
            usable = all(step.op == "+" and step.node not in nodes for step in data)
            chain = Chain((*nodes, user), tuple(steps), groups, _summed(node, groups))
            return chain if usable and graph.tensor(user).dtype in ALL_FLOATS else None
        more = steps_of(graph, user, nodes[-1], groups)
        if more is None:
            return None
        steps += more
        nodes.append(user)
    return None


def _cut(shape: tuple[int, ...], sizes: tuple[int, ...]) -> Groups | None:
    """None where a reshape has mixed the batch, rows and columns."""
    products = [math.prod(shape[:i]) for i in range(len(shape) + 1)]
    if sizes[0] not in products or sizes[0] * sizes[1] not in products:
        return None
    rows, columns = products.index(sizes[0]), products.index(sizes[0] * sizes[1])
    return shape[:rows], shape[rows:columns], shape[columns:]


def _summed(node: Node, groups: Groups) -> Groups:
    dims = reduced_dims(node, sum(map(len, groups)))
    starts = (0, len(groups[0]), len(groups[0]) + len(groups[1]))
    return tuple(
        tuple(i for i, size in enumerate(sizes) if size > 1 and start + i in dims)
        for start, sizes in zip(starts, groups, strict=True)
    )


def steps_of(graph: RuleGraph, number: int, value: int, groups: Groups = ()) -> list[Affine] | None:
    """What a node does to `value`; None if that is not affine."""
    node = graph.nodes[number]
    if node.op in RESHAPES or node.name in ("squeeze", "unsqueeze"):
        return []
    if graph.tensor(number).shape != graph.tensor(value).shape:
        return None
    if node.op == "aten._to_copy.default":
        return [] if graph.tensor(number).device == graph.tensor(value).device else None
    if node.op == "aten.neg.default":
        return [Affine("*", -1)]
    if node.op not in _ARITHMETIC:
        return None
    first, second = node.args[::-1] if node.name == "rsub" else node.args
    alpha, leads = node.kwargs.get("alpha", 1), first == Ref(value)
    other: Arg = second if leads else first
    if not isinstance(alpha, int | float) or not isinstance(other, Ref | int | float) or varies(alpha, other):
        return None
    amount, operand = (1, other.node) if isinstance(other, Ref) else (other, None)
    if node.name == "mul":
        return [Affine("*", amount, operand, groups)]
    if node.name == "div":
        return [Affine("/", amount, operand, groups)] if leads and amount else None
    alpha = alpha if node.name == "add" else -alpha
    if leads:
        return [Affine("+", alpha * amount, operand, groups)]
    return [Affine("*", alpha), Affine("+", amount, operand, groups)]
