"""Where a product's operands lie, and what it costs to split them beforehand."""

from kopt.graph.ir import Tensor
from kopt.rules.linear import RESHAPES
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Op, Value

_MERGED = Op(RESHAPES, Op("clone", Value("strided"), name="copy"))
_EXPANDED = Op(RESHAPES, Op("expand"))


def before_copy(graph: RuleGraph, operand: int) -> int:
    """The strided tensor that was copied only to merge its batch dimensions into this operand, else the operand."""
    match, shape = _MERGED.at(graph, operand), graph.tensor(operand).shape
    merges_batch = match and len(shape) == 3 and graph.tensor(match["copy"]).shape[-2:] == shape[-2:]
    return match["strided"] if match and merges_batch else operand


def copy_chain(graph: RuleGraph, operand: int, user: int) -> list[int]:
    """The reshape, clone and expand that serve only to make this operand. The kernels read past them."""
    if (strided := before_copy(graph, operand)) == operand:
        return list(match.nodes) if (match := _EXPANDED.at(graph, operand)) else []
    copy = graph.operand(operand)
    if graph.only_user(operand) != user or graph.only_user(copy) != operand:
        return []
    return [operand, copy, *[strided] * (graph.nodes[strided].name == "expand")]


def fusible(tensor: Tensor, k_axis: int) -> bool:
    """Whether the rows need no padding and lie one after another. Inductor splits others in several passes."""
    axes = list(zip(tensor.shape, tensor.stride, strict=True))
    axes.append(axes.pop(k_axis))
    steps = [step for size, step in axes if size > 1]
    return tensor.shape[k_axis] % 32 == 0 and steps[-1] == 1 and steps == sorted(steps, reverse=True)


def split_cost(graph: RuleGraph, operand: int, k_axis: int) -> tuple[int, int]:
    """The memory traffic and the launches of a split pass.

    A frozen weight needs none. Where Inductor fuses the pass into the operand's maker, that only writes the halves too.
    """
    strided = before_copy(graph, operand)
    tensor, maker = graph.tensor(strided), graph.nodes[graph.base(strided)]
    if operand in graph.weight_only and graph.environment.frozen:
        return 0, 0
    if maker.op == "getitem":
        maker = graph.nodes[next(maker.reads())]
    generated = maker.kind == "pointwise" or "norm" in maker.name or "softmax" in maker.name
    if generated and fusible(tensor, k_axis) and operand not in graph.weight_only:
        return tensor.nbytes, 0
    in_one_block = tensor.shape[k_axis] <= (16384 if tensor.stride[k_axis] == 1 else 1024)
    return tensor.nbytes * (2 if in_one_block else 3), 1
