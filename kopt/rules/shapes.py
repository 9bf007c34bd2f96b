"""Arithmetic on sizes, and reading the arguments that name sizes and dimensions."""

import math
from collections.abc import Sequence

from kopt.graph.ir import Arg, Node, Tensor
from kopt.graph.open_sizes import varies


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def ceil_div(size: int, step: int) -> int:
    """Unlike `math.ceil(size / step)`, it keeps the formula of a size that varies."""
    return (size + step - 1) // step


def integers(arg: Arg) -> tuple[int, ...]:
    """Those in an argument that is one value or several."""
    return tuple(value for value in (arg if isinstance(arg, tuple) else (arg,)) if isinstance(value, int))


def per_axis(arg: Arg, rank: int) -> tuple[int, ...]:
    """ATen lets one value stand for every axis."""
    values = integers(arg)
    return values * rank if len(values) == 1 else values


def reduced_dims(node: Node, rank: int) -> set[int]:
    """The dimensions that a reduction, a softmax or a scan works along. To name none is to name all."""
    named = integers(node.args[1] if len(node.args) > 1 else node.kwargs.get("dim"))
    return {dim % max(rank, 1) for dim in named} or set(range(rank))


def varies_only_along(operand: Tensor, rank: int, dim: int | None) -> bool:
    """For an operand that broadcasts against `rank` dimensions."""
    return all(size == 1 or i == dim for i, size in enumerate(operand.shape, rank - len(operand.shape)))


def any_first(shape: Sequence[int]) -> tuple[int, ...]:
    """A shape to view a result in, which leaves the first size to the tensor so that a later build can reuse it.

    Across a range it is the shape itself, since torch cannot tell that a sum such as `past + 1` divides a product.
    """
    return (-1, *shape[1:]) if shape and not varies(shape) else tuple(shape)


def dense(shape: Sequence[int], dtype: str, device: str, channels_last: bool = False) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [math.prod(shape[j] for j in order[order.index(i) + 1 :]) for i in range(len(shape))]
    return Tensor(tuple(shape), tuple(strides), dtype, device)
