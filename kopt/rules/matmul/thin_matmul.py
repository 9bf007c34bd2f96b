"""16-bit products of few rows, as in decoding, in one launch with their norm, siblings and epilogue."""

import math
from collections.abc import Iterator

from msgspec import structs

from kopt.rules.draft import Call, Draft, Role
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import groups
from kopt.rules.matmul.groups import Group
from kopt.rules.matmul.norms import Norm, norm_at, norm_before
from kopt.rules.patterns import Either, Number, Op, Weight
from kopt.rules.pointwise import is_cast
from kopt.rules.shapes import power_of_two

_KEYWORDS = "BM BN BK WARPS STAGES PDL"
# Every program repeats the norm, which past this many rows is more work than its share of the weight.
_MOST_NORMED_ROWS = 16
# The 16-bit values that a warp can hold with registers to spare, and that a thread loads at once.
_WARP_VALUES, _VECTOR, _MOST_WARPS = 4096, 8, 16

_GAIN = Weight("gain")
_LIFTED = Op("add", Either(Op("_to_copy", _GAIN, where=is_cast), _GAIN), Number("lift"), keywords={})


def thin_matmul(graph: RuleGraph) -> Iterator[Draft]:
    linears = [x for x in groups.layers_in_16_bits(graph) if x.sizes(graph)[1] <= groups.THIN_ROWS]
    for group in groups.groups(graph, linears, lambda _: True):
        if region := _with_norm(graph, group) or group.region(graph):
            yield _draft(region, group.inside(region))


def _norm(graph: RuleGraph, left: int) -> Norm | None:
    """Also past a slice that keeps everything, as that of a decode step's last token does."""
    wanted, cut = graph.tensor(left), groups.lead_in(graph, left)[-1]
    if graph.nodes[cut].name != "slice" or graph.tensor(graph.operand(cut)).numel != wanted.numel:
        return norm_before(graph, left)
    norm = norm_at(graph, graph.operand(cut), wanted.shape[1:])
    if norm is None or graph.tensor(norm.x).dtype != wanted.dtype:
        return None
    return structs.replace(norm, nodes=(*norm.nodes, cut))


def _with_norm(graph: RuleGraph, group: Group) -> Region | None:
    """None if the epilogue reads a part of the norm, which the kernel does not keep."""
    norm = _norm(graph, group.linears[0].left)
    region = group.region(graph, norm.nodes) if norm and group.sizes(graph)[0] <= _MOST_NORMED_ROWS else None
    own = {*group.chain, *group.values, *group.halves}
    reads = {read for i in group.chain for read in graph.nodes[i].reads()} - own
    return region if region and graph.are_weights(*reads.intersection(region.site.nodes)) else None


def configs(m: int, n: int, k: int, gated: bool, normed: bool, turned: bool, gpu: Gpu) -> list[dict[str, int]]:
    """Blocks to try, the likeliest first. All but the last are dependent launches, where the GPU has those.

    A config is timed alone, where such a launch shows no gain. So no tiling that is likely to win comes without it.
    """
    rows = _single_row(k, gated, normed) if m == 1 and not turned else []
    tiles = _on_tensor_cores(m, n, k, gated, gpu)
    chosen = [*rows, tiles[0]] if rows else tiles
    chained = [(*tiling, 1) for tiling in rows or tiles] if gpu.arch >= 90 else []
    return tilings(_KEYWORDS, *chained, *((*tiling, 0) for tiling in (chosen[-1:] if chained else chosen)))


def _single_row(k: int, gated: bool, normed: bool) -> list[tuple[int, ...]]:
    """A program holds its share of the weights in registers, and the row with its norm's gain."""
    each = k * (1 + gated)
    least = power_of_two(math.ceil((each + k * (1 + normed)) / _WARP_VALUES))
    found: list[tuple[int, ...]] = []
    for values, warps in ((2**13, max(least, 4)), (2**14, max(least, 4)), (2**14, max(least, 8))):
        bn = min(power_of_two(values // each + 1) // 2 or 1, 32)
        found.append((1, bn, min(32 * warps * _VECTOR, power_of_two(k)), warps, 1))
    return found if least <= _MOST_WARPS else []


def _on_tensor_cores(m: int, n: int, k: int, gated: bool, gpu: Gpu) -> list[tuple[int, ...]]:
    """A weight's rate depends on the bytes in flight on each multiprocessor."""
    bm, programs = max(8, power_of_two(m)), math.ceil(n / 16 / (1 + gated))
    deep, light, tall = (16, 512, 4, 4), (16, 256, 4, 4 - gated), (32, 256 // (1 + gated), 4, 4)
    chosen = [deep, light] if programs <= 2 * gpu.multiprocessors and not gated else [light, tall]
    chosen = chosen if gpu.like_hopper and bm <= 16 else [(16, 256, 4, 3), (32, 128, 4, 4)]
    longest = max(64, power_of_two(k))
    return [(bm, bn, min(bk, longest), warps, stages) for bn, bk, warps, stages in chosen]


def _stored_gain(region: Region, gain: int | None) -> tuple[int | None, float]:
    """A weight, and the number that is added to it. In `prepare`, that sum would cost a live model a launch."""
    match = None if gain is None else _LIFTED.at(region, gain)
    return (match["gain"], float(match["lift"])) if match and abs(match["lift"]) <= 1 else (gain, 0.0)


def _draft(region: Region, group: Group) -> Draft:
    (m, widths, k), norm = group.sizes(region), _norm(region, group.linears[0].left)
    x, hook = norm.x if norm else group.linears[0].left, groups.hook(region, group)
    # A program's rows of a weight stream best from one stretch of memory, but that is not worth a copy on each call.
    turned = not region.environment.frozen and groups.turned(region, group)
    draft = Draft(
        region,
        f"{group.describe(region)}{', after its norm' if norm else ''}, in one pass over the weights",
        kernels=["matmul.kernels.thin"],
        hooks=[hook],
        configs=configs(m, sum(widths), k, group.gated, bool(norm), turned, region.gpu),
        role=Role.PRODUCT,
        prepare=[region.replay(linear.right for linear in group.linears)],
    )
    for i, operand in enumerate(operands := group.operands(region)):
        draft.keep(f"b{i}", operand.weight(region) + ".mT.contiguous()" * (not turned))
    weights, biases = ", ".join(draft.prepared), groups.biases(region, operands)
    gain, lift = _stored_gain(region, norm.gain if norm else None)
    affine = groups.vectors(region, {"gain": (gain, k), "shift": (norm.shift, k)} if norm else {})
    draft.add(biases, affine)
    arguments = [f"{region.variable(x)}.reshape(-1, {k})", f"[{weights}]", f"[{', '.join(sorted(biases.prepared))}]"]
    arguments += [str(group.gated), f"torch.{region.tensor(group.results[0]).dtype}", hook.arguments]
    arguments += ["turned=True"] * turned + [f"{name}={name}" for name in affine.prepared]
    arguments += [f'norm="{"layer" if norm.centred else "rms"}"', f"eps={float(norm.eps)}"] if norm else []
    arguments += [f"lift={lift}"] * bool(lift)
    draft.run += [region.replay([x]), Call("thin", [*arguments, "**config"], "outs"), groups.returned(region, group)]
    return draft
