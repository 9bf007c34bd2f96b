"""out[B, M, N] = alpha * a[B, M, K] @ b[B, N, K].T + beta * bias, from split operands, on float16 tensor cores.

Of the four products of halves, lo * lo is dropped: it is at most 2**-22 of its term. Tensor cores truncate as they add,
so hi * hi is added up outside them every BK steps of K; the two cross products are 2**11 times smaller and stay inside.
The error is that of a float32 sum of K / BK terms, plus about 2**-20 * sum(|a| * |b|) at worst, while each row of `a`
and `b` spans less than 2**27.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def place(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's batch, first row and first column. Tiles run down bands of 8, to share operands through L2."""
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = tile // (down * across), tile % (down * across)
    top, tile = tile // (8 * across) * 8, tile % (8 * across)
    height = tl.minimum(down - top, 8)
    return batch, (top + tile % height) * BM, tile // height * BN


@triton.jit
def fetch(x, first, k, rows, K, ROWS: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    # Rows past a matrix's end need no mask: they reach only results that are never stored.
    if TMA:
        block = x.load([first, k])
    else:
        row = tl.minimum(first + tl.arange(0, ROWS), rows - 1).to(tl.int64)
        block = tl.load(x + row[:, None] * K + (k + tl.arange(0, BK))[None, :])
    return block


@triton.jit
def split_product(
    a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, bias, out, M, N, K, a_rows, b_rows,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One tile a program, stored directly. Persistent programs and TMA stores were slower unless K was under 128."""
    batch, top, left = place(tl.program_id(0), M, N, BM, BN)
    a_first, b_first = batch * tl.where(a_rows > M, M, 0) + top, batch * tl.where(b_rows > N, N, 0) + left
    total, cross = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        ah = fetch(a_hi, a_first, k, a_rows, K, BM, BK, TMA)
        bh = fetch(b_hi, b_first, k, b_rows, K, BN, BK, TMA)
        al = fetch(a_lo, a_first, k, a_rows, K, BM, BK, TMA)
        bl = fetch(b_lo, b_first, k, b_rows, K, BN, BK, TMA)
        # In this order the cross products hide the addition. Triton would fold a plain `+` back into the dot.
        main = tl.dot(ah, bh.T)
        cross = tl.dot(ah, bl.T, tl.dot(al, bh.T, cross))
        total = tl.fma(main, 1.0, total)
    total += cross * (1.0 / 2048.0)
    m, n = top + tl.arange(0, BM), left + tl.arange(0, BN)
    inside = (m < M)[:, None] & (n < N)[None, :]
    # Two equal factors, each in range, overflow or underflow only where the result does.
    a_root = tl.load(a_roots + a_first + tl.arange(0, BM), m < M)
    root = a_root[:, None] * tl.load(b_roots + b_first + tl.arange(0, BN), n < N)[None, :]
    total = total * root * root
    if ALPHA != 1:
        total *= ALPHA
    if BETA != 0 and BIAS_M == 0:
        total += BETA * tl.load(bias + n.to(tl.int64) * BIAS_N, n < N)[None, :]
    elif BETA != 0:
        total += BETA * tl.load(bias + m.to(tl.int64)[:, None] * BIAS_M + n.to(tl.int64)[None, :] * BIAS_N, inside)
    tl.store(out + (batch * M + m).to(tl.int64)[:, None] * N + n[None, :], total, inside)


def multiply(a, b, shape, bias=None, alpha=1.0, beta=0.0, *, BM, BN, BK, TMA, WARPS, STAGES):
    """`a` and `b` are (hi, lo, roots), of one matrix or of B.

    Without TMA, which reads zeros past a row's end, BK must divide the padded K.
    """
    (a_hi, a_lo, a_roots), (b_hi, b_lo, b_roots), (batch, m, n) = a, b, shape
    k, tiles = a_hi.shape[1], batch * triton.cdiv(m, BM) * triton.cdiv(n, BN)
    out = a_roots.new_empty(shape)
    if TMA:
        a_hi, a_lo = (TensorDescriptor.from_tensor(x, [BM, BK]) for x in (a_hi, a_lo))
        b_hi, b_lo = (TensorDescriptor.from_tensor(x, [BN, BK]) for x in (b_hi, b_lo))
    bias_steps = (0, 0) if bias is None else bias.expand(m, n).stride()
    split_product[(tiles,)](
        a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, b_roots if bias is None else bias, out,
        m, n, k, len(a_roots), len(b_roots), alpha, beta, *bias_steps, BM, BN, BK, TMA,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return out
