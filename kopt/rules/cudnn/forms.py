"""One convolution as library calls, in the form that suits the library."""

import math
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution
from kopt.rules.cudnn.folding import Layer
from kopt.rules.cudnn.stretches import is_channels_last
from kopt.rules.draft import Code
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import is_cast

# With so few input channels, a tap fills a fraction of a tensor-core step.
_FEW_CHANNELS = 4
_LEAST_WIDTH = 5

Form = Literal["direct", "flipped", "phases", "windows"]


@dataclass
class Piece(Code):
    """Code for `nodes`, whose last is its result. `run` uses the nodes `reads`, and `prepare` the nodes `needs`.

    A `lazy` result ends in pointwise ops, which Inductor computes wherever they are read.
    """

    nodes: tuple[int, ...]
    reads: tuple[int, ...]
    needs: tuple[int | None, ...] = ()
    lazy: bool = False


def form_of(graph: RuleGraph, conv: Convolution, phases: bool) -> Form:
    if not conv.transposed:
        return "windows" if _unfolded_axes(graph, conv) else "direct"
    if set(conv.stride) == {1}:
        return "flipped" if min(_flipped(conv).padding) >= 0 and not any(conv.output_padding) else "direct"
    overlapping = conv.kernel != conv.stride and all(k >= s for k, s in zip(conv.kernel, conv.stride, strict=True))
    # cuDNN's heuristics go astray on these. Its dense 2-D kernels are near their floor.
    doubtful = conv.rank == 3 or conv.groups > 1
    # Each phase's padding follows from the input's size.
    plain = set(conv.dilation) == {1} and not conv.spatial_varies(graph)
    return "phases" if phases and doubtful and overlapping and plain else "direct"


def can_fuse(graph: RuleGraph, conv: Convolution, form: Form) -> bool:
    """Whether cuDNN has tensor-core kernels with a bias and a ReLU for it. Its float32 ones turn NaN into 0."""
    if graph.tensor(conv.node).dtype == "float32":
        return False
    dense = conv.rank == 2 and conv.groups == 1 and (form == "flipped" or not conv.transposed)
    multiple = alignment(graph, conv)
    return dense and multiple > 1 and conv.channels(graph)[1] % multiple == 0


def has_one_tap(conv: Convolution) -> bool:
    """Whether it is a plain product of each pixel with the weight, group by group."""
    return {*conv.kernel, *conv.stride} == {1} and not any(conv.padding) and not conv.transposed


def library_piece(graph: Region, layer: Layer, form: Form, launches: WeightLaunches | None) -> Piece:
    """`launches` is None where Triton cannot run, and there nothing is folded."""
    conv, result = layer.conv, layer.nodes[-1]
    c_in, axes = conv.channels(graph)[0], _unfolded_axes(graph, conv)
    multiple = alignment(graph, conv) if conv.groups == 1 else 1
    weight = _weight(graph, layer, launches, form != "direct" or (not conv.transposed and c_in % multiple > 0))
    bias = f"bias{result}" if (made := _bias(graph, layer, launches)) else None
    prepare = [f"{bias} = {made}"] if made else []
    x, ending, names = graph.variable(conv.x), "", [f"weight{result}"]
    if conv.rank == 1:  # the library has no channels-last layout of one axis
        x, weight, ending, conv = f"{x}.unsqueeze(2)", f"{weight}.unsqueeze(2)", ".squeeze(2)", _lifted(conv)
    if form == "flipped":
        weight, conv = f"{weight}.flip({list(range(2, 2 + conv.rank))})", _flipped(conv)
    if not conv.transposed and (axes or c_in % multiple):
        x, weight, conv = _as_windows(x, weight, conv, axes, c_in, multiple)
    x = f"channels_last({x})"
    if form == "phases":
        names = [f"weight{result}_{phase}" for phase in range(math.prod(conv.stride))]
        prepare.append(f"{', '.join(names)} = phase_weights({weight}, {conv.stride}, {conv.padding})")
        geometry = f"{conv.kernel}, {conv.stride}, {conv.padding}, {conv.output_padding}, {conv.groups}"
        call = f"by_phases({x}, [{', '.join(names)}], {bias}, {geometry})"
    else:
        prepare.append(f"{names[0]} = laid_out({weight})")
        call = _call(graph, structs.replace(layer, conv=conv), f"{x}, {names[0]}", bias)
    return Piece(
        layer.nodes,
        (conv.x, *([] if layer.residual is None else [layer.residual])),
        (conv.weight, conv.bias),
        prepare=[*prepare],
        prepared=[*names, *([] if bias is None else [bias])],
        run=[f"{graph.variable(result)} = {call}{ending}"],
    )


