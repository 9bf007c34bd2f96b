"""a[B, M, K] @ b[B, N, K].T from split operands, for K up to 64, where storing the result is the cost.

A program keeps its columns of `b` and walks down STEPS tiles, so the next tile's loads overlap this one's stores.
Neighbouring programs write neighbouring columns. K is a single step, so one accumulator has the same error bound.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.exact import matrix_at
from kopt.rules.kernels.row_scales import any_lossy, in_doubt, load_scales, unscaled
from kopt.rules.kernels.split_finish import add_parts, finish, finishing, in_triangle, redo
from kopt.rules.kernels.split_tiles import multiply, split_arguments
from kopt.rules.kernels.tiles import fetch


@triton.jit
def short_product(
    a, a_inner, a_outer_step, a_inner_step, a_m, a_k, a_hi, a_lo, a_scales, a_rows,
    b, b_inner, b_outer_step, b_inner_step, b_n, b_k, b_hi, b_lo, b_scales, b_rows,
    bias, out, epilogue_args, B, M, N, K, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    program, down, across = tl.program_id(0), tl.cdiv(M, BM * STEPS), tl.cdiv(N, BN)
    batch, start, left = program // across // down, program // across % down * (BM * STEPS), program % across * BN
    a_base, b_first = batch * tl.where(a_rows > M, M, 0), batch * tl.where(b_rows > N, N, 0) + left
    stop = start + tl.minimum(M - start, BM * STEPS)
    bh, bl = fetch(b_hi, b_first, 0, b_rows, BK, BN, BK, False), fetch(b_lo, b_first, 0, b_rows, BK, BN, BK, False)
    b_scale = load_scales(b_scales + b_first, N - left, BN)
    lossy = any_lossy(a_scales + a_base + start, stop - start, b_scales + b_first, N - left, BM * 16, BN)
    doubts = 0  # a bit for each tile, since with so short a K a whole one is soon computed again
    for top in range(start, stop, BM):
        a_scale = load_scales(a_scales + a_base + top, M - top, BM)
        ah = fetch(a_hi, a_base + top, 0, a_rows, BK, BM, BK, False)
        al = fetch(a_lo, a_base + top, 0, a_rows, BK, BM, BK, False)
        total = tl.dot(ah, bh.T, tl.dot(ah, bl.T, tl.dot(al, bh.T)) * (1.0 / 2048.0))
        if lossy:
            doubt = in_triangle(in_doubt(2.0 * tl.abs(total), a_scale, b_scale), False, top, left, ENDING, DIAGONAL)
            doubts |= tl.max(tl.max(doubt.to(tl.int32), 1), 0) << (top - start) // BM
        finish(
            unscaled(total, a_scale, b_scale), bias, out, epilogue_args, batch, top, left, B, M, N,
            PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
        )  # fmt: skip
    while doubts != 0:
        if doubts & 1 != 0:
            redo(
                -1, (matrix_at(a, batch, a_inner, a_outer_step, a_inner_step), a_m, a_k),
                (matrix_at(b, batch, b_inner, b_outer_step, b_inner_step), b_n, b_k), 0, K,
                bias, out, epilogue_args, batch, start, left, B, M, N,
                PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS, BM, BN,
            )  # fmt: skip
        doubts, start = doubts >> 1, start + BM


def multiply_short(a, b, shape, epilogue_args, *, STEPS=1, **rest):
    """With one step, this is `multiply`. There are at most 16."""
    if STEPS == 1:
        return multiply(a, b, shape, epilogue_args, **rest)
    (batch, m, n), (bm, bn, warps, stages) = shape, (rest.pop(name) for name in ("BM", "BN", "WARPS", "STAGES"))
    bias, out, constants = finishing(a[0], shape, 1, bn, **rest)
    short_product[(batch * triton.cdiv(m, bm * STEPS) * triton.cdiv(n, bn),)](
        *split_arguments(a), *split_arguments(b), bias, out, *epilogue_args, batch, m, n, a[0].shape[-1], *constants,
        bm, bn, a[1].shape[1], STEPS, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return add_parts(out)
