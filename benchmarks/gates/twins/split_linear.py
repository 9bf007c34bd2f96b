"""y[M, N] = x[M, K] @ w[N, K].T + bias in one tile, from float16 halves of rows scaled by powers of two.

Where a row spans more than the halves hold, or has an infinity, its results come from a float32 product.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def halves(x, rows, K: tl.constexpr, BLOCK: tl.constexpr):
    r, k = tl.arange(0, 32)[:, None], tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + r * K + k, (r < rows) & (k < K), 0.0)
    peak = tl.max(tl.where(value == value, tl.abs(value), 0.0), 1, keep_dims=True)
    scale = (tl.maximum(peak, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    high = (value / scale).to(tl.float16)
    low = ((value / scale - high.to(tl.float32)) * 2048.0).to(tl.float16)
    lost = (value != 0) & (tl.abs(value) * 16777216.0 < peak)
    wide = tl.max((lost | (tl.abs(value) == float("inf"))).to(tl.int32), 1, keep_dims=True)
    return value, high, low, scale, wide


@triton.jit
def split_linear(x, w, bias, y, M, N, K: tl.constexpr, BLOCK: tl.constexpr):
    m, n = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    x_all, x_high, x_low, x_scale, x_wide = halves(x, M, K, BLOCK)
    w_all, w_high, w_low, w_scale, w_wide = halves(w, N, K, BLOCK)
    small = tl.dot(x_high, w_low.T) + tl.dot(x_low, w_high.T)
    total = (tl.dot(x_high, w_high.T) + small / 2048.0) * x_scale * w_scale.T
    total = tl.where(x_wide + w_wide.T > 0, tl.dot(x_all, w_all.T, input_precision="ieee"), total)
    tl.store(y + m * N + n, total + tl.load(bias + n, n < N), (m < M) & (n < N))


def run(x, w, bias):
    y = x.new_empty((len(x), len(w)))
    split_linear[(1,)](x, w, bias, y, len(x), len(w), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y
