"""Splits float32 rows [..., R, K] into float16 halves [rows, K padded] and one scale a row:

    x = (hi + lo / 2**11) * root**2

An element within 2**28 of its row's peak is kept to 2**-22 of itself, and a smaller one to 2**-50 of the peak.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.exact import distinct_matrices, matrix_at
from kopt.rules.kernels.row_scales import full_scale, row_scales, scale_factor, scaled_rows


@triton.jit
def halve(value):
    high = value.to(tl.float16)
    return high, ((value - high.to(tl.float32)) * 2048.0).to(tl.float16)


@triton.jit
def split_rows(
    x, known, hi, lo, scales, R: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr, INNER: tl.constexpr,
    OUTER_STEP: tl.constexpr, INNER_STEP: tl.constexpr, R_STEP: tl.constexpr, K_STEP: tl.constexpr,
    BR: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A block that holds whole rows stores their `scales`. Others need them `known`."""
    k_blocks: tl.constexpr = (PADDED + BK - 1) // BK
    r_blocks: tl.constexpr = (R + BR - 1) // BR
    block = tl.program_id(0).to(tl.int64)
    k = block % k_blocks * BK + tl.arange(0, BK)
    r = block // k_blocks % r_blocks * BR + tl.arange(0, BR)
    batch = block // k_blocks // r_blocks
    row = batch * R + r
    x = matrix_at(x, batch, INNER, OUTER_STEP, INNER_STEP)
    value = tl.load(x + r[:, None] * R_STEP + k[None, :] * K_STEP, (r < R)[:, None] & (k < K)[None, :], 0.0)
    if k_blocks == 1:
        size = tl.abs(value)
        scale = full_scale(tl.max(size, 1), tl.min(tl.where(size == 0, float("inf"), size), 1), tl.sum(size, 1))
        tl.store(scales + row, scale, r < R)
    else:
        scale = tl.load(known + row, r < R, 0)
    high, low = halve(value * scale_factor(scale)[:, None])
    at, inside = row[:, None] * PADDED + k[None, :], (r < R)[:, None] & (k < PADDED)[None, :]
    tl.store(hi + at, high, inside)
    tl.store(lo + at, low, inside)


def split_blocks(x, padded):
    """Rows and columns of a block, and warps. A block that holds whole rows reads them only once."""
    whole, rows = triton.next_power_of_2(padded), triton.next_power_of_2(x.shape[-2])
    if rows > 1 and 0 < x.stride(-2) < x.stride(-1):
        # Neighbouring rows share memory sectors, so a block takes many.
        br, bk = (max(16, 4096 // whole), whole) if whole <= 1024 else (64, 64)
    else:
        br, bk = (max(1, 2048 // whole), whole) if whole <= 16384 else (1, 4096)
    br = min(br, rows)
    return br, bk, max(4, br * bk // 1024)


def split(x):
    """For any strides."""
    x = distinct_matrices(x)
    outer, inner, r, k = x.shape
    # The product takes K in steps of 32 or 64, and reads fastest where rows start on 128 bytes.
    padded = triton.cdiv(k, 32) * 32 if k < 128 or k % 32 == 0 else triton.cdiv(k, 64) * 64
    if not all(isinstance(size, int) for size in x.shape):  # across a range of sizes, which are the kernel's constants
        return split_fused(torch.nn.functional.pad(x, (0, padded - k)))
    br, bk, warps = split_blocks(x, padded)
    hi = x.new_empty((outer * inner * r, padded), dtype=torch.float16)
    lo, whole = torch.empty_like(hi), bk >= padded
    scales = x.new_empty(outer * inner * r, dtype=torch.int32) if whole else row_scales(x).flatten()
    known, found = (None, scales) if whole else (scales, None)
    grid = (outer * inner * triton.cdiv(r, br) * triton.cdiv(padded, bk),)
    split_rows[grid](x, known, hi, lo, found, r, k, padded, inner, *x.stride(), br, bk, num_warps=warps)
    return hi, lo, scales


def split_fused(x):
    """The same in ATen ops, which Inductor can fuse into the kernel that makes `x`. K is padded already."""
    value, scales = scaled_rows(distinct_matrices(x))
    # Inductor drops a cast to float16 and back, so round by hand: to 11 bits, then to float16's smallest step.
    high = ((value.view(torch.int32) + 4096) & -8192).view(torch.float32)
    high = (high * 2.0**24).round() * 2.0**-24
    hi, lo = (part.to(torch.float16).contiguous().flatten(0, -2) for part in (high, (value - high) * 2048.0))
    return hi, lo, scales.flatten()
