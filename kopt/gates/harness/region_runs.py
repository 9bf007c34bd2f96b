"""The runs of a region from which gate 2's references come."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from torch import Tensor

from kopt._torch.serving.tracing import autocast_off
from kopt.gates.numerics.float64 import Float64, widen
from kopt.graph import tensors
from kopt.graph.convert import allocate
from kopt.graph.eager import eagerly
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module

Compiled = Callable[..., Sequence[Tensor]]


class RegionRuns:
    """The region in eager mode, through Inductor, and in float64.

    No run changes the inputs that it is given. The new values of those that the region writes are its last outputs.
    """

    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self._graph, self._compiled, pure = graph, compiled, graph.without_writes()
        self._module = to_module(pure)
        for made, node in zip(self._module.graph.nodes, pure.nodes, strict=False):
            if node.tensor:
                made.meta["val"] = allocate(node.tensor, "meta")
        self._eager = eagerly(self._module)

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with autocast_off():
            return list(self._eager(*inputs))

    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.through(self._compiled, inputs)

    def through(self, compiled: Compiled, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Any compiled form of the region. What it writes is judged as it lies in memory, whatever it returns."""
        written, given = self._graph.written, own_copies(self._graph, inputs)
        outputs = list(compiled(*given))
        return [*outputs[: len(self._graph.results)], *(given[i] for i in written)] if written else outputs

    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]:
        traced = (self._graph.tensor(i).shape for i in self._graph.inputs)
        pairs = zip(inputs, traced, strict=True)
        shares = (Fraction(x.numel(), math.prod(shape)) for x, shape in pairs if x.shape != shape)
        return Float64(self._module, promote, next(shares, Fraction(1)), leaky)(*inputs)

    def label(self, output: int) -> str:
        number = self._graph.outputs[output]
        return f"input {number}, which it writes," if number in self._graph.written else f"output {output}"


def own_copies(region: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, with copies of those that the region writes."""
    written = region.written
    return [tensors.copy(x) if i in written else x for i, x in enumerate(inputs)]
