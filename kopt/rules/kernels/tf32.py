"""Rounds float32 to TF32, as cuDNN does, and splits it in two such parts. Tensor cores would truncate it."""

import triton
import triton.language as tl


@triton.jit
def truncated(x):
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def to_tf32(x):
    """The largest values are truncated, since they would round to an infinity."""
    bits = x.to(tl.int32, bitcast=True)
    return truncated(tl.where(tl.abs(x) < 3.4e38, bits + 0x1000, bits).to(tl.float32, bitcast=True))


@triton.jit
def split_tf32(x, high):
    """`high` and what it leaves of x. An infinity goes in the second, or it would meet a low part of any sign."""
    high = tl.where(tl.abs(x) < float("inf"), high, tl.clamp(x, -1.0, 1.0))
    return high, to_tf32(x - high)


@triton.jit
def tf32_products(a, b_high, b_low):
    """a @ b.T to 22 bits. The small products come first, since a tensor core truncates its sums."""
    high, low = split_tf32(a, truncated(a))
    small = tl.dot(high, b_low.T, tl.dot(low, b_high.T, input_precision="tf32"), input_precision="tf32")
    return tl.dot(high, b_high.T, small, input_precision="tf32")
