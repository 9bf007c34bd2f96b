"""Sums of products with weights, read so that the steps of a loop can be compared."""

from collections.abc import Iterable

from msgspec import Struct

from kopt.graph.ir import Ref
from kopt.rules.linear import as_linear
from kopt.rules.matching import RuleGraph

_MOST_TERMS = 8  # it bounds the work at each node


class Sum(Struct, frozen=True):
    """A matrix that is the sum of each `(rows, weight)` product and each bias, computed by `nodes`."""

    products: tuple[tuple[int, int], ...]
    biases: tuple[int, ...]
    nodes: tuple[int, ...]


class Sums:
    """Reads one graph's sums. A trace repeats a weight's transpose at every step, so nodes are compared by value."""

    def __init__(self, graph: RuleGraph) -> None:
        self._graph = graph
        self._weights: dict[int, int] = {}
        firsts: dict[object, int] = {}
        for number in sorted(graph.weight_only):
            node = self._graph.nodes[number]
            key = number if node.is_input else (node.op, self._spelled((node.args, tuple(node.kwargs.items()))))
            self._weights[number] = firsts.setdefault(key, number)

    def at(self, number: int) -> Sum | None:
        graph, result = self._graph, self._graph.nodes[number].tensor
        if result is None or len(result.shape) != 2:
            return None
        products, biases, nodes, todo = [], [], [], [number]
        for _ in range(_MOST_TERMS):
            node = graph.nodes[term := todo.pop()]
            if node.tensor is None or node.tensor.dtype != result.dtype:
                return None
            whole = node.tensor.shape == result.shape
            # These come before biases, since what is made of a first state of zeros depends on weights alone too.
            if whole and (linear := as_linear(graph, term)):
                if (linear.alpha, linear.beta) != (1, 1) or linear.right not in self._weights:
                    return None
                products.append((linear.left, linear.right))
                todo += [] if linear.bias is None else [linear.bias]
                nodes.append(term)
            elif whole and node.op == "aten.add.Tensor" and not node.kwargs and len(list(node.reads())) == 2:
                todo += node.reads()
                nodes.append(term)
            elif term in self._weights and node.tensor.shape in (result.shape[1:], (1, result.shape[1])):
                biases.append(term)
            else:
                return None
            if not todo:
                return Sum(tuple(products), tuple(biases), tuple(nodes))
        return None

    def values(self, weights: Iterable[int]) -> tuple[int, ...]:
        """Equal for weight-only nodes that are computed in the same way from the same weights."""
        return tuple(self._weights[i] for i in weights)

    def _spelled(self, arg: object) -> object:
        """Numbers are text, because 1 == 1.0 and 0.0 == -0.0."""
        if isinstance(arg, tuple):
            return tuple(map(self._spelled, arg))
        return self._weights[arg.node] if isinstance(arg, Ref) else repr(arg)
