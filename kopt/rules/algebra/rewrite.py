"""The smaller product or convolution that a rewrite leaves, handed to the rules that make those fast."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from kopt.graph.ir import Arg, Graph, Node, Ref, Tensor
from kopt.rules.draft import Draft, Rule
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import any_first, dense

KERNELS = ("algebra.kernels.folding", "kernels.layout", "algebra.kernels.signs")
_WEIGHTS = {1: "weight", 2: "bias"}  # by their numbers in `inner`


class Rewrite(Struct, frozen=True):
    """A draft that stops short of `y = op(x, weight, bias)`, which is the graph `inner`. `after` returns the result.

    Its `prepare` sets `weight`, and `bias` if `inner` has one. Its `run` sets `x`. These have exactly the strides of
    `inner`'s inputs.
    """

    start: Draft
    inner: Graph
    after: Sequence[str]

    def parts(self, rules: Iterable[Rule]) -> Iterator[Draft]:
        """Each rule's first draft for the whole of `inner`."""
        graph = self._graph()
        for rule in filter(graph.allows, rules):
            for part in rule(graph):
                if part.region.site.outputs == graph.outputs and len(part.region.inputs) == len(graph.inputs):
                    yield part
                    break

    def plain(self) -> Draft:
        """The draft in which ATen computes `inner`."""
        region = self._graph().region(self.inner.outputs)
        assert region is not None
        result = f"return {region.variables(region.outputs)}"
        return self.around(Draft(region, "the op that is left", run=[region.replay(region.outputs), result]))

    def around(self, part: Draft) -> Draft:
        """The draft in which this one computes `inner`. It takes over that one's configs and variant."""
        draft = dataclasses.replace(
            self.start, prepare=[], prepared=[], run=[], configs=part.configs, variant=part.variant
        )
        draft.add(self.start, part.nested(["x"], [_WEIGHTS[i] for i in part.region.site.inputs[1:]], "y", "config"))
        draft.run += self.after
        return draft

    def _graph(self) -> RuleGraph:
        return self.start.region.derived(self.inner)


def convolution(x: Tensor, weight: Tensor, biased: bool, settings: tuple[Arg, ...], result: Tensor) -> Graph:
    inputs = _inputs(x, weight, result.shape[1] if biased else None)
    node = Node("aten.convolution.default", "compute", result, (Ref(0), Ref(1), Ref(2) if biased else None, *settings))
    return Graph((*inputs, node), (len(inputs),))


def linear(x: Tensor, columns: int, biased: bool) -> Graph:
    """As `nn.Linear` traces."""
    rows, k = x.shape
    inputs = _inputs(x, dense((columns, k), x.dtype, x.device), columns if biased else None)
    turned = Node("aten.t.default", "view", Tensor((k, columns), (1, k), x.dtype, x.device), (Ref(1),))
    op, args = ("addmm", (Ref(2), Ref(0), Ref(3))) if biased else ("mm", (Ref(0), Ref(2)))
    node = Node(f"aten.{op}.default", "compute", dense((rows, columns), x.dtype, x.device), args)
    return Graph((*inputs, turned, node), (len(inputs) + 1,))


def reshaped_to(result: Tensor) -> str:
    """The statement that returns `y`."""
    return f"return y.to(torch.{result.dtype}).reshape({any_first(result.shape)})"


def _inputs(x: Tensor, weight: Tensor, bias: int | None) -> list[Node]:
    weights = [weight] if bias is None else [weight, dense((bias,), x.dtype, x.device)]
    return [Node("input", "data", x), *(Node("input", "weight", tensor) for tensor in weights)]
