"""y[m] = layer_norm(x[rows[m]]), or zeros where rows[m] is negative. A program holds whole rows of C elements.

Sums are float32, and the variance is taken about the mean, so a shift of the input costs no more than its rounding.
"""

import triton
import triton.language as tl


@triton.jit
def normalise_gathered(
    x, rows, gain, shift, y, M, STEP: tl.constexpr, C: tl.constexpr, EPS: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    m, c = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.arange(0, BLOCK)[None, :]
    m, row = m[:, None], tl.load(rows + m, m < M, -1)[:, None]
    value = tl.load(x + row.to(tl.int64) * STEP + c, (row >= 0) & (c < C), 0.0).to(tl.float32)
    value = tl.where(c < C, value - tl.sum(value, 1, keep_dims=True) / C, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / C + EPS)
    every = tl.broadcast_to(c, (LANES, BLOCK))  # a single row would have its own layout, and the block would follow it
    if gain is not None:
        value *= tl.load(gain + every, c < C).to(tl.float32)
    if shift is not None:
        value += tl.load(shift + every, c < C).to(tl.float32)
    tl.store(y + m.to(tl.int64) * C + c, tl.where(row >= 0, value, 0.0), (m < M) & (c < C))


def window_norm(x, rows, gain, shift, eps, dtype, *, LANES, BLOCK, WARPS):
    y = x.new_empty((rows.shape[0], x.shape[1]), dtype=dtype)
    normalise_gathered[(triton.cdiv(rows.shape[0], LANES),)](
        x, rows, gain, shift, y, rows.shape[0], x.stride(0), x.shape[1], eps, LANES, BLOCK, num_warps=WARPS
    )
    return y
