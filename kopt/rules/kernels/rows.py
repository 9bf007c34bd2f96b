"""Softmax and reductions along the rows of a float32 tile. `real` marks the columns that exist.

Exponentials are taken below each row's maximum, and a NaN reaches every result that it does in ATen.
"""

import triton
import triton.language as tl


@triton.jit
def softmax_rows(v, real, KIND: tl.constexpr):
    if KIND != "none":
        v = tl.where(real, v, float("-inf"))
        v -= tl.max(v, 1, keep_dims=True)
        powers = tl.exp(v)
        total = tl.sum(powers, 1, keep_dims=True)
        v = powers * (1.0 / total) if KIND == "softmax" else v - tl.log(total)
    return v


@triton.jit
def reduce_rows(v, real, KIND: tl.constexpr):
    """A column. For a mean it is the sum, which the caller divides."""
    if KIND == "sum" or KIND == "mean":
        result = tl.sum(tl.where(real, v, 0.0), 1, keep_dims=True)
    else:
        v = tl.where(real, -v if KIND == "min" else v, float("-inf"))
        result = tl.max(v, 1, keep_dims=True)
        if KIND == "logsumexp":
            peak = tl.where(tl.abs(result) < float("inf"), result, 0.0)
            result = peak + tl.log(tl.sum(tl.exp(v - peak), 1, keep_dims=True))
        else:
            result += tl.sum(tl.where(v != v, v, 0.0), 1, keep_dims=True)  # tl.max drops NaN
            result = -result if KIND == "min" else result
    return result
