"""Which tile of a product a program takes, and how it loads a bias, or a block of rows that lie one after another."""

import triton
import triton.language as tl


@triton.jit
def corner(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's first row and column. Tiles run down bands of 8, to share operands through L2."""
    band = 8 * tl.cdiv(N, BN)
    top, tile = tile // band * 8, tile % band
    height = tl.minimum(tl.cdiv(M, BM) - top, 8)
    return (top + tile % height) * BM, tile // height * BN


@triton.jit
def place(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """The same in a batch, with the matrix first."""
    each = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    top, left = corner(tile % each, M, N, BM, BN)
    return tile // each, top, left


@triton.jit
def fetch(x, first, k, rows, K, ROWS: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, RAGGED: tl.constexpr = False):
    """With TMA or RAGGED, columns past K are zeros. Rows past the end reach only results that are never stored."""
    if TMA:
        block = x.load([first, k])
    else:
        row, column = tl.minimum(first + tl.arange(0, ROWS), rows - 1).to(tl.int64), (k + tl.arange(0, BK))[None, :]
        at = x + row[:, None] * K + column
        block = tl.load(at, column < K, 0.0) if RAGGED else tl.load(at)
    return block


@triton.jit
def pick(which, first, second, third):
    """A sibling's number, pointer or descriptor. There may be no second or third."""
    chosen = first
    if second is not None:  # noqa: SIM102 - the compiler makes this test, and the GPU the next
        if which == 1:
            chosen = second
    if third is not None:  # noqa: SIM102
        if which == 2:
            chosen = third
    return chosen


@triton.jit
def with_bias(total, bias, n, N):
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    return total
