"""How the implicit product covers one convolution: its cells, its tilings, and whether it can win."""

import math
from typing import NamedTuple

from msgspec import Struct

from kopt.graph.ir import Graph
from kopt.rules.conv.operands import MOST_IN_SAMPLE, channels_last, in_3d
from kopt.rules.conv.tails import Tail
from kopt.rules.convolution import Convolution
from kopt.rules.hardware import HOPPER_BYTES, Gpu, power_of_two, tilings

# Rough rates of an H100, per microsecond. They decide only what is worth a trial.
_GATHERED_BYTES, _HALF_FLOPS, _TF32_FLOPS, _PLAIN_FLOPS = 6e6, 500e6, 330e6, 35e6
_LAUNCHES_US, _PREPARE_US, _SHORTEST_US = 8, 2, 30
_SHARED_BYTES = 96 * 1024  # fits every GPU from sm_80, and lets two programs share one of Hopper's multiprocessors
_LONGEST_CHAIN = 32  # as in the kernel, which adds up a larger pool in runs
_KEYWORDS = "HALVES BP BC BK WARPS STAGES"


class Axis(NamedTuple):
    """One spatial axis, in the kernel's order. `low` is the padding that comes first in the packed input."""

    kernel: int
    stride: int
    up: int
    gap: int
    shift: int
    period: int
    size: int
    cell: int
    cells: int
    out: int
    low: int

    @property
    def reach(self) -> int:
        """How much of the packed input its cells read."""
        return ((self.cells * self.cell - 1) * self.stride + (self.kernel - 1) * self.gap + self.shift) // self.up + 1


class Plan(Struct, frozen=True):
    """`padded` counts one group's input channels as packed, and `width` its output channels."""

    axes: tuple[Axis, ...]
    planes: int
    padded: int
    width: int
    tail: Tail
    gpu: Gpu

    @property
    def cells(self) -> int:
        return math.prod(axis.cells for axis in self.axes)

    @property
    def places(self) -> int:
        return math.prod(axis.cell for axis in self.axes)

    @property
    def depth(self) -> float:
        """The mean length of an output's sum."""
        return self.padded * math.prod(axis.kernel / axis.up for axis in self.axes)

    @property
    def live(self) -> int:
        """How many tiles of results a program holds at once."""
        in_runs = self.tail.stages[1] in ("mean", "sum") and self.places > _LONGEST_CHAIN
        return 2 + in_runs if self.tail.pools else min(4, power_of_two(self.axes[2].cell))

    @property
    def packed(self) -> int:
        return self.padded * math.prod(axis.size for axis in self.axes)

    @property
    def fits(self) -> bool:
        return 2 * self.packed < MOST_IN_SAMPLE


