"""Dense, grouped and transposed convolutions as implicit products on 16-bit tensor cores, with their tails fused."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules.conv import operands, plan, tails
from kopt.rules.conv.writing import Method, write
from kopt.rules.hardware import Gpu, gpu_of
from kopt.rules.proposal import TIES_TO_EVEN, Proposal

# An input that stays in L2 is cheap to read twice, and a small sample has few pixels to guess its peak from.
_GUESS_FROM_BYTES, _GUESS_FROM_PIXELS = 2**25, 1024


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    if (gpu := gpu_of(environment)).arch < 80:
        return
    graph, tf32 = cutter.graph, environment.precision["conv"] == "tf32"
    for conv in operands.convolutions(cutter):
        if operands.is_depthwise(graph, conv):
            continue
        halves = plan.forms(graph, conv, tf32)
        for tail in tails.choices(cutter, conv):
            planned = plan.make(graph, conv, tail, gpu)
            can_win = environment.device != "cuda" or plan.can_win(graph, conv, planned, halves[0], environment.frozen)
            if not (planned.fits and can_win):
                continue
            if site := cutter.cut(tail.nodes):
                region = extract(graph, site)
                text, summary = _write(region, tail.pools, halves, gpu, environment.arch == "sm_90")
                yield Proposal("gemm_conv", site, text, summary, uses_triton=True)
                break


def _write(region: Graph, pools: bool, halves: list[int], gpu: Gpu, hopper: bool) -> tuple[str, str]:
    conv = operands.only_convolution(region)
    planned, x = plan.make(region, conv, tails.follow(Cutter(region), conv, pools), gpu), region.tensor(conv.x)
    packing = f"{variable(region, conv.weight)}, {conv.groups}, {planned.padded}, {conv.transposed}"
    guess = x.nbytes > _GUESS_FROM_BYTES and math.prod(x.shape[2:]) >= _GUESS_FROM_PIXELS
    configs = plan.configs(planned, halves, hopper)
    away, constants = ("TIES_AWAY", (TIES_TO_EVEN,)) if x.dtype == "float32" and 1 in halves else ("False", ())
    scaled = x.dtype == "float32"
    weights = f"scale_weight({packing}, {max(halves)}, {away})" if scaled else f"pack_weight({packing})"
    names = ("w", "whole", "filters") if scaled else ("w",)
    method = Method("an implicit product", "conv_gemm", weights, names, configs, (f"({guess}, {away})",), constants)
    return write(region, conv, planned, method)
