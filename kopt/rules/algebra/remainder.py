"""The smaller product or convolution that a rewrite leaves, handed to the rules that make those fast."""

import ast
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from kopt.bundle.parsing import parsed
from kopt.bundle.schema import Environment
from kopt.graph.ir import Arg, Graph, Node, Ref, Tensor
from kopt.graph.printing import statement, variable
from kopt.graph.regions import Cutter
from kopt.rules import source
from kopt.rules.proposal import Proposal, Rule


class Rewrite(Struct, frozen=True):
    """`y = op(x, weight, bias)` is `inner`, the last node of a graph of its own. The statements lie around it.

    `prepare` sets `weight`, `bias` where `inner` has one, and the variables `kept`. `before` sets `x`, and `after`
    returns the result. `x` and the weights have exactly the strides of `inner`'s inputs. `spoils` names the kernel
    file with which `after` puts NaN in `y`, if it does.
    """

    region: Graph
    summary: str
    prepare: Sequence[str]
    kept: Sequence[str]
    before: Sequence[str]
    inner: Graph
    after: Sequence[str]
    spoils: str | None

    @property
    def names(self) -> list[str]:
        return ["x", "weight", "bias"][: len(self.inner.inputs)]

    @property
    def uses_triton(self) -> bool:
        """Apart from `inner`."""
        return self.spoils == "spoil_triton"

    def plain(self) -> tuple[str, bool]:
        """The source in which ATen computes `inner`, and whether it uses Triton."""
        inner = self.inner
        body = [statement(inner, i) for i, node in enumerate(inner.nodes) if not node.is_input]
        body.append(f"return {variable(inner, inner.outputs[0])}")
        helper = source.function("remainder", [variable(inner, i) for i in inner.inputs], body)
        run = [*self.before, f"y = remainder({', '.join(self.names)})", *self.after]
        parts = [helper, *source.entry_points(self.region, self.prepare, self._prepared(), run)]
        return self._module(parts), self.uses_triton

    def delegated(self, rules: Iterable[Rule], environment: Environment) -> Iterator[tuple[str, Proposal]]:
        """For each rule that can replace `inner`, a source built on its first proposal, and that proposal."""
        for rule in rules:
            for found in rule(Cutter(self.inner), environment):
                if found.site.outputs == self.inner.outputs and sorted(found.site.inputs) == list(self.inner.inputs):
                    yield self._around(found), found
                    break

    def _around(self, found: Proposal) -> str:
        lines, weights = found.source.splitlines(), ", ".join(self.names[i] for i in found.site.inputs[1:])
        for node in parsed(found.source).body:
            if isinstance(node, ast.FunctionDef) and node.name in ("prepare", "run"):
                lines[node.lineno - 1] = lines[node.lineno - 1].replace("def ", "def remainder_", 1)
                weights = f"*as_tuple(remainder_prepare({weights}))" if node.name == "prepare" else weights
        prepare = [*self.prepare, f"return ({', '.join([*self.kept, weights])},)"]
        run = [*self.before, "y = remainder_run(x, *prepared, **config)", *self.after]
        parts = [
            "\n".join(lines),
            source.function("as_tuple", ["x"], ["return x if isinstance(x, (list, tuple)) else (x,)"]),
            source.function("prepare", source.inputs(self.region, "weight"), prepare),
            source.function("run", [*source.inputs(self.region, "data"), *self.kept, "*prepared", "**config"], run),
        ]
        return self._module(parts)

    def _prepared(self) -> list[str]:
        return [*self.kept, *self.names[1:]]

    def _module(self, parts: list[str]) -> str:
        return source.module(
            f"The {self.summary}.", parts, ["folding", "layout", "signs", *filter(None, [self.spoils])]
        )


def dense(shape: Sequence[int], dtype: str, device: str, channels_last: bool = False) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [math.prod(shape[j] for j in order[order.index(i) + 1 :]) for i in range(len(shape))]
    return Tensor(tuple(shape), tuple(strides), dtype, device)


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
    """The statement that returns `y`. The first size is left open, since it is usually the batch."""
    shape = (-1, *result.shape[1:]) if result.shape else ()
    return f"return y.to(torch.{result.dtype}).reshape({shape})"


def _inputs(x: Tensor, weight: Tensor, bias: int | None) -> list[Node]:
    weights = [weight] if bias is None else [weight, dense((bias,), x.dtype, x.device)]
    return [Node("input", "data", x), *(Node("input", "weight", tensor) for tensor in weights)]
