"""`aten.convolution` in one form, for the rules that match it."""

import math

from msgspec import Struct

from kopt.graph.ir import Arg, Graph, Ref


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

    def channels(self, graph: Graph) -> tuple[int, int]:
        """Input and output channels of one group."""
        return graph.tensor(self.x).shape[1] // self.groups, graph.tensor(self.node).shape[1] // self.groups

    def flops(self, graph: Graph) -> int:
        c_in, c_out = self.channels(graph)
        terms = graph.tensor(self.x).numel * c_out if self.transposed else graph.tensor(self.node).numel * c_in
        return 2 * terms * self.taps


def as_convolution(graph: Graph, number: int) -> Convolution | None:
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
    steps, pads, gaps, extra = (_each(arg, len(kernel)) for arg in (stride, padding, dilation, output_padding))
    if len(graph.tensor(x.node).shape) != len(kernel) + 2 or not (steps and pads and gaps and extra):
        return None
    added = bias.node if isinstance(bias, Ref) else None
    return Convolution(number, x.node, weight.node, added, kernel, steps, pads, gaps, bool(transposed), extra, groups)


def _each(arg: Arg, rank: int) -> tuple[int, ...]:
    """ATen lets one value stand for every axis. Empty if the values are not plain integers."""
    values = arg if isinstance(arg, tuple) else (arg,)
    plain = tuple(value for value in values if isinstance(value, int))
    if len(plain) != len(values) or len(plain) not in (1, rank):
        return ()
    return plain * (rank // len(plain))