def _call(graph: Region, layer: Layer, operands: str, bias: str | None) -> str:
    conv = layer.conv
    geometry = f"{conv.stride}, {conv.padding}, {conv.dilation}"
    if layer.residual is not None:
        residual = f"channels_last({graph.variable(layer.residual)})"
        return f"torch.cudnn_convolution_add_relu({operands}, {residual}, 1, {bias}, {geometry}, 1)"
    if layer.relu:
        return f"torch.cudnn_convolution_relu({operands}, {bias}, {geometry}, 1)"
    precision = graph.environment.precision
    as_precise = graph.tensor(conv.node).dtype != "float32" or precision["matmul"] == precision["conv"]
    if has_one_tap(conv) and conv.groups == 1 and as_precise and precision.get("fp16_accumulation") != "on":
        return f"product({operands}, {bias})"
    return f"torch.convolution({operands}, {bias}, {geometry}, {conv.transposed}, {conv.output_padding}, {conv.groups})"


def _weight(graph: Region, layer: Layer, launches: WeightLaunches | None, restated: bool) -> str:
    """If it is to be `restated`, with its output channels first. ATen copies it then, and else a shared launch does."""
    conv, tensor = layer.conv, graph.tensor(layer.conv.weight)
    scaled, weight = any(fold.scales for fold in layer.folds), graph.variable(conv.weight)
    swap = scaled and conv.transposed  # which then has one group
    if launches and (scaled or (not restated and (is_cast(graph, conv.weight) or not is_channels_last(tensor)))):
        made = launches.weight(conv.weight, (0, 2, 1), tensor.dtype, layer.folds, swap)
        weight = f"{made}[0].unflatten(1, {conv.kernel}).movedim(-1, 1)"
    return f"swapped({weight}, {conv.groups})" if conv.transposed and restated and not swap else weight


def _bias(graph: Region, layer: Layer, launches: WeightLaunches | None) -> str | None:
    conv, y = layer.conv, graph.tensor(layer.conv.node)
    if layer.lends_bias:
        return None
    # Without a bias, a fused call makes one of zeros every time.
    if launches and (layer.folds or layer.lender or (layer.relu and conv.bias is None)):
        chains = [layer.shift, *([layer.lender.shift] if layer.lender else [])]
        return f"{launches.vectors(conv.weight, y.shape[1], y.dtype, chains)}[0]"
    return None if conv.bias is None else f"{graph.variable(conv.bias)}.contiguous()"


def alignment(graph: RuleGraph, conv: Convolution) -> int:
    """The channels in 16 bytes, of which tensor cores need a multiple; 1 where they do not apply."""
    if graph.environment.device != "cuda":
        return 1
    if graph.tensor(conv.node).dtype != "float32":
        return 8
    # cuDNN runs these in full float32 even where TF32 is allowed, and the gates then ask for that accuracy.
    exact = conv.rank == 3 and not conv.transposed and conv.channels(graph)[0] < _FEW_CHANNELS
    return 4 if graph.environment.precision["conv"] == "tf32" and not exact else 1


def _unfolded_axes(graph: RuleGraph, conv: Convolution) -> int:
    """How many of the last axes have their windows moved into the channels."""
    few = conv.groups == 1 and conv.channels(graph)[0] <= _FEW_CHANNELS and alignment(graph, conv) > 1
    if conv.transposed or not few or set(conv.dilation) != {1} or conv.taps == 1:
        return 0
    return conv.rank if conv.kernel == conv.stride else int(conv.kernel[-1] >= _LEAST_WIDTH)


def _as_windows(
    x: str, weight: str, conv: Convolution, axes: int, c_in: int, multiple: int
) -> tuple[str, str, Convolution]:
    kept = conv.rank - axes
    taps = conv.kernel[kept:]
    channels = -(-c_in * math.prod(taps) // multiple) * multiple
    rest = structs.replace(
        conv,
        kernel=conv.kernel[:kept] + (1,) * axes,
        stride=conv.stride[:kept] + (1,) * axes,
        padding=conv.padding[:kept] + (0,) * axes,
    )
    x = f"windows({x}, {taps}, {conv.stride[kept:]}, {conv.padding[kept:]}, {channels})"
    return x, f"windows({weight}, {taps}, {taps}, (), {channels})", rest


def _flipped(conv: Convolution) -> Convolution:
    """The forward convolution that equals a transposed one of stride 1, given its taps in reverse."""
    padding = tuple(d * (k - 1) - p for k, p, d in zip(conv.kernel, conv.padding, conv.dilation, strict=True))
    return structs.replace(conv, transposed=False, padding=padding)


def _lifted(conv: Convolution) -> Convolution:
    return structs.replace(
        conv,
        kernel=(1, *conv.kernel),
        stride=(1, *conv.stride),
        padding=(0, *conv.padding),
        dilation=(1, *conv.dilation),
        output_padding=(0, *conv.output_padding),
    )
