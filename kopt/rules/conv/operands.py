"""What the convolution rules ask of the operands, and how they prepare them."""

from collections.abc import Iterator, Sequence

from kopt.graph.ir import Tensor
from kopt.graph.open_sizes import varies
from kopt.rules.convolution import Convolution, layers
from kopt.rules.draft import Code, Statement
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS

# Offsets within one sample are 32-bit, and tiles run past its end. Those between samples are 64-bit.
MOST_IN_SAMPLE = 2**30
_SHORT_SUM, _FEW_INPUTS, _FEW_OUTPUTS = 32, 4, 8
_LONGEST_SHORT_FILTER = 7


def convolutions(graph: RuleGraph) -> Iterator[Convolution]:
    """Those of data with weights, in a type and size that the kernels take."""
    for conv in layers(graph):
        x, weight, y = (graph.tensor(i) for i in (conv.x, conv.weight, conv.node))
        span = sum(size * step for size, step in zip(x.shape[1:], x.stride[1:], strict=True))
        fits = conv.rank <= 3 and min(conv.padding) >= 0 and max(span, y.numel // y.shape[0]) < MOST_IN_SAMPLE
        if fits and x.dtype == weight.dtype == y.dtype and x.dtype in FLOATS:
            yield conv


def only_convolution(region: Region) -> Convolution:
    """The one that reads data. Another may make its weight."""
    (conv,) = convolutions(region)
    return conv


def prepare(code: Code, region: Region, conv: Convolution, weights: Statement, names: Sequence[str]) -> str:
    """Adds the statement that makes the weights `names`, and any bias. Gives what `run` is to pass as the bias."""
    code.prepare += [region.replay([conv.weight, conv.bias]), weights]
    code.prepared += names
    if conv.bias is None:
        return "None"
    code.keep("bias", f"{region.variable(conv.bias)}.contiguous()")
    return "bias"


def is_depthwise(graph: RuleGraph, conv: Convolution) -> bool:
    return conv.groups > 1 and conv.channels(graph)[0] == 1 and not conv.transposed


def is_narrow(graph: RuleGraph, conv: Convolution) -> bool:
    """Whether a tensor core's smallest tile would be mostly padding, as in the first layer of a small network."""
    c_in, c_out = conv.channels(graph)
    plain = conv.groups == 1 and not conv.transposed and (conv.rank < 3 or c_in == 1)
    return plain and c_in * conv.taps <= _SHORT_SUM and c_in <= _FEW_INPUTS and c_out <= _FEW_OUTPUTS


def has_long_groups(conv: Convolution) -> bool:
    """Whether it has groups and a long filter, for which cuDNN may have no kernel that fills the tensor cores."""
    return conv.groups > 1 and max(conv.kernel) > _LONGEST_SHORT_FILTER


def crops(graph: RuleGraph, conv: Convolution) -> list[int]:
    """The slices that keep only its first outputs, as after causal padding. A kernel just computes no others."""
    found, y = [conv.node], graph.tensor(conv.node)
    while (user := graph.only_user(found[-1])) is not None and graph.nodes[user].op == "aten.slice.Tensor":
        options, kept = graph.nodes[user].kwargs, graph.tensor(user)
        from_first = options.get("start") in (None, 0) and "step" not in options and kept.shape[:2] == y.shape[:2]
        if not (from_first and kept.numel) or (varies(kept.shape[2:]) and not conv.spatial_varies(graph)):
            break
        found.append(user)
    return found[1:]


def channels_last(tensor: Tensor) -> bool:
    return len(tensor.shape) > 2 and tensor.shape[1] > 1 and tensor.stride[1] == 1 and max(tensor.shape[2:]) > 1


def in_3d(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    return (*[fill] * (3 - len(values)), *values)


def describe(graph: RuleGraph, conv: Convolution) -> str:
    channels = f"{graph.tensor(conv.x).shape[1]} to {graph.tensor(conv.node).shape[1]} channels"
    kind = "transposed " if conv.transposed else "depthwise " if is_depthwise(graph, conv) else ""
    return f"{'x'.join(map(str, conv.kernel))} {kind}convolution of {channels}"
