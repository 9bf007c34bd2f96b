"""The source around `kernels/conv_cells.py`, which every rule that multiplies a convolution's cells shares."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from kopt.graph.ir import Graph
from kopt.graph.printing import op_names, variable
from kopt.rules import emitter, source
from kopt.rules.conv import operands
from kopt.rules.conv.plan import Plan
from kopt.rules.convolution import Convolution
from kopt.rules.source import Hook

_HOOKS = ("after_conv", "after_pool", "after_softmax")


class Method(Struct, frozen=True):
    """A kernel file with a `convolve`. The call `weights` gives the tensors `names`, and `own` follows the options."""

    name: str
    kernel: str
    weights: str
    names: tuple[str, ...]
    configs: Iterable[Mapping[str, int]]
    own: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()


def write(region: Graph, conv: Convolution, planned: Plan, method: Method) -> tuple[str, str]:
    """The source, and its summary."""
    tail, y, result = planned.tail, region.tensor(conv.node), region.tensor(region.outputs[0])
    hooks = [
        emitter.emit(region, name, [first], last, (*y.shape[:2], region.tensor(last).numel // math.prod(y.shape[:2])))
        for name, (first, last) in zip(_HOOKS, tail.chains, strict=True)
    ]
    switch = _switch(hooks)
    prepare, prepared, bias = operands.preparing(region, conv, method.names, method.weights)
    weights, dtype = f"[{', '.join(method.names)}]", "float32" if tail.over else result.dtype
    given = ", ".join([variable(region, conv.x), weights, bias, "hooked, geometry, result", *method.own])
    last = result.shape[:2] == y.shape[:2] and operands.channels_last(result)
    run = [
        f"hooked = {switch.arguments}",
        f"axes = {tuple(axis[:-1] for axis in planned.axes)}",
        f"geometry = axes, {tuple(axis.low for axis in planned.axes)}, {conv.groups}, {y.shape[1]}",
        f"result = {tail.stages}, torch.{dtype}, {last}",
        f"y = convolve({given}, **tiling)",
        *_finish(region, planned),
    ]
    parts = source.entry_points(region, prepare, prepared, run, ["**tiling"], hooks)
    fused = ", ".join(dict.fromkeys(op_names(region, tail.nodes[1:])))
    summary = f"{operands.describe(region, conv)} as {method.name}" + (f", with {fused}" if fused else "")
    parts = [*method.constants, source.configs(method.configs), *parts]
    return source.module(f"{summary}.", parts, [method.kernel], [*hooks, switch]), summary


def _switch(hooks: Sequence[Hook]) -> Hook:
    """The kernel's one `epilogue`, which calls the chain that its last argument names."""
    names, place = tuple(name for hook in hooks for name in hook.operands), "i0, i1, i2, n0, n1, n2"
    body = []
    for hook in hooks:
        body += [f'if STAGE == "{hook.name}":', f"    v = {hook.name}({', '.join(['v', *hook.operands, place])})"]
    text = source.function("epilogue", ["v", *names, place, "STAGE: tl.constexpr"], [*body, "return v"])
    return Hook("epilogue", f"@triton.jit\n{text}", names, (), (), ())


def _finish(region: Graph, planned: Plan) -> list[str]:
    tail, result = planned.tail, region.tensor(region.outputs[0])
    lines = []
    if tail.over:
        count = region.tensor(tail.chains[2][1]).numel // result.numel if tail.total == "mean" else 1
        lines.append(f"y = (y.sum({tail.over}) / {count}).to(torch.{result.dtype})")
    return [*lines, f"return y.reshape({(-1, *result.shape[1:]) if result.shape else ()})"]
