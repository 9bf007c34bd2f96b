"""The runs of a region from which gate 2's references come."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from torch import Tensor

from kopt._torch.serving.tracing import autocast_off
from kopt.gates.numerics.float64 import Float64, widen
from kopt.graph.convert import allocate
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module

Compiled = Callable[..., Sequence[Tensor]]


class RegionRuns:
    """The region in eager mode, through Inductor, and in float64."""

    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self._graph, self._compiled = graph, compiled
        self._module = to_module(graph)
        for made, node in zip(self._module.graph.nodes, graph.nodes, strict=False):
            if node.tensor:
                made.meta["val"] = allocate(node.tensor, "meta")

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with autocast_off():
            return list(self._module(*inputs))

    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self._compiled(*inputs))

    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]:
        traced = (self._graph.tensor(i).shape for i in self._graph.inputs)
        pairs = zip(inputs, traced, strict=True)
        shares = (Fraction(x.numel(), math.prod(shape)) for x, shape in pairs if x.shape != shape)
        return Float64(self._module, promote, next(shares, Fraction(1)), leaky)(*inputs)

    def label(self, output: int) -> str:
        return f"output {output}"
