"""a[B, M, K] @ b[B, N, K].T where `a` is split, and `b` is read once as float32 and split in registers.

It serves a live weight that meets few rows, where a pass to split it would cost more than the product. The peak of a
row of `b` is not known beforehand, so each step is scaled by the peak so far, and the sum is scaled down when that
rises. No element keeps fewer bits than in a split beforehand, so the error bound is the same.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.exact import matrix_at, strided
from kopt.rules.kernels.halves import halve
from kopt.rules.kernels.row_scales import (
    full_scale,
    in_doubt,
    load_scales,
    peak_scale,
    scale_factor,
    scale_root,
    unscaled,
)
from kopt.rules.kernels.split_finish import add_parts, finish, finishing, k_range, redo, tile_doubts
from kopt.rules.kernels.split_tiles import split_arguments
from kopt.rules.kernels.tiles import fetch, place


@triton.jit
def stream_product(
    a, a_inner, a_outer_step, a_inner_step, a_m, a_k, a_hi, a_lo, a_scales, a_rows,
    b, b_inner, b_outer_step, b_inner_step, B_N: tl.constexpr, B_K: tl.constexpr,
    bias, out, epilogue_args, B, M, N, K: tl.constexpr, PADDED: tl.constexpr, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The sums are [BN, BM], since tensor cores take only their left operand from registers."""
    slab, top, left = place(tl.program_id(0), M, N, BM, BN)
    batch = slab // PARTS
    a_first, n, steps = batch * tl.where(a_rows > M, M, 0) + top, left + tl.arange(0, BN), tl.arange(0, BK)[None, :]
    b = matrix_at(b, batch, b_inner, b_outer_step, b_inner_step)
    b_at = b + n[:, None].to(tl.int64) * B_N + steps.to(tl.int64) * B_K
    start, stop = k_range(slab % PARTS, top, left, K, BM, BN, BK, PARTS, ENDING, DIAGONAL)
    total, peak = tl.zeros((BN, BM), tl.float32), tl.zeros((BN,), tl.float32)
    # A thread sums up the values that it loads side by side, and meets other threads only after the loop.
    SIDE: tl.constexpr = 4 if B_K == 1 else 1
    least, norm = tl.full((BN, BK // SIDE), float("inf"), tl.float32), tl.zeros((BN, BK // SIDE), tl.float32)
    step = total
    for k in range(start, stop, BK):
        inside = (n < N)[:, None]
        if K % BK != 0:
            inside &= k + steps < K
        value = tl.load(b_at + tl.cast(k, tl.int64) * B_K, inside, 0.0)
        ah = fetch(a_hi, a_first, k, a_rows, PADDED, BM, BK, TMA)
        al = fetch(a_lo, a_first, k, a_rows, PADDED, BM, BK, TMA)
        before, size = scale_root(peak_scale(peak)), tl.abs(value)
        peak = tl.maximum(peak, tl.max(size, 1))
        least = tl.minimum(least, tl.min(tl.where(size == 0, float("inf"), size).reshape(BN, BK // SIDE, SIDE), 2))
        norm += tl.sum(size.reshape(BN, BK // SIDE, SIDE), 2)
        factor = scale_factor(peak_scale(peak))
        bh, bl = halve(value * factor[:, None])
        step = tl.dot(bh, ah.T, tl.dot(bh, al.T, tl.dot(bl, ah.T)) * (1.0 / 2048.0))
        total = tl.fma(total, (before * before * factor)[:, None], step)
    a_scale = load_scales(a_scales + a_first, M - top, BM)
    b_scale = full_scale(peak, tl.min(least, 1), tl.sum(norm, 1))
    # The last step all but never cancels where the sum does.
    doubts = tile_doubts(in_doubt((tl.abs(total) + tl.abs(step)).T, a_scale, b_scale), top, left, ENDING, DIAGONAL)
    finish(
        unscaled(total.T, a_scale, b_scale), bias, out, epilogue_args, slab, top, left, B, M, N,
        PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
    )  # fmt: skip
    if doubts != 0:
        redo(
            doubts, (matrix_at(a, batch, a_inner, a_outer_step, a_inner_step), a_m, a_k), (b, B_N, B_K), start, stop,
            bias, out, epilogue_args, slab, top, left, B, M, N,
            PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS, BM, BN,
        )  # fmt: skip


def multiply_stream(a, b, shape, epilogue_args, *, BM, BN, BK, TMA, WARPS, STAGES, PARTS=1, **after):
    """`a` is (x, hi, lo, scales). Without TMA, BK must divide its padded K."""
    batch, m, n = shape
    bias, out, constants = finishing(b, shape, PARTS, BN, **after)
    stream_product[(batch * triton.cdiv(m, BM) * triton.cdiv(n, BN) * PARTS,)](
        *split_arguments(a, TMA and [BM, BK]), *strided(b), bias, out, *epilogue_args,
        batch, m, n, b.shape[-1], a[1].shape[1], *constants, BM, BN, BK, TMA, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return add_parts(out)
