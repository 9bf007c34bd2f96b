"""a[B, M, K] @ b[B, N, K].T from split operands, with one program for each tile and part of K."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.rules.kernels.exact import matrix_at, strided
from kopt.rules.kernels.row_scales import any_lossy, in_doubt, load_scales, unscaled
from kopt.rules.kernels.split_finish import add_parts, finish, finishing, k_range, redo, tile_doubts
from kopt.rules.kernels.split_product import three_products
from kopt.rules.kernels.tiles import place


@triton.jit
def split_product(
    a, a_inner, a_outer_step, a_inner_step, a_m, a_k, a_hi, a_lo, a_scales, a_rows,
    b, b_inner, b_outer_step, b_inner_step, b_n, b_k, b_hi, b_lo, b_scales, b_rows,
    bias, out, epilogue_args, B, M, N, K, PADDED, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One tile a program, stored directly. Persistent programs and TMA stores were slower unless K was under 128."""
    slab, top, left = place(tl.program_id(0), M, N, BM, BN)
    batch = slab // PARTS
    a_first, b_first = batch * tl.where(a_rows > M, M, 0) + top, batch * tl.where(b_rows > N, N, 0) + left
    start, stop = k_range(slab % PARTS, top, left, K, BM, BN, BK, PARTS, ENDING, DIAGONAL)
    total, size = three_products(
        a_hi, a_lo, a_first, a_rows, b_hi, b_lo, b_first, b_rows, start, stop, PADDED, BM, BN, BK, TMA
    )
    a_scale, b_scale = load_scales(a_scales + a_first, M - top, BM), load_scales(b_scales + b_first, N - left, BN)
    doubts = 0
    if any_lossy(a_scales + a_first, M - top, b_scales + b_first, N - left, BM, BN):
        doubts = tile_doubts(in_doubt(size, a_scale, b_scale), top, left, ENDING, DIAGONAL)
    finish(
        unscaled(total, a_scale, b_scale), bias, out, epilogue_args, slab, top, left, B, M, N,
        PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
    )  # fmt: skip
    if doubts != 0:
        redo(
            doubts, (matrix_at(a, batch, a_inner, a_outer_step, a_inner_step), a_m, a_k),
            (matrix_at(b, batch, b_inner, b_outer_step, b_inner_step), b_n, b_k), start, stop,
            bias, out, epilogue_args, slab, top, left, B, M, N,
            PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS, BM, BN,
        )  # fmt: skip


def split_arguments(operand, block=None):
    """Those of (x, hi, lo, scales), for a kernel. With a `block`, it reads the halves through TMA."""
    x, hi, lo, scales = operand
    halves = (TensorDescriptor.from_tensor(half, block) if block else half for half in (hi, lo))
    return *strided(x), *halves, scales, scales.shape[0]


def multiply(a, b, shape, epilogue_args, *, BM, BN, BK, TMA, WARPS, STAGES, PARTS=1, **after):
    """`a` and `b` are (x, hi, lo, scales), of one matrix or of B.

    Without TMA, which reads zeros past a row's end, BK must divide the padded K.
    """
    batch, m, n = shape
    bias, out, constants = finishing(a[0], shape, PARTS, BN, **after)
    split_product[(batch * triton.cdiv(m, BM) * triton.cdiv(n, BN) * PARTS,)](
        *split_arguments(a, TMA and [BM, BK]), *split_arguments(b, TMA and [BN, BK]), bias, out, *epilogue_args,
        batch, m, n, a[0].shape[-1], a[1].shape[1], *constants, BM, BN, BK, TMA, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return add_parts(out)
