"""From a rotary embedding back to the columns of a product that it turns, through transposes and a head's norm."""

import math

from msgspec import Struct

from kopt.graph.ir import Tensor
from kopt.graph.open_sizes import varies
from kopt.rules.linear import Linear, as_linear
from kopt.rules.matching import RuleGraph
from kopt.rules.matmul import columns
from kopt.rules.matmul.norms import Norm, norm_at
from kopt.rules.matmul.rotations import Rotation
from kopt.rules.pointwise import is_cast
from kopt.rules.shapes import integers


class Heads(Struct, frozen=True):
    """The queries or the keys. `nodes` lead from the product to the rotation's result.

    The product's rows are `length` positions for each of a batch. `axes` are the result's for the batch, the position
    and the head, counted from the end, with None for one that it lacks.

    If it is interleaved, its heads lie `pitch` columns apart and `columns` are the first one's. Otherwise `pitch` is 0.
    """

    linear: Linear
    columns: range
    norm: Norm | None
    rotation: Rotation
    nodes: frozenset[int]
    axes: tuple[int | None, int | None, int | None]
    length: int
    pitch: int

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        """Along the three axes, for a tensor that broadcasts against the result."""
        has = (axis is not None and -axis <= len(tensor.shape) and tensor.shape[axis] > 1 for axis in self.axes)
        return tuple(tensor.stride[axis] if axis and there else 0 for axis, there in zip(self.axes, has, strict=True))


def heads_of(graph: RuleGraph, rotation: Rotation) -> Heads | None:
    norm: Norm | None = None
    number, nodes = rotation.head, set(rotation.nodes)
    order = list(range(len(graph.tensor(number).shape)))  # for each of the result's axes, that of node `number`
    while not (linear := as_linear(graph, graph.base(number))):
        shape, turn = graph.tensor(number).shape, _permutation(graph, number)
        if is_cast(graph, number) or (turn and turn[-1] == len(shape) - 1):
            nodes.add(number)
            number, order = graph.operand(number), [turn[axis] for axis in order] if turn else order
        elif norm is None and (norm := norm_at(graph, number, shape[-1:])) and graph.tensor(norm.x).shape == shape:
            nodes.update(norm.nodes)
            number = norm.x
        else:
            return None
    if len(graph.tensor(linear.node).shape) != 2:
        return None
    view, (m, n) = graph.tensor(number), graph.tensor(linear.node).shape
    # From the innermost: the heads, if there are several, and then the rows.
    axes = sorted((view.stride[axis], view.shape[axis], i - len(order)) for i, axis in enumerate(order[:-1]))
    axes = [axis for axis in axes if axis[1] > 1]
    has_heads = axes and (axes[0][0] == view.shape[-1] != n or axes[0][0] * axes[0][1] == n)
    heads = axes.pop(0) if has_heads else None
    pitch = heads[0] if heads and heads[0] != view.shape[-1] else 0
    steps, sizes, places = ([axis[i] for axis in axes] for i in range(3))
    if not 0 < len(axes) < 3 or steps != [n, n * sizes[0]][: len(axes)] or math.prod(sizes) != m:
        return None
    found = columns.columns(graph, number, linear.node, pitch)
    if found is None or view.stride[-1] != 1 or varies(view.shape[-1]):
        return None
    while number != linear.node:
        nodes.add(number)
        number = graph.operand(number)
    where = (places[1] if places[1:] else None, places[0], heads and heads[2])
    return Heads(linear, found, norm, rotation, frozenset(nodes), where, sizes[0], pitch)


def _permutation(graph: RuleGraph, number: int) -> list[int]:
    """The operand's axis for each of the node's. Empty for any other op."""
    node, rank = graph.nodes[number], len(graph.tensor(number).shape)
    if node.op == "aten.permute.default":
        return [axis % rank for axis in integers(node.args[1])]
    if node.op == "aten.transpose.int":
        a, b = (axis % rank for arg in node.args[1:] for axis in integers(arg))
        return [{a: b, b: a}.get(axis, axis) for axis in range(rank)]
    return []
