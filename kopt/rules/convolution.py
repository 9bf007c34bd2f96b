"""`aten.convolution` in one form, for the rules that match it."""

import math

from msgspec import Struct

from kopt.graph.ir import Ref
from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import per_axis


class Convolution(Struct, frozen=True):
    """node = convolution(x, weight) + bias, by node number. Each tuple has one entry for each spatial axis.

    The weight is [C_out, C_in / groups, *kernel], or if transposed [C_in, C_out / groups, *kernel].
    """

    node: int
    x: int
    weight: int
    bias: int | None
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def channels(self, graph: RuleGraph) -> tuple[int, int]:
        """Input and output channels of one group."""
        return graph.tensor(self.x).shape[1] // self.groups, graph.tensor(self.node).shape[1] // self.groups

    def spatial_varies(self, graph: RuleGraph) -> bool:
        """Whether more of its input than the batch varies across a range."""
        x = graph.tensor(self.x)
        return varies(x.shape[1:], x.stride[1:])

    def flops(self, graph: RuleGraph) -> int:
        c_in, c_out = self.channels(graph)
        terms = graph.tensor(self.x).numel * c_out if self.transposed else graph.tensor(self.node).numel * c_in
        return 2 * terms * self.taps


def as_convolution(graph: RuleGraph, number: int) -> Convolution | None:
    """None for any other op, and for a convolution with no batch axis or no elements."""
    node = graph.nodes[number]
    if node.op != "aten.convolution.default" or node.kind == "fixed":
        return None
    tensors = [graph.nodes[i].tensor for i in (number, *node.reads())]
    if any(x is None or not x.numel for x in tensors):
        return None
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = node.args
    if not (isinstance(x, Ref) and isinstance(weight, Ref) and isinstance(groups, int)):
        return None
    kernel = graph.tensor(weight.node).shape[2:]
    steps, pads, gaps, extra = (per_axis(arg, len(kernel)) for arg in (stride, padding, dilation, output_padding))
    if len(graph.tensor(x.node).shape) != len(kernel) + 2 or varies(steps, pads, gaps, extra, groups):
        return None
    added = bias.node if isinstance(bias, Ref) else None
    return Convolution(number, x.node, weight.node, added, kernel, steps, pads, gaps, bool(transposed), extra, groups)


def layers(graph: RuleGraph) -> list[Convolution]:
    """The convolutions of data with weights."""
    found = (as_convolution(graph, number) for number in graph.of_data())
    return [conv for conv in found if conv and graph.are_weights(conv.weight, conv.bias)]
