"""cumsum and cumprod along any axis, with the flips that reverse them."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter
from kopt.rules.formulas import FLOATS
from kopt.rules.hardware import power_of_two, tilings
from kopt.rules.linear import only_user
from kopt.rules.proposal import Proposal
from kopt.rules.reductions.fused import Config, fuse, large_operand
from kopt.rules.reductions.layout import around

_SCANS = ("aten.cumsum.default", "aten.cumprod.default")
# A program scans its lanes from end to end, so there must be enough to fill the GPU. Inductor splits a few long rows.
LEAST_PROGRAMS = 256


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for number, node in enumerate(graph.nodes):
        if node.op not in _SCANS or (operand := large_operand(cutter, number)) is None:
            continue
        core, user = [number], only_user(cutter, number)
        if user is not None and only_user(cutter, operand) == number and _flips(graph, number, operand, user):
            core, operand = [operand, number, user], next(graph.nodes[operand].reads())
        elif user is not None and graph.nodes[user].name == "cat":  # Inductor scans straight into the joined tensor
            continue
        axes = around(graph.tensor(operand).shape, node.args[1])
        if axes is None or graph.tensor(number).dtype not in FLOATS or axes[1] >= 2**30:
            continue
        fused = fuse(cutter, core, operand)
        if fused and (steps := fused.steps(axes)) and (configs := _tilings(axes, steps)):
            hooks, reverse = [fused.prologue(axes), fused.epilogue(axes)], len(core) > 1
            form = f"{node.name == 'cumprod'}, {reverse}"
            call = f"scan(x, out, {form}, {hooks[0].arguments}, {hooks[1].arguments}, **tiling)"
            summary = f"{'reversed ' * reverse}{node.name} over {axes[1]} elements in one pass"
            yield fused.proposal("scan", summary, "scans", hooks, fused.launch(call, axes, axes), configs)


def _flips(graph: Graph, scan: int, *numbers: int) -> bool:
    """Whether these all flip the scan's dimension and no other."""
    dim, rank = graph.nodes[scan].args[1], len(graph.tensor(scan).shape)
    assert isinstance(dim, int)
    same = ((dim % rank,), (dim % rank - rank,))
    return all(graph.nodes[i].op == "aten.flip.default" and graph.nodes[i].args[1] in same for i in numbers)


def _tilings(axes: tuple[int, int, int], steps: tuple[int, ...]) -> list[Config]:
    outer, length, inner = axes
    whole = power_of_two(length)
    if inner == 1 and steps[1] == 1 and outer >= LEAST_PROGRAMS:
        rows = [(max(1, size // whole), min(size, whole), warps) for size, warps in ((2048, 4), (4096, 8), (1024, 4))]
    elif inner >= 32 and steps[2] == 1 and outer * inner >= 32 * LEAST_PROGRAMS:
        rows = [(min(lanes, power_of_two(inner)), min(2048 // lanes, whole), 4) for lanes in (128, 32)]
    else:
        rows = []
    return tilings("LANES BLOCK WARPS", *rows)
