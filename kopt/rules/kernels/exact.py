"""The exact path of a[M, K] @ b[N, K].T: a small block of the result, from the float32 operands and with no scale.

A kernel stores its tile as usual, and keeps one bit for each block that it doubts. It then computes those again and
stores over them. Only those bits pass from its main loop to this one, which so takes none of its registers.

A block is three TF32 products: each value is hi + lo / 2**10, to 2**-22 of itself or to 2**-146, and lo * lo is
dropped. The error is that of a float32 sum of K / BK terms, plus about 2**-20 * sum(|a| * |b|) at worst. Infinities and
NaNs land where float32 puts them.

In a kernel, an operand is its matrix's address, the step between its rows, and the step along K.
"""

import math

import triton
import triton.language as tl


@triton.jit
def tf32_pair(x):
    """`hi` is finite, and 0 only if `x` is. So an infinity lies in `lo` alone, and keeps its sign in a product."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rounded = (tl.minimum(tl.maximum(size, 0x1000), 0x7F7FE000) + 0x1000) & -0x2000
    rounded = tl.where(size == 0, 0, tl.where(size < 0x7F800000, rounded, 0x3F800000))
    hi = (rounded | (bits ^ size)).to(tl.float32, bitcast=True)
    return tl.join(hi, (x - hi) * 1024.0)


@triton.jit
def operand_block(x, row, k, inside):
    """`x` may hold the bits of its values, as a recurrent layer's state does."""
    at = x[0] + tl.cast(row, tl.int64) * x[1] + tl.cast(k, tl.int64) * x[2]
    return tl.load(at, inside, 0).to(tl.float32, bitcast=True)


@triton.jit
def exact_block(a, b, top, left, M, N, start, stop, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BK: tl.constexpr):
    """The sum from `start` to `stop` of K. As separate dots, the products would each be repeated by several warps."""
    m, n = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((2 * ROWS, 2 * COLUMNS), tl.float32)
    for first in range(start, stop, BK):
        k = first + tl.arange(0, BK)
        x = tf32_pair(operand_block(a, m, k[None, :], (m < M) & (k < stop)[None, :]))
        y = tf32_pair(operand_block(b, n, k[:, None], (n < N) & (k < stop)[:, None]))
        x, y = x.permute(2, 0, 1).reshape(2 * ROWS, BK), y.permute(0, 2, 1).reshape(BK, 2 * COLUMNS)
        sums = tl.fma(tl.dot(x, y, input_precision="tf32"), 1.0, sums)  # tensor cores truncate as they add
    sums = sums.reshape(2, ROWS, 2, COLUMNS)
    lows = tl.arange(0, 2)[:, None, None, None] + tl.arange(0, 2)[None, None, :, None]
    return tl.sum(tl.sum(tl.where(lows == 0, sums, tl.where(lows == 1, sums * (1.0 / 1024.0), 0.0)), 2), 0)


@triton.jit
def doubted_blocks(doubt, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A bit for each of a tile's blocks that holds a true `doubt`. They are numbered down, and then across."""
    down: tl.constexpr = doubt.shape[0] // ROWS
    across: tl.constexpr = doubt.shape[1] // COLUMNS
    tl.static_assert(down * across <= 32)
    found = tl.max(tl.max(doubt.to(tl.int32).reshape(down, ROWS, across, COLUMNS), 3), 1)
    return tl.sum(found << (tl.arange(0, down)[:, None] + down * tl.arange(0, across)[None, :]))


@triton.jit
def matrix_at(x, batch, inner, outer_step, inner_step):
    return x + tl.cast(batch // inner, tl.int64) * outer_step + tl.cast(batch % inner, tl.int64) * inner_step


def distinct_matrices(x):
    """x[..., R, K] as [outer, inner, R, K]. A matrix that is broadcast over the whole batch is there once."""
    if all(size == 1 or step == 0 for size, step in zip(x.shape[:-2], x.stride()[:-2], strict=True)):
        return x[(0,) * (x.dim() - 2)][None, None]
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def strided(x):
    """A batched operand as a kernel's arguments: the tensor, the rest of `matrix_at`'s, and its two steps."""
    x = distinct_matrices(x)
    steps = (0 if size == 1 else step for size, step in zip(x.shape[:2], x.stride()[:2], strict=True))
    return x, x.shape[1], *steps, *x.stride()[2:]
