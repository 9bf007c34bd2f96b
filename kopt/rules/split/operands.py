"""Where a product's operands lie, and what it costs to split them beforehand."""

from kopt.graph.ir import Graph, Tensor
from kopt.graph.regions import Cutter
from kopt.rules.linear import RESHAPES, only_user


def before_copy(graph: Graph, operand: int) -> int:
    """The strided tensor that was copied only to merge its batch dimensions into this operand, else the operand."""
    node = graph.nodes[operand]
    if node.op in RESHAPES and len(graph.tensor(operand).shape) == 3:
        copy = next(node.reads())
        if graph.nodes[copy].name == "clone" and graph.tensor(copy).shape[-2:] == graph.tensor(operand).shape[-2:]:
            return next(graph.nodes[copy].reads())
    return operand


def copy_chain(cutter: Cutter, operand: int, user: int) -> list[int]:
    """The reshape, clone and expand that serve only to make this operand. The kernels read past them."""
    graph, chain = cutter.graph, []
    strided = before_copy(graph, operand)
    if strided != operand:
        copy = next(graph.nodes[operand].reads())
        if only_user(cutter, operand) != user or only_user(cutter, copy) != operand:
            return []
        chain = [operand, copy]
    elif graph.nodes[operand].op in RESHAPES and graph.nodes[next(graph.nodes[operand].reads())].name == "expand":
        chain, strided = [operand], next(graph.nodes[operand].reads())
    return [*chain, strided] if graph.nodes[strided].name == "expand" else chain


def fusible(tensor: Tensor, k_axis: int) -> bool:
    """Whether the rows need no padding and lie one after another. Inductor splits others in several passes."""
    axes = list(zip(tensor.shape, tensor.stride, strict=True))
    axes.append(axes.pop(k_axis))
    steps = [step for size, step in axes if size > 1]
    return tensor.shape[k_axis] % 32 == 0 and steps[-1] == 1 and steps == sorted(steps, reverse=True)


def split_cost(cutter: Cutter, operand: int, k_axis: int, frozen: bool) -> tuple[int, int]:
    """The memory traffic and the launches of a split pass.

    A frozen weight needs none. Where Inductor fuses the pass into the operand's maker, that only writes the halves too.
    """
    graph = cutter.graph
    strided = before_copy(graph, operand)
    tensor, maker = graph.tensor(strided), graph.nodes[graph.base(strided)]
    if operand in cutter.weight_only and frozen:
        return 0, 0
    if maker.op == "getitem":
        maker = graph.nodes[next(maker.reads())]
    generated = maker.kind == "pointwise" or "norm" in maker.name or "softmax" in maker.name
    if generated and fusible(tensor, k_axis) and operand not in cutter.weight_only:
        return tensor.nbytes, 0
    in_one_block = tensor.shape[k_axis] <= (16384 if tensor.stride[k_axis] == 1 else 1024)
    return tensor.nbytes * (2 if in_one_block else 3), 1
