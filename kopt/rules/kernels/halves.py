"""Splits float32 rows [..., R, K] into float16 halves [rows, K padded] and one float32 root a row:

    x = (hi + lo / 2**11) * root**2

root**2 is the power of four that brings the row's largest finite magnitude, its peak, into [2**13, 2**15). An element
within 2**27 of its peak is kept to 2**-22 of itself, and a smaller one to 2**-48 of the peak. An infinity or a NaN goes
into `lo` alone: in both halves it would meet the other operand's `lo`, whose sign is arbitrary.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from kopt.rules.kernels.scaling import finite_peaks, scaled_rows


@triton.jit
def split_rows(
    x, peaks, hi, lo, roots, R: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr, INNER: tl.constexpr,
    OUTER_STEP: tl.constexpr, INNER_STEP: tl.constexpr, R_STEP: tl.constexpr, K_STEP: tl.constexpr,
    BR: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    k_blocks: tl.constexpr = (PADDED + BK - 1) // BK
    r_blocks: tl.constexpr = (R + BR - 1) // BR
    block = tl.program_id(0).to(tl.int64)
    k = block % k_blocks * BK + tl.arange(0, BK)
    r = block // k_blocks % r_blocks * BR + tl.arange(0, BR)
    batch = block // k_blocks // r_blocks
    row = batch * R + r
    x += batch // INNER * OUTER_STEP + batch % INNER * INNER_STEP
    value = tl.load(x + r[:, None] * R_STEP + k[None, :] * K_STEP, (r < R)[:, None] & (k < K)[None, :], 0.0)
    if k_blocks == 1:
        peak = tl.max(tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0), 1)
    else:
        peak = tl.load(peaks + row, r < R, 0.0)
    exponent = tl.maximum(((peak.to(tl.int32, bitcast=True) >> 23) - 140) >> 1, -63)
    value *= ((127 - 2 * exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    high = tl.clamp(value, -32768.0, 32768.0).to(tl.float16)
    at, inside = row[:, None] * PADDED + k[None, :], (r < R)[:, None] & (k < PADDED)[None, :]
    tl.store(hi + at, high, inside)
    tl.store(lo + at, ((value - high.to(tl.float32)) * 2048.0).to(tl.float16), inside)
    tl.store(roots + row, ((127 + exponent) << 23).to(tl.float32, bitcast=True), (r < R) & (block % k_blocks == 0))


def distinct_matrices(x):
    """A matrix that is broadcast over the whole batch is split once."""
    broadcast = all(size == 1 or step == 0 for size, step in zip(x.shape[:-2], x.stride()[:-2], strict=True))
    return x[(0,) * (x.dim() - 2)][None] if broadcast else x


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
    x = x.reshape(-1, *x.shape[-3:])
    outer, inner, r, k = x.shape
    # The product takes K in steps of 32 or 64, and reads fastest where rows start on 128 bytes.
    padded = triton.cdiv(k, 32) * 32 if k < 128 or k % 32 == 0 else triton.cdiv(k, 64) * 64
    if not all(isinstance(size, int) for size in x.shape):  # across a range of sizes, which are the kernel's constants
        return split_fused(torch.nn.functional.pad(x, (0, padded - k)))
    br, bk, warps = split_blocks(x, padded)
    hi = x.new_empty((outer * inner * r, padded), dtype=torch.float16)
    lo, roots = torch.empty_like(hi), x.new_empty(outer * inner * r)
    peaks = finite_peaks(x) if bk < padded else x
    grid = (outer * inner * triton.cdiv(r, br) * triton.cdiv(padded, bk),)
    split_rows[grid](x, peaks, hi, lo, roots, r, k, padded, inner, *x.stride(), br, bk, num_warps=warps)
    return hi, lo, roots


def split_fused(x):
    """The same in ATen ops, which Inductor can fuse into the kernel that makes `x`. K is a multiple of 32."""
    value, roots = scaled_rows(distinct_matrices(x))
    # Inductor drops a cast to float16 and back, so round by hand: to 11 bits, then to float16's smallest step.
    high = ((value.clamp(-32768.0, 32768.0).view(torch.int32) + 4096) & -8192).view(torch.float32)
    high = (high * 2.0**24).round() * 2.0**-24
    hi, lo = (part.to(torch.float16).contiguous().flatten(0, -2) for part in (high, (value - high) * 2048.0))
    return hi, lo, roots.flatten()
