"""float32 convolutions of few input channels as plain multiply-adds, with their epilogues.

Where full precision is needed, tensor cores take three products of operands that are mostly padding. On an H200, the
best tiles of plain 3-D layers reach about half of the float32 peak. Loading a line ahead is no faster, and Triton's
pipelining is far slower.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from kopt.graph.open_sizes import varies
from kopt.rules.conv import cells, epilogues, operands
from kopt.rules.conv.cells import Axis, Geometry
from kopt.rules.conv.epilogues import Epilogue
from kopt.rules.conv.operands import MOST_IN_SAMPLE, in_3d
from kopt.rules.convolution import Convolution
from kopt.rules.draft import Call, Draft
from kopt.rules.hardware import HOPPER_BYTES, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import power_of_two

_MOST_INPUTS, _FEW_INPUTS, _FEW_OUTPUTS = 8, 4, 32
_LONGEST_SUM = 512  # in one chain of roundings
_LEAST_FLOPS = 2**29  # below this, launches take as long
_WIDEST, _MOST_CELLS = 64, 8  # for one thread
_BUDGETS = 128, 96, 64, 32  # totals in a thread's registers. With fewer, more warps run at once
_CYCLES = 1700  # in a microsecond
_APART = 0.08  # what warps lose in programs of their own, which share less of L1
_CLOSE = 1.25  # between the estimates with and without a pool, within which the build times both
_BUSY_WARPS = 8  # of a multiprocessor, with which loads no longer stall it


class Tile(NamedTuple):
    """A thread takes so many `cells`, and `width` channels of each."""

    cells: int
    width: int
    warps: int


def direct_conv(graph: RuleGraph) -> Iterator[Draft]:
    for conv in operands.convolutions(graph):
        if not _suits(graph, conv):
            continue
        found = epilogues.choices(graph, conv)
        costs = {epilogue: _cost_us(graph, conv, epilogue, found[0]) for epilogue in found}
        best: Epilogue | None = None
        for epilogue in sorted(costs, key=costs.__getitem__):
            wanted = best is None or (epilogue.pools != best.pools and costs[epilogue] < _CLOSE * costs[best])
            if wanted and costs[epilogue] < math.inf and (region := graph.region(epilogue.nodes)):
                yield _draft(region, epilogue.pools)
                if best:
                    break
                best = epilogue


def _suits(graph: RuleGraph, conv: Convolution) -> bool:
    c_in, c_out = conv.channels(graph)
    if graph.tensor(conv.x).dtype != "float32" or conv.groups > 1 or c_in * conv.taps > _LONGEST_SUM:
        return False
    if graph.environment.device == "cuda" and conv.flops(graph) < _LEAST_FLOPS:
        return False
    # With many outputs, one TF32 product wins. cuDNN takes one too, but for a few input channels in 3-D.
    precise = graph.environment.precision["conv"] != "tf32" or conv.rank == 3
    return c_in <= _MOST_INPUTS if c_out <= _FEW_OUTPUTS else c_in <= _FEW_INPUTS and precise


def _geometry(graph: RuleGraph, conv: Convolution, epilogue: Epilogue) -> Geometry:
    """With each axis at least as long as the input, which is then read where it lies unless it needs padding."""

    def fitted(axis: Axis, extent: int) -> Axis:
        beyond = axis.reach - axis.low - extent
        # A stride can make that vary across a range, but no tap reads past the convolution's own padding.
        return axis._replace(size=axis.low + extent + (axis.low if varies(beyond) else max(beyond, 0)))

    geometry = cells.geometry_of(graph, conv, epilogue)
    axes = tuple(map(fitted, geometry.axes, in_3d(graph.tensor(conv.x).shape[2:])))
    return structs.replace(geometry, axes=axes, padded=conv.channels(graph)[0])


def _cost_us(graph: RuleGraph, conv: Convolution, epilogue: Epilogue, longest: Epilogue) -> float:
    """With a pass over its result, if Inductor gets the epilogue's rest. A pool leaves fewer cells to share out."""
    geometry = _geometry(graph, conv, epilogue)
    if not (tiles := _tiles(geometry)):
        return math.inf
    left = 2 * graph.tensor(epilogue.nodes[-1]).nbytes / HOPPER_BYTES * (epilogue != longest)
    return left + min(_product_us(geometry, tile) for tile in tiles) * (graph.environment.device == "cuda")


def _tiles(geometry: Geometry) -> list[Tile]:
    """The best within each budget. There are none if the channels that the epilogue mixes do not fit a thread.

    The largest comes again with one warp, which often beats the estimate's choice by a tenth, but can lose.
    """
    whole = max(2, power_of_two(geometry.width))
    widths = [whole] if geometry.epilogue.mixes_channels else [min(whole, 32), min(whole, 16)]
    counts = [1 << power for power in range(_MOST_CELLS.bit_length())]
    every = [Tile(count, width, warps) for warps in (4, 2, 1) for width in widths for count in counts]
    fitting = [tile for tile in every if tile.width <= _WIDEST and geometry.packed < MOST_IN_SAMPLE]
    groups = ([tile for tile in fitting if _totals(geometry, tile) <= budget] for budget in _BUDGETS)
    best = [min(group, key=lambda tile: _product_us(geometry, tile)) for group in groups if group]
    return [tile._replace(warps=1) for tile in best[:1]] + best


def _totals(geometry: Geometry, tile: Tile) -> int:
    return tile.cells * min(tile.width, geometry.width) * geometry.live


def _product_us(geometry: Geometry, tile: Tile) -> float:
    """A rough estimate for an H100, where in a cycle a multiprocessor issues four instructions or serves one load."""
    used, columns = min(tile.width, geometry.width), geometry.axes[2]
    apart = max(1, min(32, columns.cell * columns.stride // columns.up))  # neighbouring threads' loads
    cycles = max(((used + 1) * tile.cells + used / 2 + 2) / 4, tile.cells * apart + 0.75 * used)
    per_sample = math.ceil(geometry.cells / (32 * tile.warps * tile.cells)) * math.ceil(geometry.width / tile.width)
    warps = geometry.planes * per_sample * tile.warps
    # A program takes a pool's places in turn, and others each get their own.
    least = _BUSY_WARPS if geometry.epilogue.pools else _BUSY_WARPS / geometry.places
    rounds = max(warps / geometry.gpu.multiprocessors, least)
    return rounds * geometry.places * geometry.depth * cycles * (1 + _APART / tile.warps) / _CYCLES


def _draft(region: Region, pools: bool) -> Draft:
    conv = operands.only_convolution(region)
    geometry = _geometry(region, conv, epilogues.follow(region, conv, pools))
    weights = Call("direct_weight", [region.variable(conv.weight), conv.transposed], "w")
    draft = cells.draft(region, geometry, "plain multiply-adds", weights, ["w"])
    draft.kernels = ["conv.kernels.direct"]
    draft.configs = tilings("BP BC WARPS", *((32 * x.warps * x.cells, x.width, x.warps) for x in _tiles(geometry)))
    return draft
