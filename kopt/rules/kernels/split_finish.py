"""What follows a float32 product's tile: out[B, M, N] = ending(epilogue(alpha * tile + beta * bias)).

A triangle is `triu` or `tril`. A reduction leaves one value for each row of a tile, in out[B, M, tiles across], and the
caller reduces those. With K shared out in parts, there is neither epilogue nor ending: out is [B, parts, M, N], and the
parts are then added in a fixed order. With HEADS, the memory of out holds [B / HEADS, M, HEADS, N].
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.rows import reduce_rows


@triton.jit
def k_range(part, top, left, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr,
            ENDING: tl.constexpr, DIAGONAL: tl.constexpr):  # fmt: skip
    """The steps of K that a program takes: none where a triangle discards its whole tile."""
    start, stop = 0, K
    if PARTS > 1:
        length = tl.cdiv(K, PARTS * BK) * BK
        start, stop = part * length, tl.minimum(part * length + length, K)
    elif ENDING == "triu":
        stop = tl.where(left + BN - 1 - top < DIAGONAL, 0, K)
    elif ENDING == "tril":
        stop = tl.where(left - (top + BM - 1) > DIAGONAL, 0, K)
    return start, stop


@triton.jit
def finish(
    total, bias, out, epilogue_args, slab, top, left, B, M, N, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """`slab` counts the parts of all batches."""
    batch = slab // PARTS
    m, n = (top + tl.arange(0, total.shape[0]))[:, None], (left + tl.arange(0, total.shape[1]))[None, :]
    if ALPHA != 1:
        total *= ALPHA
    if BETA != 0:
        at, wanted = bias + batch.to(tl.int64) * BIAS_B + n.to(tl.int64) * BIAS_N, n < N
        if BIAS_M != 0:
            at, wanted = at + m.to(tl.int64) * BIAS_M, wanted & (m < M)
        if PARTS > 1:
            total += BETA * tl.load(at, wanted & (slab % PARTS == 0), 0.0)
        else:
            total += BETA * tl.load(at, wanted)
    total = epilogue(total, epilogue_args, batch, m, n, B, M, N)
    row = ((slab // HEADS * M + m) * HEADS + slab % HEADS).to(tl.int64)
    if ENDING == "" or ENDING == "triu" or ENDING == "tril":
        if ENDING != "":
            total = tl.where(n - m >= DIAGONAL if ENDING == "triu" else n - m <= DIAGONAL, total, 0.0)
        tl.store(out + row * N + n, total, (m < M) & (n < N))
    else:
        at = out + row * tl.cdiv(N, total.shape[1]) + left // total.shape[1]
        tl.store(at, reduce_rows(total, n < N, ENDING), m < M)


def finishing(like, shape, parts, bn, bias=None, alpha=1.0, beta=0.0, ending="", diagonal=0, heads=1, dtype=None):
    """The bias, an empty result, and the constants of `finish`."""
    batch, m, n = shape
    width = n if ending in ("", "triu", "tril") else triton.cdiv(n, bn)
    out = like.new_empty((batch, parts, m, width), dtype=dtype)
    steps = (0, 0, 0) if bias is None else bias.expand(shape).stride()
    steps = [step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)]
    return like if bias is None else bias, out, (parts, alpha, beta, *steps, ending, diagonal, heads)


def add_parts(out):
    return out.sum(1) if out.shape[1] > 1 else out.squeeze(1)
