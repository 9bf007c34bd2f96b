"""Pieces of a generated kernel that prepares many layers' weights at once. A weight is [filters, channels, taps].

Scales and shifts are worked out in float32, and a scaled weight is rounded once.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.tf32 import split_tf32, to_tf32


@triton.jit
def tile_of(
    block, C: tl.constexpr, TAPS: tl.constexpr, BF: tl.constexpr, BC: tl.constexpr, BT: tl.constexpr
):  # fmt: skip
    DEEP: tl.constexpr = (TAPS + BT - 1) // BT
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    f = block // (ACROSS * DEEP) * BF + tl.arange(0, BF)
    c, t = block // DEEP % ACROSS * BC + tl.arange(0, BC), block % DEEP * BT + tl.arange(0, BT)
    return f[:, None, None], c[None, :, None], t[None, None, :]


@triton.jit
def per_filter(values, f, FILTERS: tl.constexpr, STEP: tl.constexpr):
    return tl.load(values + f * STEP, f < FILTERS, 0).to(tl.float32)


@triton.jit
def normalised(scale, shift, gain, offset, mean, variance, eps):
    """The scale and shift of each filter, after a batch norm."""
    factor = gain * tl.rsqrt(variance + eps)
    return scale * factor, (shift - mean) * factor + offset


@triton.jit
def store_tf32(to, value, inside, PLANE: tl.constexpr, PARTS: tl.constexpr):
    high = to_tf32(value)
    if PARTS == 2:
        high, low = split_tf32(value, high)
        tl.store(to + PLANE, low, inside)
    tl.store(to, high, inside)
