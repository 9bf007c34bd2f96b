"""Sums taken before a product a[B, M, K] @ b[B, N, K].T, in place of sums over its result.

The original rounds many products, whose errors average out in the sum; here there is one. So it is computed in a wider
type (float32 for 16-bit types, else float64) and rounded once, at the end.
"""

import math

import torch


def spread(x, groups, dtype=torch.float64):
    """`x` broadcasts against the three groups of sizes that B, M and N are split into. Returns [B or 1, ...]."""
    own = [1] * (sum(map(len, groups)) - x.dim()) + list(x.shape)
    wanted, at = [], 0
    for sizes in groups:
        wanted.append(sizes if math.prod(own[at : at + len(sizes)]) > 1 else (1,) * len(sizes))
        at += len(sizes)
    return x.to(dtype).expand([n for sizes in wanted for n in sizes]).reshape([math.prod(s) for s in wanted])


def fold(x, axis, sizes, summed, dtype):
    """Sees one axis as several of these `sizes`, and sums over those numbered in `summed`."""
    if x.shape[axis] == 1:
        return x.to(dtype) * math.prod(sizes[i] for i in summed)
    x = x.unflatten(axis, sizes).sum([axis + i for i in summed], keepdim=True, dtype=dtype)
    return x.flatten(axis, axis + len(sizes) - 1)
