"""max, min and their indices over an axis that is not the contiguous one."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Node
from kopt.graph.regions import Cutter
from kopt.rules.hardware import tilings
from kopt.rules.proposal import Proposal
from kopt.rules.reductions.fused import Config, Fused, cut, large_operand, upstream
from kopt.rules.reductions.layout import around

_OPS = ("max.dim", "min.dim", "amax.default", "amin.default", "argmax.default", "argmin.default")
# A thread walks a whole column, so there must be enough of them to keep memory busy.
LEAST_COLUMNS = 2**16
_LEAST_INNER = 128
_LEAST_LENGTH = 16


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for number, node in enumerate(graph.nodes):
        if node.op.removeprefix("aten.") not in _OPS or (operand := large_operand(cutter, number)) is None:
            continue
        axes = around(graph.tensor(operand).shape, node.args[1] if len(node.args) > 1 else node.kwargs.get("dim"))
        if axes is None or axes[0] * axes[2] < LEAST_COLUMNS or axes[2] < _LEAST_INNER or axes[1] < _LEAST_LENGTH:
            continue
        # A prologue is not rounded to 16 bits, so it would break the ties that eager sees.
        rounds = graph.tensor(operand).dtype != "float32"
        x, before = (operand, []) if rounds else upstream(cutter, operand, number)
        fused = cut(cutter, [*before, number], x, operand, number, 1 if node.tensor else len(cutter.users[number]))
        if fused and (steps := fused.steps(axes)) and steps[2] == 1:
            yield _write(fused, node, axes)


def _write(fused: Fused, node: Node, axes: tuple[int, int, int]) -> Proposal:
    region, hook = fused.region, fused.prologue(axes)
    names = ["indices" if region.tensor(i).dtype == "int64" else "values" for i in region.outputs]
    form = f"torch.{region.tensor(fused.operand).dtype}, {'max' in node.name}, {'indices' in names}"
    shape = (-1, *region.tensor(region.outputs[0]).shape[1:])
    run = [
        fused.view(axes),
        f"values, indices = extremes(x, {form}, {hook.arguments}, **tiling)",
        "return " + ", ".join(f"{name}.view{shape}" for name in names),
    ]
    summary = f"{node.name} over {axes[1]} elements, a column to a thread"
    return fused.proposal("extreme", summary, "extremes", [hook], run, _tilings(axes[2]))


def _tilings(inner: int) -> list[Config]:
    """Rows that are not aligned cannot be loaded wide. Then a thread takes one lane, so that a warp's loads adjoin."""
    narrow, middle, wide = (min(lanes, 1 << (inner.bit_length() - 1)) for lanes in (256, 512, 1024))
    if inner % 4:
        return tilings("LANES UNROLL WARPS", *((lanes, 16, lanes // 32) for lanes in (middle, wide, narrow)))
    return tilings("LANES UNROLL WARPS", (middle, 8, middle // 128), (narrow, 16, 4), (wide, 4, wide // 128))
