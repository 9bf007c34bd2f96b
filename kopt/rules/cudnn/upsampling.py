"""Nearest upsampling by whole factors, folded into the convolution that follows it."""

import math
from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import Ref
from kopt.graph.open_sizes import varies
from kopt.rules import chains, emitter
from kopt.rules.conv import operands
from kopt.rules.convolution import Convolution, layers
from kopt.rules.cudnn.sweeps import keeps_shape, tile
from kopt.rules.draft import RETURN, Call, Draft
from kopt.rules.hardware import HOPPER_BYTES
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Argument, Either, Number, Op
from kopt.rules.pointwise import FLOATS, is_cast
from kopt.rules.shapes import power_of_two

_NAMED = ("aten.upsample_nearest2d.default", "aten._upsample_nearest_exact2d.default")
# As Dynamo spells the pixel that each place reads along one axis.
_PLACES = Op("add", Op("aten.arange.default", Argument("size")), Either(0.0, 0.5), keywords={})
_INDEX = Op("_to_copy", Op("mul", _PLACES, Number("scale")))
_LONGEST = 2**14  # side. Its places are exact in float32, and the pixels' numbers are 32-bit
_MOST_WEIGHTS, _MOST_TAPS = 2**26, 25  # offsets into the sums are 32-bit, and the taps are unrolled
# Rough figures for an H100, in microseconds. They decide only where the fold is made.
_FLOPS, _LAUNCH_US, _MARGIN = 650e6, 3, 1.5


class Upsampling(Struct, frozen=True):
    """`nodes` lead from `x` to the convolution's input. All but one of them only copy or cast."""

    x: int
    factors: tuple[int, ...]
    nodes: tuple[int, ...]


def upsampling(graph: RuleGraph, conv: Convolution) -> Upsampling | None:
    """What comes before this convolution, if the two are faster folded."""
    nodes, x = list[int](), conv.x
    while graph.only_user(x) is not None and (graph.nodes[x].name == "clone" or is_cast(graph, x)):
        nodes.insert(0, x)
        x = graph.operand(x)
    factors = _factors(graph, x) if graph.only_user(x) is not None else ()
    plain = conv.rank == 2 and not conv.transposed and {*conv.stride, *conv.dilation, conv.groups} == {1}
    if not plain or len(factors) != conv.rank or graph.tensor(conv.node).dtype not in FLOATS:
        return None
    if (
        not graph.environment.arch.startswith("sm_")
        or conv.taps > _MOST_TAPS
        or graph.tensor(conv.weight).numel > _MOST_WEIGHTS
    ):
        return None
    axes = zip(conv.kernel, conv.padding, factors, strict=True)
    if any((size - 1) % factor or not 0 <= padding < size for size, padding, factor in axes):
        return None
    nodes, x = [x, *nodes], graph.operand(x)
    if is_cast(graph, x) and graph.only_user(x) is not None:
        nodes, x = [x, *nodes], graph.operand(x)
    return Upsampling(x, factors, tuple(nodes)) if _can_win(graph, conv, graph.tensor(x).shape[2:], factors) else None


def upsampled(graph: RuleGraph) -> Iterator[Draft]:
    """For a graph whose inner values are channels-last."""
    for conv in layers(graph):
        if found := upsampling(graph, conv):
            after = chains.after(graph, [conv.node])
            if region := graph.region([*found.nodes, conv.node, *after * keeps_shape(graph, after, conv.node)]):
                yield _draft(region)


def _factors(graph: RuleGraph, number: int) -> tuple[int, ...]:
    """Empty unless the node repeats each pixel. Powers of two make the float32 arithmetic of its indices exact."""
    node = graph.nodes[number]
    if node.kind == "fixed" or node.op not in ("aten._unsafe_index.Tensor", *_NAMED):
        return ()
    small, large = graph.tensor(graph.operand(number)).shape[2:], graph.tensor(number).shape[2:]
    if not len(small) == len(large) == 2 or varies(small, large) or not all(small):
        return ()
    factors = tuple(after // before for before, after in zip(small, large, strict=True))
    for before, after, factor in zip(small, large, factors, strict=True):
        if after != before * factor or factor != power_of_two(factor) or after > _LONGEST:
            return ()
    if node.op in _NAMED:
        scales = zip(("scales_h", "scales_w"), factors, strict=True)
        return factors if all(node.kwargs.get(name, factor) == factor for name, factor in scales) else ()
    indices = node.args[1]
    if not isinstance(indices, tuple) or indices[:2] != (None, None) or len(indices) != 4:
        return ()
    for axis, index in enumerate(indices[2:]):
        if not isinstance(index, Ref) or graph.tensor(index.node).shape != (large[axis], 1)[: 2 - axis]:
            return ()
        match = _INDEX.at(graph, graph.base(index.node))
        if not match or match["size"] != large[axis] or match["scale"] * factors[axis] != 1:
            return ()
        if [graph.tensor(i).dtype for i in match.nodes] != ["float32"] * 3 + ["int64"]:
            return ()
    return factors


def _can_win(graph: RuleGraph, conv: Convolution, size: tuple[int, ...], factors: tuple[int, ...]) -> bool:
    """Whether the arithmetic that it saves outweighs a larger weight, which a live model makes in every call."""
    taps = [(length - 1) // factor + 1 for length, factor in zip(conv.kernel, factors, strict=True)]
    growth = math.prod(factors) * math.prod(taps) / conv.taps
    share = (
        growth
        * math.prod(n + t - 1 for n, t in zip(size, taps, strict=True))
        / math.prod(graph.tensor(conv.node).shape[2:])
    )
    if graph.environment.device != "cuda":
        return share < 1
    extra = graph.tensor(conv.weight).nbytes * (growth - 1) * (1 if graph.environment.frozen else 2)
    cost = extra / HOPPER_BYTES + _LAUNCH_US * (1 if graph.environment.frozen else 2)
    return conv.flops(graph) * (1 - share) / _FLOPS > _MARGIN * cost


def _draft(region: Region) -> Draft:
    (conv,) = layers(region)
    found = upsampling(region, conv)
    assert found is not None
    y, result, weight = region.tensor(conv.node), region.outputs[0], region.variable(conv.weight)
    hook = emitter.emit(region, "epilogue", [conv.node], result, (*y.shape[:2], math.prod(y.shape[2:])))
    draft = Draft(
        region,
        "upsampling folded in",
        kernels=["cudnn.kernels.upsampled"],
        hooks=[hook],
        configs=[tile(y.shape[1], 4)],
        beats_floor=True,
    )
    bias = operands.prepare(draft, region, conv, f"sums = summed_taps({weight}, {found.factors})", ["sums", weight])
    casts = (f".to(torch.{region.tensor(i).dtype})" for i in found.nodes if is_cast(region, i))
    x, geometry = (
        f"channels_last({region.variable(found.x)}{''.join(casts)})",
        (found.factors, conv.padding, y.shape[2:]),
    )
    arguments = [x, "sums", weight, bias, *geometry, hook.arguments, f"torch.{region.tensor(result).dtype}", "**config"]
    draft.run.append(Call("upsampled", arguments, RETURN))
    return draft
