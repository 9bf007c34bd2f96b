"""a[..., M, K] @ b[..., N, K].T, reading float32 operands once, where they lie, and splitting them in registers.

Each value is the exact sum of three bfloat16 thirds, which need no scale. Of their nine products, the three smallest
are dropped: together at most 2**-21 of their term. Tensor cores truncate as they add, so the sum is kept outside them
and added to every BK steps of K. The error is that of a float32 sum of K / BK terms, plus about
2**-20 * sum(|a| * |b|) at worst, for elements above 2**-110. An infinity or a NaN goes into the last third, which meets
only the other operand's first: the others may be zero.
"""

# ruff: noqa: ANN001, ANN003, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.split_finish import add_parts, finish, finishing, k_range
from kopt.rules.kernels.tiles import place


@triton.jit
def thirds(x, NARROW: tl.constexpr):
    # By masks, because Triton's own "bf16x6" rounds with an instruction that runs at an eighth of the rate.
    finite = tl.clamp(x, -3.4028234e38, 3.4028234e38)
    hi = (finite.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    mid = ((finite - hi).to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    lo = x - hi - mid
    if NARROW:
        hi, mid, lo = hi.to(tl.bfloat16), mid.to(tl.bfloat16), lo.to(tl.bfloat16)
    return hi, mid, lo


@triton.jit
def direct_product(
    a, b, bias, out, epilogue_args, B, M, N, a_inner, a_outer_step, a_inner_step, b_inner, b_outer_step, b_inner_step,
    K: tl.constexpr, A_M: tl.constexpr, A_K: tl.constexpr, B_N: tl.constexpr, B_K: tl.constexpr, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    slab, top, left = place(tl.program_id(0), M, N, BM, BN)
    batch = (slab // PARTS).to(tl.int64)
    m, n, steps = (top + tl.arange(0, BM))[:, None], (left + tl.arange(0, BN))[None, :], tl.arange(0, BK)
    a += batch // a_inner * a_outer_step + batch % a_inner * a_inner_step
    b += batch // b_inner * b_outer_step + batch % b_inner * b_inner_step
    a += m.to(tl.int64) * A_M + steps[None, :].to(tl.int64) * A_K
    b += n.to(tl.int64) * B_N + steps[:, None].to(tl.int64) * B_K
    start, stop = k_range(slab % PARTS, top, left, K, BM, BN, BK, PARTS, ENDING, DIAGONAL)
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(start, stop, BK):
        a_inside, b_inside = m < M, n < N
        if K % BK != 0:
            a_inside, b_inside = a_inside & (k + steps < K)[None, :], b_inside & (k + steps < K)[:, None]
        ah, am, al = thirds(tl.load(a + tl.cast(k, tl.int64) * A_K, a_inside, 0.0), NARROW)
        bh, bm, bl = thirds(tl.load(b + tl.cast(k, tl.int64) * B_K, b_inside, 0.0), NARROW)
        small = tl.dot(am, bm, tl.dot(ah, bl, tl.dot(al, bh)))
        total = tl.fma(tl.dot(ah, bh, tl.dot(ah, bm, tl.dot(am, bh, small))), 1.0, total)
    finish(
        total, bias, out, epilogue_args, slab, top, left, B, M, N,
        PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
    )  # fmt: skip


def multiply_direct(a, b, shape, epilogue_args, *, BM, BN, BK, WARPS, STAGES, PARTS=1, **after):
    batch, m, n = shape
    a, b = (x.reshape(-1, *x.shape[-3:]) if x.dim() > 2 else x[None, None] for x in (a, b))
    bias, out, constants = finishing(a, shape, PARTS, BN, **after)
    narrow = not a.is_cpu  # Triton's interpreter cannot multiply bfloat16, and the thirds are exact in float32
    direct_product[(batch * triton.cdiv(m, BM) * triton.cdiv(n, BN) * PARTS,)](
        a, b, bias, out, *epilogue_args, batch, m, n, a.shape[1], *a.stride()[:2], b.shape[1], *b.stride()[:2],
        a.shape[-1], *a.stride()[2:], *b.stride()[2:], *constants, BM, BN, BK, narrow,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return add_parts(out)
