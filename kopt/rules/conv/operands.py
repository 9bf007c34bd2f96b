"""What both convolution rules ask of the operands, and how they name them in a source."""

from collections.abc import Iterator, Sequence

from kopt.graph.ir import Graph, Tensor
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter
from kopt.rules import source
from kopt.rules.convolution import Convolution, as_convolution
from kopt.rules.formulas import FLOATS

# Offsets within one sample are 32-bit, and tiles run past its end. Those between samples are 64-bit.
MOST_IN_SAMPLE = 2**30
_SHORT_SUM, _FEW_INPUTS, _FEW_OUTPUTS = 32, 4, 8


def convolutions(cutter: Cutter) -> Iterator[Convolution]:
    """Those of data with weights, in a type and size that the kernels take."""
    graph = cutter.graph
    for number in range(len(graph.nodes)):
        conv = as_convolution(graph, number)
        if conv is None or number in cutter.weight_only or conv.rank > 3 or min(conv.padding) < 0:
            continue
        if not cutter.weight_only.issuperset(parameters(conv)):
            continue
        x, weight, y = (graph.tensor(i) for i in (conv.x, conv.weight, number))
        span = sum(size * step for size, step in zip(x.shape[1:], x.stride[1:], strict=True))
        fits = max(span, y.numel // y.shape[0]) < MOST_IN_SAMPLE
        if fits and x.dtype == weight.dtype == y.dtype and x.dtype in FLOATS:
            yield conv


def only_convolution(region: Graph) -> Convolution:
    """The one that reads data. Another may make its weight."""
    (conv,) = convolutions(Cutter(region))
    return conv


def parameters(conv: Convolution) -> list[int]:
    return [conv.weight] if conv.bias is None else [conv.weight, conv.bias]


def preparing(region: Graph, conv: Convolution, names: Sequence[str], call: str) -> tuple[list[str], list[str], str]:
    """The statements of `prepare`, in which `call` gives the weights `names`; all that it returns; and the bias."""
    lines = [*source.replay(region, parameters(conv)), f"{', '.join(names)} = {call}"]
    if conv.bias is None:
        return lines, list(names), "None"
    return [*lines, f"bias = {variable(region, conv.bias)}.contiguous()"], [*names, "bias"], "bias"


def is_depthwise(graph: Graph, conv: Convolution) -> bool:
    return conv.groups > 1 and conv.channels(graph)[0] == 1 and not conv.transposed


def is_narrow(graph: Graph, conv: Convolution) -> bool:
    """Whether a tensor core's smallest tile would be mostly padding, as in the first layer of a small network."""
    c_in, c_out = conv.channels(graph)
    plain = conv.groups == 1 and not conv.transposed and (conv.rank < 3 or c_in == 1)
    return plain and c_in * conv.taps <= _SHORT_SUM and c_in <= _FEW_INPUTS and c_out <= _FEW_OUTPUTS


def channels_last(tensor: Tensor) -> bool:
    return len(tensor.shape) > 2 and tensor.shape[1] > 1 and tensor.stride[1] == 1 and max(tensor.shape[2:]) > 1


def in_3d(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    return (*[fill] * (3 - len(values)), *values)


def describe(graph: Graph, conv: Convolution) -> str:
    channels = f"{graph.tensor(conv.x).shape[1]} to {graph.tensor(conv.node).shape[1]} channels"
    kind = "transposed " if conv.transposed else "depthwise " if is_depthwise(graph, conv) else ""
    return f"{'x'.join(map(str, conv.kernel))} {kind}convolution of {channels}"
