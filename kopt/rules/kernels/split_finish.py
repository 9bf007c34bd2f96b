"""What follows a float32 product's tile: out[B, M, N] = ending(epilogue(alpha * tile + beta * bias)).

A triangle is `triu` or `tril`. A reduction leaves one value for each row of a tile, in out[B, M, tiles across], and the
caller reduces those. With K shared out in parts, there is neither epilogue nor ending: out is [B, parts, M, N], and the
parts are then added in a fixed order. With HEADS, the memory of out holds [B / HEADS, M, HEADS, N].
"""

import triton
import triton.language as tl

from kopt.rules.kernels.exact import doubted_blocks, exact_block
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
def in_triangle(value, other, top, left, ENDING: tl.constexpr, DIAGONAL: tl.constexpr):
    """`value`, but `other` where a triangle discards it."""
    if ENDING == "triu" or ENDING == "tril":
        m, n = (top + tl.arange(0, value.shape[0]))[:, None], (left + tl.arange(0, value.shape[1]))[None, :]
        value = tl.where(n - m >= DIAGONAL if ENDING == "triu" else n - m <= DIAGONAL, value, other)
    return value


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
        tl.store(out + row * N + n, in_triangle(total, 0.0, top, left, ENDING, DIAGONAL), (m < M) & (n < N))
    else:
        at = out + row * tl.cdiv(N, total.shape[1]) + left // total.shape[1]
        tl.store(at, reduce_rows(total, n < N, ENDING), m < M)


@triton.jit
def tile_doubts(doubt, top, left, ENDING: tl.constexpr, DIAGONAL: tl.constexpr):
    """The bits that `redo` takes. A reduction needs whole rows of the tile."""
    reduces: tl.constexpr = ENDING != "" and ENDING != "triu" and ENDING != "tril"
    ROWS: tl.constexpr = 16 if reduces or doubt.shape[0] <= 64 else 32
    COLUMNS: tl.constexpr = doubt.shape[1] if reduces else min(doubt.shape[1], 32)
    return doubted_blocks(in_triangle(doubt, False, top, left, ENDING, DIAGONAL), ROWS, COLUMNS)


@triton.jit
def redo(
    doubts, a, b, start, stop, bias, out, epilogue_args, slab, top, left, B, M, N, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr, HEADS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Takes the exact path for the doubted blocks of a tile that is finished already.

    Several programs of a small tile share a multiprocessor, so they get small blocks, which need few registers.
    """
    reduces: tl.constexpr = ENDING != "" and ENDING != "triu" and ENDING != "tril"
    ROWS: tl.constexpr = 16 if reduces or BM <= 64 else 32
    COLUMNS: tl.constexpr = BN if reduces else min(BN, 32)
    BK: tl.constexpr = 16 if reduces or BM * BN <= 64 * 64 else 32
    tl.debug_barrier()  # other threads stored the first answer
    for block in range(BM // ROWS * (BN // COLUMNS)):
        row, column = top + block % (BM // ROWS) * ROWS, left + block // (BM // ROWS) * COLUMNS
        if ((doubts >> block) & 1 != 0) & (row < M) & (column < N):
            finish(
                exact_block(a, b, row, column, M, N, start, stop, ROWS, COLUMNS, BK), bias, out, epilogue_args, slab,
                row, column, B, M, N, PARTS, ALPHA, BETA, BIAS_B, BIAS_M, BIAS_N, ENDING, DIAGONAL, HEADS,
            )  # fmt: skip


def finishing(like, shape, parts, bn, bias=None, alpha=1.0, beta=0.0, ending="", diagonal=0, heads=1, dtype=None):
    """The bias, an empty result, and the constants of `finish`."""
    batch, m, n = shape
    width = n if ending in ("", "triu", "tril") else triton.cdiv(n, bn)
    out = like.new_empty((batch, parts, m, width), dtype=dtype)
    steps = (0, 0, 0) if bias is None else bias.expand(shape).stride()
    steps = [step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)]
    return bias, out, (parts, alpha, beta, *steps, ending, diagonal, heads)


def add_parts(out):
    return out.sum(1) if out.shape[1] > 1 else out.squeeze(1)
