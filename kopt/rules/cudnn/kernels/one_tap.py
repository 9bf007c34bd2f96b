"""y[pixels, N] = epilogue(x[pixels, K] @ w[N, K].T + bias): a channels-last convolution with one tap and no stride.

Products are summed in float32 and rounded once, after the epilogue. float32 operands are first rounded to TF32, as
cuDNN rounds them, since tensor cores would truncate. With EXACT, what the rounding left is multiplied too.
N and K count the channels of one of G groups. A gate[samples, K] first scales x, in the type of x.
"""

import math

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, spatial
from kopt.rules.kernels.tf32 import tf32_products, to_tf32


@triton.jit
def one_tap_product(
    x, gate, w, bias, y, epilogue_args, SAMPLES, P: spatial, N: tl.constexpr, K: tl.constexpr,
    G: tl.constexpr, EXACT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    group = tl.program_id(0) // ACROSS % G if G > 1 else 0
    m = tl.program_id(0) // (ACROSS * G) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)[None, :]
    pixel = tl.minimum(m, SAMPLES * P - 1)
    rows = x + pixel.to(tl.int64) * (G * K) + group * K + k
    columns = w + (group * N + tl.minimum(n, N - 1))[:, None] * K + k
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        if K % BK:
            a, b = tl.load(rows + start, k < K - start, 0.0), tl.load(columns + start, k < K - start, 0.0)
        else:
            a, b = tl.load(rows + start), tl.load(columns + start)
        if gate is not None:
            a *= tl.load(gate + (pixel // P).to(tl.int64) * (G * K) + group * K + k + start, k < K - start, 0.0)
        if EXACT:
            total += tf32_products(a, b, tl.load(columns + (G * N * K + start), k < K - start, 0.0))
        else:
            total = tl.dot(to_tf32(a) if a.dtype == tl.float32 else a, b.T, total, input_precision="tf32")
    c, real = group * N + n[None, :], n[None, :] < N
    if bias is not None:
        total += tl.load(bias + c, real, 0.0).to(tl.float32)
    total = epilogue(total, epilogue_args, m // P, c, m % P, SAMPLES, G * N, P)
    tl.store(y + m.to(tl.int64) * (G * N) + c, total, (m < SAMPLES * P) & real)


def one_tap(x, gate, w, bias, epilogue_args, dtype, *, BM, BN, BK, WARPS, STAGES):
    """`x` is [samples, G * K, *size] and channels-last, and so is the result. `w` is [parts, G * N, K].

    A float32 weight is in TF32 already. A second part holds what that rounding left.
    """
    samples, (halves, n, k), pixels = x.shape[0], w.shape, math.prod(x.shape[2:])
    groups = x.shape[1] // k
    y = x.new_empty((samples, *x.shape[2:], n), dtype=dtype)
    one_tap_product[(triton.cdiv(samples * pixels, BM) * groups * triton.cdiv(n // groups, BN),)](
        x, gate, w, bias, y, *epilogue_args, samples, pixels, n // groups, k, groups, halves == 2, BM, BN, BK,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return y.movedim(-1, 1)
