"""How `kernels/cells.py` covers a convolution, and the draft around it, which `gemm_conv` and `direct_conv` share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from kopt.rules import emitter
from kopt.rules.conv import operands
from kopt.rules.conv.epilogues import Epilogue
from kopt.rules.conv.operands import MOST_IN_SAMPLE, in_3d
from kopt.rules.convolution import Convolution
from kopt.rules.draft import Call, Draft, Function, Hook, Role
from kopt.rules.hardware import Gpu
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import any_first, ceil_div, power_of_two

_LONGEST_CHAIN = 32  # as in the kernel, which adds up a larger pool in runs
_HOOKS = ("after_conv", "after_pool", "after_softmax")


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


class Geometry(Struct, frozen=True):
    """`padded` counts one group's input channels as packed, and `width` its output channels."""

    axes: tuple[Axis, ...]
    planes: int
    padded: int
    width: int
    epilogue: Epilogue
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
        in_runs = self.epilogue.stages[1] in ("mean", "sum") and self.places > _LONGEST_CHAIN
        return 2 + in_runs if self.epilogue.pools else min(4, power_of_two(self.axes[2].cell))

    @property
    def packed(self) -> int:
        return self.padded * math.prod(axis.size for axis in self.axes)

    @property
    def fits(self) -> bool:
        return 2 * self.packed < MOST_IN_SAMPLE


def geometry_of(graph: RuleGraph, conv: Convolution, epilogue: Epilogue) -> Geometry:
    y, (c_in, c_out) = graph.tensor(epilogue.start), conv.channels(graph)
    given = in_3d(conv.kernel), in_3d(conv.stride), in_3d(conv.padding, 0), in_3d(conv.dilation), in_3d(y.shape[2:])
    axes = []
    for kernel, step, padding, gap, out, window in zip(*given, epilogue.window, strict=True):
        stride, up, before = (1, step, gap * (kernel - 1) - padding) if conv.transposed else (step, 1, padding)
        # The count of windows is written as torch writes it, which cannot tell across a range that two forms are equal.
        cell, cells = (window, (out - window) // window + 1) if epilogue.pools else (up, ceil_div(out, up))
        low, shift = -(-before // up), -before % up
        axis = Axis(kernel, stride, up, gap, shift, up // math.gcd(up, gap), 0, cell, cells, out, low)
        axes.append(axis._replace(size=axis.reach))
    # With an odd width, Triton cannot tell that the pixels that it packs are neighbours.
    axes[2] = axes[2]._replace(size=2 * ceil_div(axes[2].size, 2))
    padded = 2 if c_in <= 2 else 4 if c_in <= 4 else math.ceil(c_in / 8) * 8
    return Geometry(tuple(axes), y.shape[0] * conv.groups, padded, c_out, epilogue, graph.gpu)


def draft(
    region: Region, geometry: Geometry, method: str, weights: Call, names: Sequence[str], own: Sequence[str] = ()
) -> Draft:
    """It lacks only its configs, and a kernel file with a `convolve`, whose last arguments are `own`.

    `weights` makes the tensors `names`.
    """
    conv, epilogue = operands.only_convolution(region), geometry.epilogue
    y, result = region.tensor(epilogue.start), region.tensor(region.outputs[0])
    hooks = [
        emitter.emit(region, name, [first], last, (*y.shape[:2], region.tensor(last).numel // math.prod(y.shape[:2])))
        for name, (first, last) in zip(_HOOKS, epilogue.chains, strict=True)
    ]
    fused = ", ".join(dict.fromkeys(region.op_names(epilogue.nodes[1:])))
    summary = f"{operands.describe(region, conv)} as {method}" + (f", with {fused}" if fused else "")
    switch = _switch(hooks)
    made = Draft(region, summary, hooks=[*hooks, switch], spatial_varies=conv.spatial_varies(region), role=Role.LAYER)
    bias = operands.prepare(made, region, conv, weights, names)
    last = result.shape[:2] == y.shape[:2] and operands.channels_last(result)
    arguments = [region.variable(conv.x), f"[{', '.join(names)}]", bias, switch.arguments, "geometry", "result", *own]
    made.run += [
        f"axes = {tuple(axis[:-1] for axis in geometry.axes)}",
        f"geometry = axes, {tuple(axis.low for axis in geometry.axes)}, {conv.groups}, {y.shape[1]}",
        f"result = {epilogue.stages}, torch.{'float32' if epilogue.over else result.dtype}, {last}",
        Call("convolve", [*arguments, "**config"], "y"),
    ]
    if epilogue.over:
        count = region.tensor(epilogue.chains[2][1]).numel // result.numel if epilogue.total == "mean" else 1
        made.run.append(f"y = (y.sum({epilogue.over}) / {count}).to(torch.{result.dtype})")
    made.run.append(f"return y.reshape({any_first(result.shape)})")
    return made


def _switch(hooks: Sequence[Hook]) -> Hook:
    """The kernel's one `epilogue`, which calls the chain that its last argument names."""
    names, place = [name for hook in hooks for name in hook.operands], "i0, i1, i2, n0, n1, n2"
    calls = [Call(hook.name, ["v", *hook.operands, place], "v", when=f'STAGE == "{hook.name}"') for hook in hooks]
    parameters = ["v", *names, place, "STAGE: tl.constexpr"]
    return Hook("epilogue", [Function("epilogue", parameters, [*calls, "return v"])], names)
