"""A 1x1 convolution inside a stretch as a Triton product, for the epilogues and groups that the libraries lack."""

import math
from collections.abc import Iterator

from kopt.graph.ir import Ref
from kopt.rules import chains, emitter
from kopt.rules.conv import operands
from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution, as_convolution, layers
from kopt.rules.cudnn.forms import alignment, has_one_tap
from kopt.rules.draft import RETURN, Call, Draft
from kopt.rules.hardware import HOPPER_BYTES, Gpu
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Match, Op, Value, Weight
from kopt.rules.shapes import power_of_two

# Rough rates of an H100, per microsecond, for 16-bit types. They decide only which kernel a layer gets.
_OUR_FLOPS, _LIBRARY_FLOPS, _LAUNCH_US = 400e6, 650e6, 2
_LEAST_GROUP = 8  # channels, of the 16 that the smallest tile has
_WIDE_GROUP = 128  # from here on, a group fills the larger tiles of cuDNN and `gemm_conv`
_MOST_SIZE = 2**30  # pixel numbers and offsets into the weight are 32-bit
_MOST_GATED = 512  # output channels. Each tile of them applies the gate again

_GATED = Op("aten.mul.Tensor", Value("x"), Value("gate"), commutative=True, private=True)
# A residual that is another layer's result, with the bias that the library would add in a pass of its own.
_BIASED = Op("aten.add.Tensor", Op("convolution", Value(), Value(), None), Weight(), private=True)


def one_tap(graph: RuleGraph) -> Iterator[Draft]:
    """For a graph whose inner values are channels-last. Alone, it would lose to the copies at its edges.

    In float32 it is not whole without `shared_weight`.
    """
    for conv in layers(graph) if graph.gpu.arch >= 80 else ():
        if not has_one_tap(conv) or alignment(graph, conv) == 1:
            continue
        after = [conv.node, *chains.after(graph, [conv.node])]
        same_shape = graph.tensor(after[-1]).shape == graph.tensor(conv.node).shape
        biased = (match.root for i in after[1:] for x in graph.nodes[i].reads() if (match := _BIASED.at(graph, x)))
        nodes = {*after, *biased, *[conv.x] * bool(_gated(graph, conv))}
        if same_shape and _can_win(graph, conv, len(nodes) > 1) and (region := graph.region(nodes)):
            yield _draft(region, region.inner(conv.node))


def shared_weight(conv: Convolution, launches: WeightLaunches) -> str | None:
    """What a stretch gives the kernel in place of its first prepared tensor: float32 weights, rounded to TF32."""
    region = launches.region
    if region.tensor(conv.x).dtype != "float32":
        return None
    return f"{launches.weight(conv.weight, (0, 1, 2), 'float32', tf32_parts=1 + _is_exact(region, conv))}.squeeze(3)"


def _gated(graph: RuleGraph, conv: Convolution) -> Match | None:
    """The scaling of its input by a gate for each sample and channel, as after a squeeze-and-excitation."""
    given = graph.tensor(conv.x)
    for match in _GATED.matches(graph, Ref(conv.x), Match()) if conv.channels(graph)[1] <= _MOST_GATED else ():
        x, gate = graph.tensor(match["x"]), graph.tensor(match["gate"])
        shapes = x.shape == given.shape and gate.shape == (*x.shape[:2], *[1] * conv.rank) != x.shape
        # An x that nothing else reads is scaled for free by the layer that makes it.
        shared = graph.nodes[match["x"]].is_input or graph.only_user(match["x"]) is None
        if shapes and shared and x.dtype == gate.dtype and not graph.are_weights(match["gate"]):
            return match
    return None


def _is_exact(graph: RuleGraph, conv: Convolution) -> bool:
    """With groups, cuDNN often picks a plain float32 kernel though TF32 is on, and the gates ask for its accuracy."""
    return conv.groups > 1 and graph.tensor(conv.x).dtype == "float32"


def tiling(m: int, n: int, k: int, item_bytes: int, exact: bool, gpu: Gpu, gated: bool = False) -> dict[str, int]:
    """The largest tile that fills the GPU. It takes at most 96 KB of shared memory."""
    # A short sum is bound by memory, and then several programs must share a multiprocessor to hide their epilogues.
    bm = 128 if k > 256 and not (exact or gated) else 64
    bn = min((128, 64, 32, 16)[exact:], key=lambda size: math.ceil(n / size) * (size + 32))
    while math.ceil(m / bm) * math.ceil(n / bn) < gpu.multiprocessors and (bm > 64 or bn > 32):
        bm, bn = (64, bn) if bm > 64 else (bm, bn // 2)
    bk = min(128 // item_bytes, max(16, power_of_two(k)))
    stages = min(4 if k > 256 and bm * (1 + gated) + bn * (1 + exact) <= 192 else 3, math.ceil(k / bk) + 1)
    return {"BM": bm, "BN": bn, "BK": bk, "WARPS": 8 if bm * bn > 128 * 64 else 4, "STAGES": stages}


def _can_win(graph: RuleGraph, conv: Convolution, saves_a_pass: bool) -> bool:
    """Whether the pass that it saves outweighs the library's faster product. cuDNN has no fast one for groups."""
    x, y = graph.tensor(conv.x), graph.tensor(conv.node)
    if max(y.numel // y.shape[1], 2 * graph.tensor(conv.weight).numel) >= _MOST_SIZE:
        return False
    if conv.groups > 1:
        return _LEAST_GROUP <= min(conv.channels(graph)) < _WIDE_GROUP
    work, memory = conv.flops(graph) * (2 if x.dtype == "float32" else 1), (x.nbytes + y.nbytes) / HOPPER_BYTES
    theirs = max(work / _LIBRARY_FLOPS, memory) + 2 * y.nbytes / HOPPER_BYTES + _LAUNCH_US
    rounding = (
        0 if graph.environment.frozen or x.dtype != "float32" else graph.tensor(conv.weight).nbytes / HOPPER_BYTES
    )
    return saves_a_pass and work / _OUR_FLOPS + rounding < theirs


def _draft(region: Region, number: int) -> Draft:
    conv = as_convolution(region, number)
    assert conv is not None
    x, y, result = (region.tensor(i) for i in (conv.x, conv.node, region.outputs[0]))
    hook = emitter.emit(region, "epilogue", [conv.node], region.outputs[0], (*y.shape[:2], math.prod(y.shape[2:])))
    (c_in, c_out), item_bytes = conv.channels(region), 4 if x.dtype == "float32" else 2
    gated = _gated(region, conv)
    draft = Draft(
        region,
        "a 1x1 convolution",
        kernels=["kernels.layout", "cudnn.kernels.one_tap"],
        hooks=[hook],
        configs=[tiling(y.numel // c_out, c_out, c_in, item_bytes, _is_exact(region, conv), region.gpu, bool(gated))],
        spatial_varies=conv.spatial_varies(region),
    )
    weight = f"weight = {region.variable(conv.weight)}.flatten(1).contiguous()[None]"
    bias = operands.prepare(draft, region, conv, weight, ["weight"])
    given, gate = (gated["x"], f"{region.variable(gated['gate'])}.contiguous()") if gated else (conv.x, None)
    arguments = [
        f"channels_last({region.variable(given)})",
        gate,
        "weight",
        bias,
        hook.arguments,
        f"torch.{result.dtype}",
    ]
    draft.run.append(Call("one_tap", [*arguments, "**config"], RETURN))
    return draft
