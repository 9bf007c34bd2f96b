"""Dense, grouped and transposed convolutions as implicit products on 16-bit tensor cores, with their epilogues."""

import math
from collections.abc import Iterator

from kopt.rules.conv import cells, epilogues, operands
from kopt.rules.conv.cells import Geometry
from kopt.rules.conv.operands import channels_last
from kopt.rules.convolution import Convolution
from kopt.rules.draft import Call, Draft, Variant
from kopt.rules.hardware import HOPPER_BYTES, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import power_of_two

# An input that stays in L2 is cheap to read twice, and a small sample has few pixels to guess its peak from.
_GUESS_FROM_BYTES, _GUESS_FROM_PIXELS = 2**25, 1024
# Rough rates of an H100, per microsecond. They decide only what is worth a trial.
_GATHERED_BYTES, _HALF_FLOPS, _TF32_FLOPS, _PLAIN_FLOPS = 6e6, 500e6, 330e6, 35e6
_LAUNCHES_US, _PREPARE_US, _SHORTEST_US = 8, 2, 30
_SHARED_BYTES = 96 * 1024  # fits every GPU from sm_80, and lets two programs share one of Hopper's multiprocessors
_KEYWORDS = "HALVES BP BC BK WARPS STAGES"
# One half rounds a tie to even, and some of cuDNN's kernels appear to round it away from zero. After an activation that
# hides most errors, that alone can fail gate 2's rule for groups.
_TIES_AWAY = Variant("rounding ties away from zero", {"TIES_AWAY": True})


def gemm_conv(graph: RuleGraph) -> Iterator[Draft]:
    for conv in operands.convolutions(graph) if graph.gpu.arch >= 80 else ():
        for epilogue in [] if operands.is_depthwise(graph, conv) else epilogues.choices(graph, conv):
            geometry = cells.geometry_of(graph, conv, epilogue)
            worthwhile = graph.environment.device != "cuda" or can_win(graph, conv, geometry)
            if geometry.fits and worthwhile and (region := graph.region(epilogue.nodes)):
                yield _draft(region, epilogue.pools)
                break


def _draft(region: Region, pools: bool) -> Draft:
    conv = operands.only_convolution(region)
    geometry, x = cells.geometry_of(region, conv, epilogues.follow(region, conv, pools)), region.tensor(conv.x)
    halves, scaled = _halves(region, conv), x.dtype == "float32"
    away = "TIES_AWAY" if scaled and 1 in halves else "False"
    # A guess takes pixels at a step that follows from their count.
    large = x.nbytes > _GUESS_FROM_BYTES and math.prod(x.shape[2:]) >= _GUESS_FROM_PIXELS
    guess = large and not conv.spatial_varies(region)
    packing, names = [region.variable(conv.weight), conv.groups, geometry.padded, conv.transposed], ["w"]
    weights = Call("pack_weight", packing, "w")
    if scaled:
        names += ["whole", "filters"]
        weights = Call("scale_weight", [*packing, max(halves), away], ", ".join(names))
    draft = cells.draft(region, geometry, "an implicit product", weights, names, [f"({guess}, {away})"])
    draft.kernels, draft.configs = ["conv.kernels.gemm"], _configs(geometry, halves, region.environment.arch == "sm_90")
    if scaled and 1 in halves:
        draft.constants, draft.variant = {"TIES_AWAY": False}, _TIES_AWAY
    return draft


def _halves(graph: RuleGraph, conv: Convolution) -> list[int]:
    """How many halves an operand may take, the faster first."""
    if graph.tensor(conv.x).dtype != "float32":
        return [1]
    # Here cuDNN sometimes picks a plain float32 kernel even with TF32 on, and the gates then ask for its accuracy.
    doubtful = conv.rank == 3 or conv.transposed or conv.groups > 1 or min(conv.channels(graph)) < 16
    return [2] if graph.environment.precision["conv"] != "tf32" else [1, 2] if doubtful else [1]


