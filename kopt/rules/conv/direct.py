"""float32 convolutions of few input channels as plain multiply-adds, with their tails fused.

Where full precision is needed, tensor cores take three products of operands that are mostly padding.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules.conv import operands, plan, tails
from kopt.rules.conv.operands import MOST_IN_SAMPLE, in_3d
from kopt.rules.conv.plan import Axis, Plan
from kopt.rules.conv.tails import Tail
from kopt.rules.conv.writing import Method, write
from kopt.rules.convolution import Convolution
from kopt.rules.hardware import HOPPER_BYTES, Gpu, gpu_of, power_of_two, tilings
from kopt.rules.proposal import Proposal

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


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for conv in operands.convolutions(cutter):
        if not _suits(graph, conv, environment):
            continue
        found = tails.choices(cutter, conv)
        costs = {tail: _cost_us(graph, conv, tail, found[0], environment) for tail in found}
        best: Tail | None = None
        for tail in sorted(costs, key=costs.__getitem__):
            wanted = best is None or (tail.pools != best.pools and costs[tail] < _CLOSE * costs[best])
            if wanted and costs[tail] < math.inf and (site := cutter.cut(tail.nodes)):
                text, summary = _write(extract(graph, site), tail, gpu_of(environment))
                yield Proposal("direct_conv", site, text, summary, uses_triton=True)
                if best:
                    break
                best = tail


def _suits(graph: Graph, conv: Convolution, environment: Environment) -> bool:
    c_in, c_out = conv.channels(graph)
    if graph.tensor(conv.x).dtype != "float32" or conv.groups > 1 or c_in * conv.taps > _LONGEST_SUM:
        return False
    if environment.device == "cuda" and conv.flops(graph) < _LEAST_FLOPS:
        return False
    # With many outputs, one TF32 product wins. cuDNN takes one too, but for a few input channels in 3-D.
    precise = environment.precision["conv"] != "tf32" or conv.rank == 3
    return c_in <= _MOST_INPUTS if c_out <= _FEW_OUTPUTS else c_in <= _FEW_INPUTS and precise


def _plan(graph: Graph, conv: Convolution, tail: Tail, gpu: Gpu) -> Plan:
    """With each axis at least as long as the input, which is then read where it lies unless it needs padding."""

    def fitted(axis: Axis, extent: int) -> Axis:
        return axis._replace(size=max(axis.reach, axis.low + extent))

    planned = plan.make(graph, conv, tail, gpu)
    axes = tuple(map(fitted, planned.axes, in_3d(graph.tensor(conv.x).shape[2:])))
    return structs.replace(planned, axes=axes, padded=conv.channels(graph)[0])


def _cost_us(graph: Graph, conv: Convolution, tail: Tail, longest: Tail, environment: Environment) -> float:
    """With a pass over its result, if Inductor gets the rest of the tail. A pool leaves fewer cells to share out."""
    planned = _plan(graph, conv, tail, gpu_of(environment))
    if not (tiles := _tiles(planned)):
        return math.inf
    left = 2 * graph.tensor(tail.nodes[-1]).nbytes / HOPPER_BYTES * (tail != longest)
    return left + min(_product_us(planned, tile) for tile in tiles) * (environment.device == "cuda")


def _tiles(planned: Plan) -> list[Tile]:
    """The best within each budget. There are none if the channels that the tail mixes do not fit a thread.

    The largest comes again with one warp, which often beats the estimate's choice by a tenth, but can lose.
    """
    whole = max(2, power_of_two(planned.width))
    widths = [whole] if planned.tail.mixes_channels else [min(whole, 32), min(whole, 16)]
    counts = [1 << power for power in range(_MOST_CELLS.bit_length())]
    every = [Tile(cells, width, warps) for warps in (4, 2, 1) for width in widths for cells in counts]
    fitting = [tile for tile in every if tile.width <= _WIDEST and planned.packed < MOST_IN_SAMPLE]
    groups = ([tile for tile in fitting if _totals(planned, tile) <= budget] for budget in _BUDGETS)
    best = [min(group, key=lambda tile: _product_us(planned, tile)) for group in groups if group]
    return [tile._replace(warps=1) for tile in best[:1]] + best


def _totals(planned: Plan, tile: Tile) -> int:
    return tile.cells * min(tile.width, planned.width) * planned.live


def _product_us(planned: Plan, tile: Tile) -> float:
    """A rough estimate for an H100, where in a cycle a multiprocessor issues four instructions or serves one load."""
    used, columns = min(tile.width, planned.width), planned.axes[2]
    apart = max(1, min(32, columns.cell * columns.stride // columns.up))  # neighbouring threads' loads
    cycles = max(((used + 1) * tile.cells + used / 2 + 2) / 4, tile.cells * apart + 0.75 * used)
    per_sample = math.ceil(planned.cells / (32 * tile.warps * tile.cells)) * math.ceil(planned.width / tile.width)
    warps = planned.planes * per_sample * tile.warps
    # A program takes a pool's places in turn, and others each get their own.
    least = _BUSY_WARPS if planned.tail.pools else _BUSY_WARPS / planned.places
    rounds = max(warps / planned.gpu.multiprocessors, least)
    return rounds * planned.places * planned.depth * cycles * (1 + _APART / tile.warps) / _CYCLES


def _write(region: Graph, found: Tail, gpu: Gpu) -> tuple[str, str]:
    conv = operands.only_convolution(region)
    planned = _plan(region, conv, tails.follow(Cutter(region), conv, found.pools), gpu)
    weights = f"direct_weight({variable(region, conv.weight)}, {conv.transposed})"
    configs = tilings("BP BC WARPS", *((32 * warps * cells, width, warps) for cells, width, warps in _tiles(planned)))
    return write(region, conv, planned, Method("plain multiply-adds", "conv_direct", weights, ("w",), configs))
