"""y[pixels, N] = epilogue(x[pixels, K] @ w[N, K].T + bias): a channels-last convolution with one tap and no stride.

Products are summed in float32 and rounded once, after the epilogue. float32 operands are first rounded to TF32, as
cuDNN rounds them, since tensor cores would truncate.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import math

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.tf32 import to_tf32


@triton.jit
def one_tap_product(
    x, w, bias, y, epilogue_args, SAMPLES, P: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    m = tl.program_id(0) // ACROSS * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)[None, :]
    rows = x + tl.minimum(m, SAMPLES * P - 1).to(tl.int64) * K + k
    columns = w + tl.minimum(n, N - 1)[:, None] * K + k
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        if K % BK:
            a, b = tl.load(rows + start, k < K - start, 0.0), tl.load(columns + start, k < K - start, 0.0)
        else:
            a, b = tl.load(rows + start), tl.load(columns + start)
        if a.dtype == tl.float32:
            a = to_tf32(a)
        total = tl.dot(a, b.T, total, input_precision="tf32")
    c = n[None, :]
    if bias is not None:
        total += tl.load(bias + c, c < N, 0.0).to(tl.float32)
    total = epilogue(total, epilogue_args, m // P, c, m % P, SAMPLES, N, P)
    tl.store(y + m.to(tl.int64) * N + c, total, (m < SAMPLES * P) & (c < N))


def one_tap_weight(weight):
    w = weight.flatten(1).contiguous()
    if w.dtype == torch.float32:
        w = torch.where(w == w, ((w.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), w)
    return w


def one_tap(x, w, bias, epilogue_args, dtype, *, BM, BN, BK, WARPS, STAGES):
    """`x` is [samples, K, *size] and channels-last, and so is the result."""
    samples, (n, k), pixels = x.shape[0], w.shape, math.prod(x.shape[2:])
    y = x.new_empty((samples, *x.shape[2:], n), dtype=dtype)
    one_tap_product[(triton.cdiv(samples * pixels, BM) * triton.cdiv(n, BN),)](
        x, w, bias, y, *epilogue_args, samples, pixels, n, k, BM, BN, BK, num_warps=WARPS, num_stages=STAGES
    )
    return y.movedim(-1, 1)
