"""a[..., M, K] @ b[..., N, K].T, reading float32 operands once, where they lie, and splitting them in registers.

Each value times 2**16 is the exact sum of three bfloat16 thirds, even a subnormal one. Of their nine products, the
three smallest are dropped: together at most 2**-21 of their term. Tensor cores truncate as they add, so the sum is kept
outside them and added to every BK steps of K. The error is that of a float32 sum of K / BK terms, plus about 2**-20 *
sum(|a| * |b|) at worst. A value from 2**112 or a sum from 2**96 overflows, and goes to the exact path with the
infinities and NaNs.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.exact import matrix_at, strided
from kopt.rules.kernels.split_finish import add_parts, finish, finishing, k_range, redo, tile_doubts
from kopt.rules.kernels.tiles import place


@triton.jit
def thirds(x, NARROW: tl.constexpr):
    # By masks, because Triton's own "bf16x6" rounds with an instruction that runs at an eighth of the rate.
    x *= 65536.0
    hi = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    mid = ((x - hi).to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    lo = x - hi - mid
    if NARROW:
        hi, mid, lo = hi.to(tl.bfloat16), mid.to(tl.bfloat16), lo.to(tl.bfloat16)
    return hi, mid, lo


@triton.jit
def direct_product(
    a, a_inner, a_outer_step, a_inner_step, A_M: tl.constexpr, A_K: tl.constexpr,
    b, b_inner, b_outer_step, b_inner_step, B_N: tl.constexpr, B_K: tl.constexpr,
    bias, out, epilogue_args, B, M, N, K: tl.constexpr, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    slab, top, left = place(tl.program_id(0), M, N, BM, BN)
    m, n, steps = (top + tl.arange(0, BM))[:, None], (left + tl.arange(0, BN))[None, :], tl.arange(0, BK)
    a = matrix_at(a, slab // PARTS, a_inner, a_outer_step, a_inner_step)
    b = matrix_at(b, slab // PARTS, b_inner, b_outer_step, b_inner_step)
    a_at = a + m.to(tl.int64) * A_M + steps[None, :].to(tl.int64) * A_K
    b_at = b + n.to(tl.int64) * B_N + steps[:, None].to(tl.int64) * B_K
    start, stop = k_range(slab % PARTS, top, left, K, BM, BN, BK, PARTS, ENDING, DIAGONAL)
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(start, stop, BK):
        a_inside, b_inside = m < M, n < N
        if K % BK != 0:
            a_inside, b_inside = a_inside & (k + steps < K)[None, :], b_inside & (k + steps < K)[:, None]
        ah, am, al = thirds(tl.load(a_at + tl.cast(k, tl.int64) * A_K, a_inside, 0.0), NARROW)
        bh, bm, bl = thirds(tl.load(b_at + tl.cast(k, tl.int64) * B_K, b_inside, 0.0), NARROW)
        small = tl.dot(am, bm, tl.dot(ah, bl, tl.dot(al, bh)))
        total = tl.fma(tl.dot(ah, bh, tl.dot(ah, bm, tl.dot(am, bh, small))), 1.0, total)
    doubts = tile_doubts(~(tl.abs(total) < float("inf")), top, left, ENDING, DIAGONAL)
    finish(
        total * (1.0 / 4294967296.0), bias, out, epilogue_args, slab, top, left, B, M, N,
        PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
    )  # fmt: skip
    if doubts != 0:
        redo(
            doubts, (a, A_M, A_K), (b, B_N, B_K), start, stop, bias, out, epilogue_args, slab, top, left, B, M, N,
            PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS, BM, BN,
        )  # fmt: skip


def multiply_direct(a, b, shape, epilogue_args, *, BM, BN, BK, WARPS, STAGES, PARTS=1, **after):
    batch, m, n = shape
    bias, out, constants = finishing(a, shape, PARTS, BN, **after)
    narrow = not a.is_cpu  # Triton's interpreter cannot multiply bfloat16, and the thirds are exact in float32
    direct_product[(batch * triton.cdiv(m, BM) * triton.cdiv(n, BN) * PARTS,)](
        *strided(a), *strided(b), bias, out, *epilogue_args, batch, m, n, a.shape[-1], *constants, BM, BN, BK, narrow,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return add_parts(out)
