"""cumsum and cumprod along any axis, with the flips that reverse them."""

from collections.abc import Iterator, Sequence

from kopt.rules.draft import Call, Config, Draft
from kopt.rules.hardware import tilings
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Op, Value
from kopt.rules.pointwise import FLOATS
from kopt.rules.reductions.axes import around
from kopt.rules.reductions.fused import OPERAND, Fused, fuse
from kopt.rules.shapes import integers, power_of_two, reduced_dims

_SCAN = Op(("aten.cumsum.default", "aten.cumprod.default"), OPERAND)
_REVERSED = Op("flip", Op(_SCAN.ops, Op("flip", Value("operand"), private=True)))
# A program scans its lanes from end to end, so there must be enough to fill the GPU. Inductor splits a few long rows.
LEAST_PROGRAMS = 256


def scan(graph: RuleGraph) -> Iterator[Draft]:
    for match in _SCAN.find(graph):
        node, user = graph.nodes[match.root], graph.only_user(match.root)
        if user is not None and graph.nodes[user].name == "cat":  # Inductor scans straight into the joined tensor
            continue
        axes = around(graph.tensor(match["operand"]).shape, node)
        if axes is None or graph.tensor(match.root).dtype not in FLOATS or axes[1] >= 2**30:
            continue
        flipped = None if user is None else _REVERSED.at(graph, user)
        whole = flipped if flipped and _flips_its_dimension(graph, *flipped.nodes) else match
        fused = fuse(graph, whole.nodes, whole["operand"])
        if fused and (steps := fused.steps(axes)) and (configs := _tilings(axes, steps)):
            yield _draft(fused, node.name, whole is flipped, axes, configs)


def _draft(fused: Fused, name: str, reverse: bool, axes: tuple[int, int, int], configs: Sequence[Config]) -> Draft:
    hooks = [fused.prologue(axes), fused.epilogue(axes)]
    call = Call("scan", ["x", "out", name == "cumprod", reverse, *(hook.arguments for hook in hooks), "**config"])
    return Draft(
        fused.region,
        f"{'reversed ' * reverse}{name} over {axes[1]} elements in one pass",
        kernels=["reductions.kernels.scans"],
        hooks=hooks,
        configs=configs,
        run=fused.launch(call, axes, axes),
    )


def _flips_its_dimension(graph: RuleGraph, before: int, number: int, after: int) -> bool:
    rank = len(graph.tensor(number).shape)
    flipped = [{dim % rank for dim in integers(graph.nodes[i].args[1])} for i in (before, after)]
    return flipped == [reduced_dims(graph.nodes[number], rank)] * 2


def _tilings(axes: tuple[int, int, int], steps: tuple[int, ...]) -> Sequence[Config]:
    outer, length, inner = axes
    whole = power_of_two(length)
    if inner == 1 and steps[1] == 1 and outer >= LEAST_PROGRAMS:
        rows = [(max(1, size // whole), min(size, whole), warps) for size, warps in ((2048, 4), (4096, 8), (1024, 4))]
    elif inner >= 32 and steps[2] == 1 and outer * inner >= 32 * LEAST_PROGRAMS:
        rows = [(min(lanes, power_of_two(inner)), min(2048 // lanes, whole), 4) for lanes in (128, 32)]
    else:
        rows = []
    return tilings("LANES BLOCK WARPS", *rows)
