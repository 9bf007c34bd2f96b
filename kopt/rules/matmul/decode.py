"""16-bit products of few rows, as in decoding, in one launch with their norm, siblings and epilogue."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.hardware import Gpu, gpu_of, power_of_two, tilings
from kopt.rules.matmul import groups
from kopt.rules.matmul.groups import Group
from kopt.rules.matmul.norms import norm_before
from kopt.rules.proposal import Proposal

_KEYWORDS = "BM BN BK WARPS STAGES"
# Every program repeats the norm, which past this many rows is more work than its share of the weight.
_MOST_NORMED_ROWS = 16


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    linears = [x for x in groups.layers_in_16_bits(cutter, environment) if x.sizes(graph)[1] <= groups.THIN_ROWS]
    for group in groups.groups(cutter, linears, lambda _: True):
        norm = norm_before(graph, cutter.weight_only, group.linears[0].left)
        normed = group.cut(cutter, norm.nodes) if norm and group.sizes(graph)[0] <= _MOST_NORMED_ROWS else None
        if normed and _feeds_epilogue(cutter, group, normed.nodes):
            normed = None
        if site := normed or group.cut(cutter):
            region = extract(graph, site)
            text, summary = _write(region, groups.renumbered(group, site, region), environment)
            yield Proposal("thin_matmul", site, text, summary, uses_triton=True)


def _feeds_epilogue(cutter: Cutter, group: Group, inside: tuple[int, ...]) -> bool:
    """Whether the epilogue reads a part of the norm, which the kernel does not keep."""
    reads = {read for i in group.chain for read in cutter.graph.nodes[i].reads()} - {*group.chain, *group.values}
    return not reads.intersection(inside) <= cutter.weight_only


def configs(m: int, n: int, k: int, gated: bool, gpu: Gpu) -> list[dict[str, int]]:
    """Blocks to try, the likeliest first. A weight's rate depends on the bytes in flight on each multiprocessor."""
    bm, programs = max(8, power_of_two(m)), math.ceil(n / 16 / (1 + gated))
    deep, light, tall = (16, 512, 4, 4), (16, 256, 4, 4 - gated), (32, 256 // (1 + gated), 4, 4)
    chosen = [deep, light] if programs <= 2 * gpu.multiprocessors and not gated else [light, tall]
    chosen = chosen if gpu.like_hopper and bm <= 16 else [(16, 256, 4, 3), (32, 128, 4, 4)]
    longest = max(64, power_of_two(k))
    return tilings(_KEYWORDS, *((bm, bn, min(bk, longest), warps, stages) for bn, bk, warps, stages in chosen))


def _write(region: Graph, group: Group, environment: Environment) -> tuple[str, str]:
    m, widths, k = group.sizes(region)
    norm = norm_before(region, region.weight_only(), group.linears[0].left)
    x, hook = norm.x if norm else group.linears[0].left, groups.hook(region, group)
    weights = [f"b{i}" for i in range(len(widths))]
    prepare = source.replay(region, [linear.right for linear in group.linears])
    # A program's rows of a weight stream best from one stretch of memory, but that is not worth a copy on each call.
    turned = not environment.frozen and groups.turned(region, group)
    layout = "" if turned else ".mT.contiguous()"
    prepare += [f"b{i} = {variable(region, linear.right)}{layout}" for i, linear in enumerate(group.linears)]
    biases = groups.biases(region, group)
    affine = groups.vectors(region, {"gain": (norm.gain, k), "shift": (norm.shift, k)} if norm else {})
    vectors = biases | affine
    prepare += [line for lines in vectors.values() for line in lines]
    arguments = [f"{variable(region, x)}.reshape(-1, {k})", f"[{', '.join(weights)}]", f"[{', '.join(sorted(biases))}]"]
    arguments += [
        str(group.gated),
        f"torch.{region.tensor(group.results[0]).dtype}",
        hook.arguments,
        *["turned=True"] * turned,
    ]
    options = [f'norm="{"layer" if norm.centred else "rms"}"', f"eps={float(norm.eps)}"] if norm else []
    options += [f"{name}={name}" for name in affine]
    run = [*source.replay(region, [x]), f"outs = thin({', '.join([*arguments, *options])}, **blocks)"]
    run.append(groups.returned(region, group))
    parts = [source.configs(configs(m, sum(widths), k, group.gated, gpu_of(environment)))]
    parts += source.entry_points(region, prepare, [*weights, *vectors], run, ["**blocks"], [hook])
    summary = f"{group.describe(region)}{', after its norm' if norm else ''}, in one pass over the weights"
    return source.module(f"{summary}.", parts, ["thin"], [hook]), summary
