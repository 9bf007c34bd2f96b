"""max, min and their indices over an axis that is not the contiguous one."""

from collections.abc import Iterator, Sequence

from kopt.graph.ir import Node
from kopt.rules.draft import Call, Config, Draft
from kopt.rules.hardware import tilings
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Op
from kopt.rules.reductions.axes import around
from kopt.rules.reductions.fused import OPERAND, Fused, cut, upstream
from kopt.rules.shapes import any_first

_EXTREME = Op(("aten.max.dim", "aten.min.dim", "amax", "amin", "argmax", "argmin"), OPERAND)
# A thread walks a whole column, so there must be enough of them to keep memory busy.
LEAST_COLUMNS = 2**16
_LEAST_INNER = 128
_LEAST_LENGTH = 16


def extreme(graph: RuleGraph) -> Iterator[Draft]:
    for match in _EXTREME.find(graph):
        number, node, operand = match.root, graph.nodes[match.root], match["operand"]
        axes = around(graph.tensor(operand).shape, node)
        if axes is None or axes[0] * axes[2] < LEAST_COLUMNS or axes[2] < _LEAST_INNER or axes[1] < _LEAST_LENGTH:
            continue
        # A prologue is not rounded to 16 bits, so it would break the ties that eager sees.
        rounds = graph.tensor(operand).dtype != "float32"
        x, before = (operand, []) if rounds else upstream(graph, operand, number)
        fused = cut(graph, [*before, number], x, operand, number, 1 if node.tensor else len(graph.users[number]))
        if fused and (steps := fused.steps(axes)) and steps[2] == 1:
            yield _draft(fused, node, axes)


def _draft(fused: Fused, node: Node, axes: tuple[int, int, int]) -> Draft:
    region, hook = fused.region, fused.prologue(axes)
    names = ["indices" if region.tensor(i).dtype == "int64" else "values" for i in region.outputs]
    form = f"torch.{region.tensor(fused.operand).dtype}, {'max' in node.name}, {'indices' in names}"
    shape = any_first(region.tensor(region.outputs[0]).shape)
    return Draft(
        region,
        f"{node.name} over {axes[1]} elements, a column to a thread",
        kernels=["reductions.kernels.extremes"],
        hooks=[hook],
        configs=_tilings(axes[2]),
        run=[
            fused.view(axes),
            Call("extremes", ["x", form, hook.arguments, "**config"], "values, indices"),
            "return " + ", ".join(f"{name}.view{shape}" for name in names),
        ],
    )


def _tilings(inner: int) -> Sequence[Config]:
    """Rows that are not aligned cannot be loaded wide. Then a thread takes one lane, so that a warp's loads adjoin."""
    narrow, middle, wide = (min(lanes, 1 << (inner.bit_length() - 1)) for lanes in (256, 512, 1024))
    if inner % 4:
        return tilings("LANES UNROLL WARPS", *((lanes, 16, lanes // 32) for lanes in (middle, wide, narrow)))
    return tilings("LANES UNROLL WARPS", (middle, 8, middle // 128), (narrow, 16, 4), (wide, 4, wide // 128))
