"""Seeing a tensor through a kernel's few axes."""

import math
from collections.abc import Sequence

from kopt.graph.ir import Node, Tensor
from kopt.rules.shapes import reduced_dims


def steps(tensor: Tensor, axes: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of `tensor.view(axes)`, or None where that needs a copy. An axis of one element gets 0."""
    dims = [(size, step) for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1]
    found, size, step = [], 1, 0
    for length in reversed(axes):
        if size == 1 and length > 1:
            size, step = dims.pop()
        while size % length:
            outer, outer_step = dims.pop()
            if outer_step != size * step:
                return None
            size *= outer
        found.append(step if length > 1 else 0)
        size, step = size // length, step * length
    return tuple(reversed(found))


def around(shape: Sequence[int], node: Node) -> tuple[int, int, int] | None:
    """(outer, R, inner), where R is the dimensions that the node works along. None unless those are adjacent."""
    chosen = sorted(reduced_dims(node, len(shape)))
    first, end = chosen[0], chosen[-1] + 1
    if any(shape[dim] > 1 for dim in range(first, end) if dim not in chosen):
        return None
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
