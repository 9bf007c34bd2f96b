"""Convolutions too thin for tensor cores as plain multiply-adds, with the pointwise chain that follows."""

import math
from collections.abc import Iterator, Sequence

from kopt.rules import chains, emitter
from kopt.rules.conv import operands
from kopt.rules.conv.operands import channels_last, in_3d
from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution
from kopt.rules.draft import Call, Draft, Role
from kopt.rules.hardware import tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import any_first

_TALLEST = 32  # the kernel's height is unrolled
_FEWEST_OUTPUTS = 2**17  # below this, any kernel takes the time of its launch


def depthwise_conv(graph: RuleGraph) -> Iterator[Draft]:
    for conv in operands.convolutions(graph):
        thin = operands.is_depthwise(graph, conv) or operands.is_narrow(graph, conv)
        large = graph.environment.device != "cuda" or graph.tensor(conv.node).numel >= _FEWEST_OUTPUTS
        if not (thin and large and in_3d(conv.kernel)[1] <= _TALLEST):
            continue
        cropped = [conv.node, *operands.crops(graph, conv)]
        chain = chains.after(graph, cropped[-1:])
        if region := (graph.region([*cropped, *chain]) if chain else None) or graph.region([conv.node]):
            yield _draft(region)


def shared_weight(conv: Convolution, launches: WeightLaunches) -> str:
    """What a stretch gives the kernel in place of its first prepared tensor."""
    return f"{launches.weight(conv.weight, (1, 2, 0), 'float32')}.flatten(0, 2).T"


def configs(height: int, last: bool) -> list[dict[str, int]]:
    """Each gives a thread one column, or with channels last a vector of channels."""

    def rows(most: int) -> int:
        return math.ceil(height / math.ceil(height / most))

    chosen = [(rows(8), 512, 4), (rows(4), 512, 4)] if last else [(rows(8), 256, 8), (rows(16), 128, 4)]
    if height == 1:
        chosen = [(1, 1024, 4), (1, 512, 4)]
    return tilings("ROWS BLOCK WARPS", *chosen)


def _draft(region: Region) -> Draft:
    conv = operands.only_convolution(region)
    start = [conv.node, *operands.crops(region, conv)][-1]
    y, result = region.tensor(start), region.tensor(region.outputs[0])
    narrow = operands.is_narrow(region, conv)
    last = channels_last(result if narrow else region.tensor(conv.x)) and (result.shape == y.shape or not narrow)
    # Several input channels become the depth of one, which the kernel spans.
    depth = region.tensor(conv.x).shape[1] if narrow else 1
    # Loads are shared along the height, so that is where a sequence goes unless it is the contiguous axis.
    upright = conv.rank == 1 and last and conv.taps <= _TALLEST

    def spatial(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
        return (fill, values[0], fill) if upright else in_3d(values, fill)

    kernel, outs = spatial(conv.kernel), spatial(y.shape[2:])
    kernel = (depth * kernel[0], *kernel[1:])
    axes = tuple(zip(kernel, spatial(conv.stride), spatial(conv.padding, 0), spatial(conv.dilation), outs, strict=True))
    hook = emitter.emit(region, "epilogue", [start], region.outputs[0], (*y.shape[:2], math.prod(outs)))
    draft = Draft(
        region,
        f"{operands.describe(region, conv)} in one kernel",
        kernels=["conv.kernels.depthwise"],
        hooks=[hook],
        configs=configs(outs[1], last),
        spatial_varies=conv.spatial_varies(region),
        role=Role.LAYER,
    )
    weight = f"weight = depthwise_weight({region.variable(conv.weight)}, {last})"
    bias = operands.prepare(draft, region, conv, weight, ["weight"])
    x = f"{region.variable(conv.x)}[:, :, {'None, :, None' if upright else 'None, ' * (3 - conv.rank) + '...'}]"
    x += ".transpose(1, 2)" * (depth > 1)
    draft.run += [
        Call("depthwise", [x, "weight", bias, hook.arguments, axes, f"torch.{result.dtype}", last, "**config"], "y"),
        f"return y.reshape{any_first(result.shape)}",
    ]
    return draft
