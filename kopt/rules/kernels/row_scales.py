"""A scale for each float32 row, x = row * root**2, that brings it into float16's range; and what the scale can lose.

root**2 is the power of four that puts the row's largest magnitude, its peak, between about 2**14 and 2**16. An element
that then lies under 2**-15 loses bits, and makes its row lossy, unless the root is the smallest, 2**-63, with which
float16 holds even subnormal values. An infinity or a NaN also makes its row lossy. A lossy element is off by at most a
fixed step, so a result is off by at most that step times the other row's norm, sum(|row|). That is harmless beside
sum(|a| * |b|) unless the peak meets a zero or a tiny factor. Where the result is too small to show that it is harmless,
it goes to the exact path.

A row's scale is one int32: whether it is lossy as the sign, then root's 8 bits of exponent, then its norm's first 23.
"""

import torch
import triton
import triton.language as tl


def row_scales(x):
    """In ATen ops, which Inductor can fuse into what makes `x`."""
    size = x.abs()
    peak, least, norm = size.amax(-1), torch.where(size == 0, float("inf"), size).amin(-1), size.sum(-1)
    root = ((((peak.view(torch.int32) + 0x2000) >> 23) + 113) >> 1).clamp(min=64) << 23
    factor = shrinking(root)
    kept, norm = (least * factor >= 2.0**-15) | (root == 64 << 23), norm * factor
    scale = root | ((norm.view(torch.int32) >> 8) & 0x7FFFFF)
    return torch.where(kept & (norm < float("inf")), scale, scale | -(2**31)).contiguous()


def shrinking(scale):
    """1 / root**2."""
    return ((381 - 2 * ((scale >> 23) & 255)) << 23).view(torch.float32)


def scaled_rows(x):
    scales = row_scales(x)
    return x * shrinking(scales)[..., None], scales


@triton.jit
def peak_scale(peak):
    """A scale that holds only its root. A peak that float16 would round up to 2**16 counts as that."""
    return tl.maximum((((peak.to(tl.int32, bitcast=True) + 0x2000) >> 23) + 113) >> 1, 64) << 23


@triton.jit
def full_scale(peak, least, norm):
    """`row_scales`, from a row's largest magnitude, its smallest but for zeros, and their sum."""
    root = peak_scale(peak)
    factor = scale_factor(root)
    kept, norm = (least * factor >= 1.0 / 32768.0) | (root == 64 << 23), norm * factor
    scale = root | ((norm.to(tl.int32, bitcast=True) >> 8) & 0x7FFFFF)
    return tl.where(kept & (norm < float("inf")), scale, scale | -0x80000000)


@triton.jit
def scale_factor(scale):
    """`shrinking`."""
    return ((381 - 2 * ((scale >> 23) & 255)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_root(scale):
    return (scale & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def load_scales(scales, left, COUNT: tl.constexpr):
    """Zeros after the `left` rows that exist."""
    return tl.load(scales + tl.arange(0, COUNT), tl.arange(0, COUNT) < left, 0)


@triton.jit
def any_lossy(a_scales, a_left, b_scales, b_left, BM: tl.constexpr, BN: tl.constexpr):
    """Whether `in_doubt` need be asked at all. One reduction serves both operands."""
    a_scale = load_scales(a_scales, tl.minimum(a_left, BM), max(BM, BN))
    return tl.min(a_scale | load_scales(b_scales, tl.minimum(b_left, BN), max(BM, BN)), 0) < 0


@triton.jit
def unscaled(total, a_scale, b_scale):
    """Two equal factors, each in range, overflow or underflow only where the result does."""
    root = scale_root(a_scale)[:, None] * scale_root(b_scale)[None, :]
    return total * root * root


@triton.jit
def in_doubt(size, a_scale, b_scale):
    """Where `size` is a NaN, or under 2**-13 of the norms that lost bits meet.

    `size` is in scaled units, and at most a few times sum(|a| * |b|): the caller's error bound rests on how many.
    """
    a_norm = ((a_scale & 0x7FFFFF) << 8).to(tl.float32, bitcast=True)[:, None] * (1.0 / 8192.0)
    a_loss = tl.where(a_scale < 0, -1.0 / 8192.0, 0.0)[:, None]
    # A thread holds many columns, so each takes one register: its norm, with the sign of its scale.
    b_norm = (((b_scale & 0x7FFFFF) << 8) | (b_scale & -0x80000000)).to(tl.float32, bitcast=True)[None, :]
    spare = tl.fma(a_loss, tl.abs(b_norm), size)
    return ~(spare >= tl.where(b_norm >= 0, 0.0, a_norm))
