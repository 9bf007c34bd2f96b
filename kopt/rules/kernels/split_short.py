"""a[B, M, K] @ b[B, N, K].T from split operands, for K up to 64, where storing the result is the cost.

A program keeps its columns of `b` and walks down STEPS tiles, so the next tile's loads overlap this one's stores.
Neighbouring programs write neighbouring columns. K is a single step, so one accumulator has the same error bound.
"""

# ruff: noqa: ANN001, ANN003, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.split_finish import add_parts, finish, finishing
from kopt.rules.kernels.split_tiles import multiply
from kopt.rules.kernels.tiles import fetch


@triton.jit
def short_product(
    a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, bias, out, epilogue_args, B, M, N, a_rows, b_rows, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    program, down, across = tl.program_id(0), tl.cdiv(M, BM * STEPS), tl.cdiv(N, BN)
    batch, start, left = program // across // down, program // across % down * (BM * STEPS), program % across * BN
    a_base, b_first = batch * tl.where(a_rows > M, M, 0), batch * tl.where(b_rows > N, N, 0) + left
    bh, bl = fetch(b_hi, b_first, 0, b_rows, K, BN, K, False), fetch(b_lo, b_first, 0, b_rows, K, BN, K, False)
    b_root = tl.load(b_roots + b_first + tl.arange(0, BN), left + tl.arange(0, BN) < N)
    for top in range(start, start + tl.minimum(M - start, BM * STEPS), BM):
        a_root = tl.load(a_roots + a_base + top + tl.arange(0, BM), top + tl.arange(0, BM) < M)
        ah = fetch(a_hi, a_base + top, 0, a_rows, K, BM, K, False)
        al = fetch(a_lo, a_base + top, 0, a_rows, K, BM, K, False)
        total = tl.dot(ah, bh.T, tl.dot(ah, bl.T, tl.dot(al, bh.T)) * (1.0 / 2048.0))
        root = a_root[:, None] * b_root[None, :]
        finish(
            total * root * root, bias, out, epilogue_args, batch, top, left, B, M, N,
            PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
        )  # fmt: skip


def multiply_short(a, b, shape, epilogue_args, *, STEPS=1, **rest):
    """With one step, this is `multiply`."""
    if STEPS == 1:
        return multiply(a, b, shape, epilogue_args, **rest)
    (batch, m, n), (bm, bn, warps, stages) = shape, (rest.pop(name) for name in ("BM", "BN", "WARPS", "STAGES"))
    bias, out, constants = finishing(b[2], shape, 1, bn, **rest)
    short_product[(batch * triton.cdiv(m, bm * STEPS) * triton.cdiv(n, bn),)](
        *a, *b, bias, out, *epilogue_args, batch, m, n, a[2].shape[0], b[2].shape[0], *constants,
        bm, bn, a[0].shape[1], STEPS, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return add_parts(out)
