"""A dense block in one buffer that grows, so that no layer copies the earlier layers' results."""

import math
from collections.abc import Iterator

from kopt.rules.conv import operands
from kopt.rules.conv.blocks import Block, Unit, blocks
from kopt.rules.conv.weight_launches import WeightLaunches, batch_norm
from kopt.rules.draft import Code, Draft, Role
from kopt.rules.hardware import tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import power_of_two

_MOST_PIXELS = 2**30
_MOST_PARTS, _LEAST_CHANNELS = 8, 96  # of a part of the sum over channels
# So long a block, with terms that stay in L2, spends its time on launches. In float32, a stretch would keep them all.
_LONG, _CACHED_BYTES = 12, 2**25
_MOSTLY = 0.9  # of a graph's convolutions. The others lose their stretch with the block's.


def dense_block(graph: RuleGraph) -> Iterator[Draft]:
    found = list(blocks(graph)) if graph.gpu.arch >= 80 else []
    held = sum(len(layer) for block in found for layer in block.layers)
    mostly_blocks = bool(found) and held >= _MOSTLY * len(list(operands.convolutions(graph)))
    for block in found:
        result, units = graph.tensor(block.result), [unit for layer in block.layers for unit in layer]
        exact = result.dtype == "float32" and graph.environment.precision["conv"] != "tf32"
        if (
            exact
            or _pixels(graph, units[0]) >= _MOST_PIXELS
            or not (region := graph.region(block.nodes, [block.result]))
        ):
            continue
        cached = all(4 * _pixels(graph, unit) * _terms(graph, unit) <= _CACHED_BYTES for unit in units)
        launch_bound = cached and len(block.layers) >= _LONG and result.dtype == "float32"
        draft = _draft(region, next(blocks(region)))
        draft.displaces = {Role.STRETCH: [block.result]} if launch_bound and mostly_blocks else {}
        yield draft


def _pixels(graph: RuleGraph, unit: Unit) -> int:
    y = graph.tensor(unit.conv.node)
    return y.numel // y.shape[1]


def _terms(graph: RuleGraph, unit: Unit) -> int:
    return unit.conv.taps * unit.conv.channels(graph)[1]


def _parts(graph: RuleGraph, unit: Unit) -> int:
    """Small images leave most of the GPU idle, unless the sum over the channels is shared out too."""
    batch, _, *image = graph.tensor(unit.conv.node).shape
    tiles, parts = math.ceil(power_of_two(batch) * math.prod(image) / 64) * math.ceil(_terms(graph, unit) / 64), 1
    most = min(_MOST_PARTS, unit.conv.channels(graph)[0] // _LEAST_CHANNELS)
    while tiles * parts < 2 * graph.gpu.multiprocessors and 2 * parts <= most:
        parts *= 2
    return parts


def _draft(region: Region, block: Block) -> Draft:
    result, units = region.tensor(block.result), [unit for layer in block.layers for unit in layer]
    launches, code = WeightLaunches(region), Code()
    for unit in units:
        conv = unit.conv
        norm = launches.vectors(
            conv.weight, conv.channels(region)[0], "float32", [[batch_norm(region, unit.norm)]], True
        )
        weight = launches.weight(conv.weight, (2, 0, 1), result.dtype, tf32_parts=int(result.dtype == "float32"))
        code.keep(f"norm{conv.node}", norm)
        code.keep(f"weight{conv.node}", f"{weight}.flatten(0, 2)")
        if conv.bias is not None:
            code.keep(f"bias{conv.node}", f"{region.variable(conv.bias)}.contiguous()")

    like, filled = region.variable(block.given[0]), 0
    run = [f"image = ({like}.shape[0], *{like}.shape[2:])", f"features = {like}.new_empty((*image, {result.shape[1]}))"]
    for piece in block.given:
        run.append(f"copy_into({region.variable(piece)}, features, {filled})")
        filled += region.tensor(piece).shape[1]
    for *before, last in block.layers:
        run += [f"inner = {_inner(region, unit)}" for unit in before]
        run.append(_call(region, last, "inner" if before else "features", f"features, {filled}"))
        filled += last.conv.channels(region)[1]
    run.append("return features.movedim(-1, 1)")

    step = 32 if result.dtype == "float32" else 64
    shapes = (64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 128, 8, 3)
    draft = Draft(
        region,
        f"a dense block of {len(block.layers)} layers in one buffer",
        kernels=["conv.kernels.dense_block"],
        configs=tilings("BM BN BK WARPS STAGES", *((bm, bn, step, *rest) for bm, bn, *rest in shapes)),
        prepare=[region.replay([*launches.needs, *(unit.conv.bias for unit in units)])],
        run=[*run],
    )
    launches.finish(draft)
    draft.add(code)
    return draft


def _inner(region: Region, unit: Unit) -> str:
    """The first of two units. One tap in one part leaves nothing to sum."""
    if unit.conv.taps == _parts(region, unit) == 1 and unit.conv.bias is None:
        return f"{_product(region, unit, 'features')}[0]"
    return _call(region, unit, "features", f"features.new_empty((*image, {unit.conv.channels(region)[1]})), 0")


def _call(region: Region, unit: Unit, x: str, target: str) -> str:
    conv = unit.conv
    bias = None if conv.bias is None else f"bias{conv.node}"
    return f"gather({_product(region, unit, x)}, {bias}, {target}, {conv.kernel}, {conv.dilation})"


def _product(region: Region, unit: Unit, x: str) -> str:
    number, padded = unit.conv.node, int(unit.conv.taps > 1)
    return f"tap_terms({x}, norm{number}, weight{number}, {_parts(region, unit)}, {padded}, **config)"