def _configs(geometry: Geometry, halves: list[int], hopper: bool) -> list[dict[str, int]]:
    """The largest tile that the registers hold, and smaller ones, of which more run at once."""
    chosen = [_tiling(geometry, halves[0], registers) for registers in (128, 64)]
    fills_128 = geometry.width == 128 if geometry.epilogue.mixes_channels else geometry.width % 128 == 0
    if geometry.padded == 8 and halves[0] == 1:  # asynchronous copies of 16 bytes bypass L1, where these taps overlap
        chosen.append((*chosen[1][:-1], 1))
    elif hopper and halves[0] == 1 and geometry.depth >= 512 and geometry.live <= 2 and fills_128:
        chosen.append((1, 256 // geometry.live, 128, 64, 8, 4))  # one program a multiprocessor, which reads L2 least
    chosen += [_tiling(geometry, count, 128) for count in halves[1:]]
    return tilings(_KEYWORDS, *chosen)


def _tiling(geometry: Geometry, halves: int, registers: int) -> tuple[int, ...]:
    """`registers` is what each thread may spend on accumulators."""
    live = geometry.live + 2 * (halves - 1)
    bc = max(16, power_of_two(geometry.width))
    if not geometry.epilogue.mixes_channels:
        bc = min(bc, 128 if live == 1 and -geometry.width % 128 < 64 else 64 if live < 4 else 32)
    bp = 256 if registers > 64 and halves == 1 and (geometry.epilogue.pools or geometry.live == 1) else 128
    while bp > 64 and (bp * bc * live > 128 * registers or _wasteful(geometry, bp)):
        bp //= 2
    warps = 4 if bp * bc * live <= 128 * registers else 8
    # A step of the sum costs its length, padding included, and a little more.
    bk = (
        64
        if geometry.padded % 64 == 0
        else min((64, 32, 16), key=lambda step: math.ceil(geometry.depth / step) * (step + 8))
    )
    while bk > 16 and 3 * (bp + bc) * bk * 2 * halves > _SHARED_BYTES:
        bk //= 2
    roomy = 4 * (bp + bc) * bk * 2 * halves <= _SHARED_BYTES * registers // 128 and geometry.depth > 4 * bk
    return halves, bp, bc, bk, warps, 4 if roomy else 3 if geometry.depth > bk else 2


def _wasteful(geometry: Geometry, bp: int) -> bool:
    tiles = math.ceil(geometry.cells / bp)
    return tiles * bp > 1.25 * geometry.cells or geometry.planes * tiles < 2 * geometry.gpu.multiprocessors


def can_win(graph: RuleGraph, conv: Convolution, geometry: Geometry) -> bool:
    """Whether a roofline estimate puts it well ahead of cuDNN with its copies and passes."""
    x, y, result = (graph.tensor(i) for i in (conv.x, conv.node, geometry.epilogue.nodes[-1]))
    (c_in, c_out), wide, halves = conv.channels(graph), x.dtype == "float32", _halves(graph, conv)[0]
    if conv.taps == 1 and not wide:  # a plain product, which needs no packing
        return False
    tiles, packed = geometry.planes * math.ceil(geometry.cells / 64), geometry.planes * geometry.packed * 2 * halves
    terms = tiles * 64 * geometry.places * max(16, geometry.depth)
    product = max(
        2 * terms * math.ceil(c_out / 16) * 16 * (2 * halves - 1) / _HALF_FLOPS,
        2 * terms * halves * math.ceil(c_out / 128) / _GATHERED_BYTES,
        (packed + result.nbytes) / HOPPER_BYTES,
    )
    programs = tiles * math.ceil(c_out / 128) * (1 if geometry.epilogue.pools else geometry.places)
    ours = _LAUNCHES_US + (x.nbytes + packed) / HOPPER_BYTES + product * max(1, graph.gpu.multiprocessors / programs)

    rate = _TF32_FLOPS * (1 if wide else 2) * min(1, c_in / 32) * min(1, c_out / 64)
    plain = halves == 2 or operands.has_long_groups(conv)
    rate = _PLAIN_FLOPS if plain else max(_PLAIN_FLOPS, rate / (2 if conv.transposed or conv.rank == 3 else 1))
    # Inductor keeps 2-D convolutions channels last, so it copies only at the model's edges.
    copies = not channels_last(x) and (conv.rank != 2 or graph.nodes[conv.x].is_input)
    passes = copies or conv.bias is not None or len(geometry.epilogue.nodes) > 1 or conv.node in graph.outputs
    extra = 2 * x.nbytes * copies + (y.nbytes + result.nbytes) * passes
    theirs = max(conv.flops(graph) / rate, (x.nbytes + y.nbytes) / HOPPER_BYTES) + extra / HOPPER_BYTES
    if not graph.environment.frozen:  # every call packs the weight, and lays one of several taps out for cuDNN
        preparing = _PREPARE_US + 2 * graph.tensor(conv.weight).nbytes / HOPPER_BYTES
        ours, theirs = ours + preparing * (1.5 if wide else 1), theirs + preparing * (conv.taps > 1)
    return theirs > max(_SHORTEST_US, 1.2 * ours)
