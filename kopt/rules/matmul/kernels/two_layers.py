"""out[M, N] = epilogue(prologue(x[M, K] @ up[H, K].T + up_bias) @ down[N, H].T + down_bias), for small K and N.

A program keeps its rows of `x` and of the result, and goes through H in steps, so the hidden values never reach memory.
K and N are each taken as two powers of two, such as 64 + 32, to waste little on padding. Sums are float32, and the
hidden values are rounded to the operands' 16 bits, as in the original.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue
from kopt.rules.kernels.tiles import with_bias


@triton.jit
def layer_block(x, rows, columns, ROWS, COLUMNS):
    inside = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    return tl.load(x + rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :], inside, 0.0)


@triton.jit
def layer_store(out, total, bias, epilogue_args, m, n, M, N):
    total = with_bias(total, bias, n, N)
    tl.store(out + m.to(tl.int64) * N + n, epilogue(total, epilogue_args, m, n, M, N), (m < M) & (n < N))


@triton.jit
def two_products(
    x, up, up_bias, down, down_bias, out, prologue_args, epilogue_args, M,
    K: tl.constexpr, H: tl.constexpr, N: tl.constexpr, K0: tl.constexpr, K1: tl.constexpr,
    N0: tl.constexpr, N1: tl.constexpr, BM: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    k0, n0 = tl.arange(0, K0), tl.arange(0, N0)
    x0, total0 = layer_block(x, m, k0, M, K), tl.zeros((BM, N0), tl.float32)
    if K1:
        k1 = K0 + tl.arange(0, K1)
        x1 = layer_block(x, m, k1, M, K)
    if N1:
        n1, total1 = N0 + tl.arange(0, N1), tl.zeros((BM, N1), tl.float32)
    for start in range(0, H, BH):
        h = start + tl.arange(0, BH)
        hidden = tl.dot(x0, layer_block(up, h, k0, H, K).T)
        if K1:
            hidden = tl.dot(x1, layer_block(up, h, k1, H, K).T, hidden)
        hidden = with_bias(hidden, up_bias, h[None, :], H)
        hidden = prologue(hidden, prologue_args, m[:, None], h[None, :], M, H)
        if H % BH:
            hidden = tl.where((h < H)[None, :], hidden, 0.0)
        rounded = hidden.to(x0.dtype)
        total0 = tl.dot(rounded, layer_block(down, n0, h, N, H).T, total0)
        if N1:
            total1 = tl.dot(rounded, layer_block(down, n1, h, N, H).T, total1)
    layer_store(out, total0, down_bias, epilogue_args, m[:, None], n0[None, :], M, N)
    if N1:
        layer_store(out, total1, down_bias, epilogue_args, m[:, None], n1[None, :], M, N)


def two_powers(size):
    """A power of two and a smaller one or 0, which together hold `size`."""
    whole = max(16, triton.next_power_of_2(size))
    rest = max(16, triton.next_power_of_2(max(1, size - whole // 2)))
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def two_layers(
    x, up, down, dtype, prologue_args, epilogue_args, up_bias=None, down_bias=None, *, BM, BH, WARPS, STAGES
):
    """`up` and `down` are contiguous."""
    (m, k), (n, h) = x.shape, down.shape
    out = x.new_empty((m, n), dtype=dtype)
    two_products[(triton.cdiv(m, BM),)](
        x.contiguous(), up, up_bias, down, down_bias, out, *prologue_args, *epilogue_args, m,
        k, h, n, *two_powers(k), *two_powers(n), BM, BH, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return [out]
