"""A dense block in one buffer that grows, so that no layer copies the earlier layers' results."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.conv import operands
from kopt.rules.conv.blocks import Block, Unit, blocks
from kopt.rules.conv.weight_launches import WeightLaunches, batch_norm
from kopt.rules.hardware import Gpu, gpu_of, power_of_two, tilings
from kopt.rules.proposal import Proposal

_MOST_PIXELS = 2**30
_MOST_PARTS, _LEAST_CHANNELS = 8, 96  # of a part of the sum over channels
# So long a block, with terms that stay in L2, spends its time on launches. In float32, a stretch would keep them all.
_LONG, _CACHED_BYTES = 12, 2**25
_MOSTLY = 0.9  # of a graph's convolutions. The others lose their stretch with the block's.


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, gpu = cutter.graph, gpu_of(environment)
    found = list(blocks(cutter)) if gpu.arch >= 80 else []
    held = sum(len(layer) for block in found for layer in block.layers)
    mostly_blocks = bool(found) and held >= _MOSTLY * len(list(operands.convolutions(cutter)))
    for block in found:
        result, units = graph.tensor(block.result), [unit for layer in block.layers for unit in layer]
        exact = result.dtype == "float32" and environment.precision["conv"] != "tf32"
        site = None if exact or _pixels(graph, units[0]) >= _MOST_PIXELS else cutter.cut(block.nodes)
        if site is None or site.outputs != (block.result,):
            continue
        region = extract(graph, site)
        summary = f"a dense block of {len(block.layers)} layers in one buffer"
        cached = all(4 * _pixels(graph, unit) * _terms(graph, unit) <= _CACHED_BYTES for unit in units)
        launch_bound = cached and len(block.layers) >= _LONG and result.dtype == "float32"
        outdone = [("channels_last", block.result)] * (launch_bound and mostly_blocks)
        text = _write(region, next(blocks(Cutter(region))), summary, gpu)
        yield Proposal("dense_block", site, text, summary, uses_triton=True, outdoes=frozenset(outdone))


def _pixels(graph: Graph, unit: Unit) -> int:
    y = graph.tensor(unit.conv.node)
    return y.numel // y.shape[1]


def _terms(graph: Graph, unit: Unit) -> int:
    return unit.conv.taps * unit.conv.channels(graph)[1]


def _parts(graph: Graph, unit: Unit, gpu: Gpu) -> int:
    """Small images leave most of the GPU idle, unless the sum over the channels is shared out too."""
    batch, _, *image = graph.tensor(unit.conv.node).shape  # rounded, so that a range's probes mostly agree
    tiles, parts = math.ceil(power_of_two(batch) * math.prod(image) / 64) * math.ceil(_terms(graph, unit) / 64), 1
    most = min(_MOST_PARTS, unit.conv.channels(graph)[0] // _LEAST_CHANNELS)
    while tiles * parts < 2 * gpu.multiprocessors and 2 * parts <= most:
        parts *= 2
    return parts


def _write(region: Graph, block: Block, summary: str, gpu: Gpu) -> str:
    result, units = region.tensor(block.result), [unit for layer in block.layers for unit in layer]
    launches, prepare, prepared = WeightLaunches(region), [], []
    for unit in units:
        conv = unit.conv
        norm = launches.vectors(
            conv.weight, conv.channels(region)[0], "float32", [[batch_norm(region, unit.norm)]], True
        )
        weight = launches.weight(conv.weight, (2, 0, 1), result.dtype, tf32_parts=int(result.dtype == "float32"))
        prepare.append(f"norm{conv.node}, weight{conv.node} = {norm}, {weight}.flatten(0, 2)")
        prepared += [f"norm{conv.node}", f"weight{conv.node}"]
        if conv.bias is not None:
            prepare.append(f"bias{conv.node} = {variable(region, conv.bias)}.contiguous()")
            prepared.append(f"bias{conv.node}")
    needs = [*launches.needs, *(unit.conv.bias for unit in units if unit.conv.bias is not None)]
    prepare = [*source.replay(region, needs), *launches.statements, *prepare]

    like, filled = variable(region, block.given[0]), 0
    run = [f"image = ({like}.shape[0], *{like}.shape[2:])", f"features = {like}.new_empty((*image, {result.shape[1]}))"]
    for piece in block.given:
        run.append(f"place({variable(region, piece)}, features, {filled})")
        filled += region.tensor(piece).shape[1]
    for *before, last in block.layers:
        run += [f"inner = {_inner(region, unit, gpu)}" for unit in before]
        run.append(_call(region, last, gpu, "inner" if before else "features", f"features, {filled}"))
        filled += last.conv.channels(region)[1]
    run.append("return features.movedim(-1, 1)")

    step = 32 if result.dtype == "float32" else 64
    shapes = (64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 128, 8, 3)
    configs = tilings("BM BN BK WARPS STAGES", *((bm, bn, step, *rest) for bm, bn, *rest in shapes))
    parts = [
        *launches.parts,
        source.configs(configs),
        *source.entry_points(region, prepare, prepared, run, ["**tiling"]),
    ]
    return source.module(f"{summary[0].upper()}{summary[1:]}.", parts, ["growing", *launches.kernels])


def _inner(region: Graph, unit: Unit, gpu: Gpu) -> str:
    """The first of two units. One tap in one part leaves nothing to sum."""
    if unit.conv.taps == _parts(region, unit, gpu) == 1 and unit.conv.bias is None:
        return f"{_product(region, unit, gpu, 'features')}[0]"
    return _call(region, unit, gpu, "features", f"features.new_empty((*image, {unit.conv.channels(region)[1]})), 0")


def _call(region: Graph, unit: Unit, gpu: Gpu, x: str, target: str) -> str:
    conv = unit.conv
    bias = None if conv.bias is None else f"bias{conv.node}"
    return f"gather({_product(region, unit, gpu, x)}, {bias}, {target}, {conv.kernel}, {conv.dilation})"


def _product(region: Graph, unit: Unit, gpu: Gpu, x: str) -> str:
    number, padded = unit.conv.node, int(unit.conv.taps > 1)
    return f"tap_terms({x}, norm{number}, weight{number}, {_parts(region, unit, gpu)}, {padded}, **tiling)"
