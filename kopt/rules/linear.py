"""mm, addmm, bmm and baddbmm in one form, for the rules that match them."""

from msgspec import Struct

from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph

RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default")
LIBRARY_CALLS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_WITH_BIAS = ("aten.addmm.default", "aten.baddbmm.default")


class Linear(Struct, frozen=True):
    """node = alpha * left @ right + beta * bias, by node number. Like ATen, it ignores the bias where beta is 0."""

    node: int
    left: int
    right: int
    bias: int | None = None
    alpha: float = 1
    beta: float = 1

    def sizes(self, graph: RuleGraph) -> tuple[int, int, int, int]:
        """Batch, M, N and K."""
        *batch, m, n = graph.tensor(self.node).shape
        return batch[0] if batch else 1, m, n, graph.tensor(self.left).shape[-1]


def as_linear(graph: RuleGraph, number: int) -> Linear | None:
    node = graph.nodes[number]
    if node.kind == "fixed" or any(graph.nodes[i].tensor is None for i in node.reads()):
        return None
    if node.op in ("aten.mm.default", "aten.bmm.default"):
        left, right = node.reads()
        return Linear(number, left, right)
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    if node.op not in _WITH_BIAS or varies(alpha, beta):
        return None
    # With alpha = 0, BLAS does not read the operands, so their NaNs do not spread.
    if isinstance(alpha, int | float) and isinstance(beta, int | float) and alpha:
        bias, left, right = node.reads()
        return Linear(number, left, right, bias if beta else None, alpha, beta)
    return None


def linears(graph: RuleGraph) -> list[Linear]:
    """The products that depend on data, and have elements."""
    found = (as_linear(graph, number) for number in graph.of_data())
    return [linear for linear in found if linear and 0 not in linear.sizes(graph)]


def reshapes(graph: RuleGraph, operand: int) -> list[int]:
    """The operand, and each node that it is a reshape of, the earliest last."""
    found = [operand]
    while graph.nodes[found[-1]].op in RESHAPES:
        found.append(graph.operand(found[-1]))
    return found