def make(graph: Graph, conv: Convolution, tail: Tail, gpu: Gpu) -> Plan:
    y, (c_in, c_out) = graph.tensor(conv.node), conv.channels(graph)
    given = in_3d(conv.kernel), in_3d(conv.stride), in_3d(conv.padding, 0), in_3d(conv.dilation), in_3d(y.shape[2:])
    axes = []
    for kernel, step, padding, gap, out, window in zip(*given, tail.window, strict=True):
        stride, up, before = (1, step, gap * (kernel - 1) - padding) if conv.transposed else (step, 1, padding)
        cell, cells = (window, out // window) if tail.pools else (up, math.ceil(out / up))
        low, shift = -(-before // up), -before % up
        axis = Axis(kernel, stride, up, gap, shift, up // math.gcd(up, gap), 0, cell, cells, out, low)
        axes.append(axis._replace(size=axis.reach))
    # With an odd width, Triton cannot tell that the pixels that it packs are neighbours.
    axes[2] = axes[2]._replace(size=axes[2].size + axes[2].size % 2)
    padded = 2 if c_in <= 2 else 4 if c_in <= 4 else math.ceil(c_in / 8) * 8
    return Plan(tuple(axes), y.shape[0] * conv.groups, padded, c_out, tail, gpu)


def forms(graph: Graph, conv: Convolution, tf32: bool) -> list[int]:
    """How many halves an operand may take, the faster first."""
    if graph.tensor(conv.x).dtype != "float32":
        return [1]
    # Here cuDNN sometimes picks a plain float32 kernel even with TF32 on, and the gates then ask for its accuracy.
    doubtful = conv.rank == 3 or conv.transposed or conv.groups > 1 or min(conv.channels(graph)) < 16
    return [2] if not tf32 else [1, 2] if doubtful else [1]


def configs(plan: Plan, halves: list[int], hopper: bool) -> list[dict[str, int]]:
    """The largest tile that the registers hold, and smaller ones, of which more run at once."""
    chosen = [_tiling(plan, halves[0], registers) for registers in (128, 64)]
    fills_128 = plan.width == 128 if plan.tail.mixes_channels else plan.width % 128 == 0
    if plan.padded == 8 and halves[0] == 1:  # asynchronous copies of 16 bytes bypass L1, where these taps overlap
        chosen.append((*chosen[1][:-1], 1))
    elif hopper and halves[0] == 1 and plan.depth >= 512 and plan.live <= 2 and fills_128:
        chosen.append((1, 256 // plan.live, 128, 64, 8, 4))  # one program a multiprocessor, which reads L2 least
    chosen += [_tiling(plan, count, 128) for count in halves[1:]]
    return tilings(_KEYWORDS, *chosen)


def _tiling(plan: Plan, halves: int, registers: int) -> tuple[int, ...]:
    """`registers` is what each thread may spend on accumulators."""
    live = plan.live + 2 * (halves - 1)
    bc = max(16, power_of_two(plan.width))
    if not plan.tail.mixes_channels:
        bc = min(bc, 128 if live == 1 and -plan.width % 128 < 64 else 64 if live < 4 else 32)
    bp = 256 if registers > 64 and halves == 1 and (plan.tail.pools or plan.live == 1) else 128
    while bp > 64 and (bp * bc * live > 128 * registers or _wasteful(plan, bp)):
        bp //= 2
    warps = 4 if bp * bc * live <= 128 * registers else 8
    # A step of the sum costs its length, padding included, and a little more.
    bk = 64 if plan.padded % 64 == 0 else min((64, 32, 16), key=lambda step: math.ceil(plan.depth / step) * (step + 8))
    while bk > 16 and 3 * (bp + bc) * bk * 2 * halves > _SHARED_BYTES:
        bk //= 2
    roomy = 4 * (bp + bc) * bk * 2 * halves <= _SHARED_BYTES * registers // 128 and plan.depth > 4 * bk
    return halves, bp, bc, bk, warps, 4 if roomy else 3 if plan.depth > bk else 2


def _wasteful(plan: Plan, bp: int) -> bool:
    tiles = math.ceil(plan.cells / bp)
    return tiles * bp > 1.25 * plan.cells or plan.planes * tiles < 2 * plan.gpu.multiprocessors


def can_win(graph: Graph, conv: Convolution, plan: Plan, halves: int, frozen: bool) -> bool:
    """Whether a roofline estimate puts it well ahead of cuDNN with its copies and passes."""
    x, y, result = (graph.tensor(i) for i in (conv.x, conv.node, plan.tail.nodes[-1]))
    (c_in, c_out), wide = conv.channels(graph), x.dtype == "float32"
    if conv.taps == 1 and not wide:  # a plain product, which needs no packing
        return False
    tiles, packed = plan.planes * math.ceil(plan.cells / 64), plan.planes * plan.packed * 2 * halves
    terms = tiles * 64 * plan.places * max(16, plan.depth)
    product = max(
        2 * terms * math.ceil(c_out / 16) * 16 * (2 * halves - 1) / _HALF_FLOPS,
        2 * terms * halves * math.ceil(c_out / 128) / _GATHERED_BYTES,
        (packed + result.nbytes) / HOPPER_BYTES,
    )
    programs = tiles * math.ceil(c_out / 128) * (1 if plan.tail.pools else plan.places)
    ours = _LAUNCHES_US + (x.nbytes + packed) / HOPPER_BYTES + product * max(1, plan.gpu.multiprocessors / programs)

    rate = _TF32_FLOPS * (1 if wide else 2) * min(1, c_in / 32) * min(1, c_out / 64)
    rate = _PLAIN_FLOPS if halves == 2 else max(_PLAIN_FLOPS, rate / (2 if conv.transposed or conv.rank == 3 else 1))
    # Inductor keeps 2-D convolutions channels last, so it copies only at the model's edges.
    copies = not channels_last(x) and (conv.rank != 2 or graph.nodes[conv.x].is_input)
    passes = copies or conv.bias is not None or len(plan.tail.nodes) > 1 or conv.node in graph.outputs
    extra = 2 * x.nbytes * copies + (y.nbytes + result.nbytes) * passes
    theirs = max(conv.flops(graph) / rate, (x.nbytes + y.nbytes) / HOPPER_BYTES) + extra / HOPPER_BYTES
    if not frozen:  # every call packs the weight, and lays one of several taps out for cuDNN
        preparing = _PREPARE_US + 2 * graph.tensor(conv.weight).nbytes / HOPPER_BYTES
        ours, theirs = ours + preparing * (1.5 if wide else 1), theirs + preparing * (conv.taps > 1)
    return theirs > max(_SHORTEST_US, 1.2 * ours)
