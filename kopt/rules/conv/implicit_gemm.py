"""Dense, grouped and transposed convolutions as implicit products on 16-bit tensor cores, with their tails fused."""

import math
from collections.abc import Iterator, Sequence

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names, variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import emitter, source
from kopt.rules.conv import operands, plan, tails
from kopt.rules.conv.plan import Plan
from kopt.rules.hardware import architecture
from kopt.rules.proposal import Proposal
from kopt.rules.source import Hook

_HOOKS = ("after_conv", "after_pool", "after_softmax")
# An input that stays in L2 is cheap to read twice, and a small sample has few pixels to guess its peak from.
_GUESS_FROM_BYTES, _GUESS_FROM_PIXELS = 2**25, 1024


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    if architecture(environment) < 80:
        return
    graph, tf32 = cutter.graph, environment.precision["conv"] == "tf32"
    for conv in operands.convolutions(cutter):
        if operands.is_depthwise(graph, conv):
            continue
        halves = plan.forms(graph, conv, tf32)
        for tail in (tails.follow(cutter, conv, pools=True), tails.follow(cutter, conv, pools=False), tails.bare(conv)):
            planned = plan.make(graph, conv, tail)
            if not planned.fits or (environment.device == "cuda" and not plan.can_win(graph, conv, planned, halves[0])):
                continue
            if site := cutter.cut(tail.nodes):
                region = extract(graph, site)
                text, summary = _write(region, tail.pools, halves, environment.arch == "sm_90")
                yield Proposal("gemm_conv", site, text, summary, uses_triton=True)
                break


def _write(region: Graph, pools: bool, halves: list[int], hopper: bool) -> tuple[str, str]:
    conv = operands.only_convolution(region)
    tail = tails.follow(Cutter(region), conv, pools)
    planned = plan.make(region, conv, tail)
    x, y, result = (region.tensor(i) for i in (conv.x, conv.node, region.outputs[0]))
    hooks = [
        emitter.emit(region, name, [first], last, (*y.shape[:2], region.tensor(last).numel // math.prod(y.shape[:2])))
        for name, (first, last) in zip(_HOOKS, tail.chains, strict=True)
    ]
    switch = _switch(hooks)
    packing = f"{operands.weight_and_bias(region, conv)}, {conv.groups}, {planned.padded}, {conv.transposed}"
    prepare = [*source.replay(region, operands.parameters(conv)), f"w, scales, bias = pack_weight({packing})"]
    last = result.shape[:2] == y.shape[:2] and operands.channels_last(result)
    guess = x.nbytes > _GUESS_FROM_BYTES and math.prod(x.shape[2:]) >= _GUESS_FROM_PIXELS
    run = [
        f"hooked = {switch.arguments}",
        f"axes = {tuple(axis[:-1] for axis in planned.axes)}",
        f"lows, stages = {tuple(axis.low for axis in planned.axes)}, {tail.stages}",
        f"options = {conv.groups}, torch.{result.dtype}, {last}, {guess}",
        f"y = convolve({variable(region, conv.x)}, (w, scales, bias), hooked, axes, lows, stages, *options, **tiling)",
        *_finish(region, planned),
    ]
    parts = source.entry_points(region, prepare, ["w", "scales", "bias"], run, ["**tiling"], hooks)
    fused = ", ".join(dict.fromkeys(op_names(region, tail.nodes[1:])))
    summary = f"{operands.describe(region, conv)} as an implicit product" + (f", with {fused}" if fused else "")
    parts = [source.configs(plan.configs(planned, halves, hopper)), *parts]
    return source.module(f"{summary}.", parts, ["conv_gemm"], [*hooks, switch]), summary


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
