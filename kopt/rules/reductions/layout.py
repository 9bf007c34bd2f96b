"""Seeing a tensor through a kernel's few axes."""

import math
from collections.abc import Sequence

from kopt.graph.ir import Arg, Tensor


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


def around(shape: Sequence[int], dims: Arg) -> tuple[int, int, int] | None:
    """(outer, R, inner), where R is the adjacent dimensions `dims`. No dimensions means all of them, as in ATen."""
    given = dims if isinstance(dims, tuple) else () if dims is None else (dims,)
    chosen = sorted(dim % len(shape) for dim in given if isinstance(dim, int)) or list(range(len(shape)))
    first, end = chosen[0], chosen[-1] + 1
    if any(shape[dim] > 1 for dim in range(first, end) if dim not in chosen):
        return None
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])
