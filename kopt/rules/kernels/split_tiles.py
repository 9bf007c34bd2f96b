"""a[B, M, K] @ b[B, N, K].T from split operands, with one program for each tile and part of K."""

# ruff: noqa: ANN001, ANN003, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.rules.kernels.product import three_products
from kopt.rules.kernels.split_finish import add_parts, finish, finishing, k_range
from kopt.rules.kernels.tiles import place


@triton.jit
def split_product(
    a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, bias, out, epilogue_args, B, M, N, K, a_rows, b_rows, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One tile a program, stored directly. Persistent programs and TMA stores were slower unless K was under 128."""
    slab, top, left = place(tl.program_id(0), M, N, BM, BN)
    batch = slab // PARTS
    a_first, b_first = batch * tl.where(a_rows > M, M, 0) + top, batch * tl.where(b_rows > N, N, 0) + left
    start, stop = k_range(slab % PARTS, top, left, K, BM, BN, BK, PARTS, ENDING, DIAGONAL)
    total = three_products(a_hi, a_lo, a_first, a_rows, b_hi, b_lo, b_first, b_rows, start, stop, K, BM, BN, BK, TMA)
    # Two equal factors, each in range, overflow or underflow only where the result does.
    a_root = tl.load(a_roots + a_first + tl.arange(0, BM), top + tl.arange(0, BM) < M)
    root = a_root[:, None] * tl.load(b_roots + b_first + tl.arange(0, BN), left + tl.arange(0, BN) < N)[None, :]
    finish(
        total * root * root, bias, out, epilogue_args, slab, top, left, B, M, N,
        PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
    )  # fmt: skip


def multiply(a, b, shape, epilogue_args, *, BM, BN, BK, TMA, WARPS, STAGES, PARTS=1, **after):
    """`a` and `b` are (hi, lo, roots), of one matrix or of B.

    Without TMA, which reads zeros past a row's end, BK must divide the padded K.
    """
    (a_hi, a_lo, a_roots), (b_hi, b_lo, b_roots), (batch, m, n) = a, b, shape
    k, tiles = a_hi.shape[1], batch * triton.cdiv(m, BM) * triton.cdiv(n, BN)
    bias, out, constants = finishing(b_roots, shape, PARTS, BN, **after)
    if TMA:
        a_hi, a_lo = (TensorDescriptor.from_tensor(x, [BM, BK]) for x in (a_hi, a_lo))
        b_hi, b_lo = (TensorDescriptor.from_tensor(x, [BN, BK]) for x in (b_hi, b_lo))
    split_product[(tiles * PARTS,)](
        a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, bias, out, *epilogue_args,
        batch, m, n, k, a_roots.shape[0], b_roots.shape[0], *constants, BM, BN, BK, TMA,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return add_parts(out)
