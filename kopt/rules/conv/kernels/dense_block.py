"""Layers that read all the channels so far and add a few: norm, ReLU, convolution. Every tensor is [N, H, W, C].

With few output channels, a convolution is one product of each pixel with all the taps' weights side by side, and then a
sum of that result's shifted slices. So the norm is applied as the features are loaded, and the sum writes beside them.
Sums are float32. float32 operands are first rounded to TF32, as cuDNN rounds them.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.tf32 import to_tf32


@triton.jit
def normed_taps(
    x, norm, w, terms, M, ROW, K, SPAN, PADDED: tl.constexpr, N: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """terms[part] = relu(x * norm[0] + norm[1]) @ w.T, over that part's SPAN steps of the first K channels."""
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    part = tl.program_id(1)
    top, end, read = tl.program_id(0) // ACROSS * BM, M, K
    if PADDED:  # the last tile is one pixel of zeros
        real = (top < M).to(tl.int32)
        top, end, read = tl.minimum(top, M), M + 1 - real, K * real
    m = top + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)
    rows = x + tl.minimum(m, M - 1).to(tl.int64) * ROW
    columns = w + tl.minimum(n, N - 1)[:, None] * K
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(part * SPAN, tl.minimum(part * SPAN + SPAN, tl.cdiv(K, BK))):
        k = step * BK + tl.arange(0, BK)[None, :]
        a = tl.load(rows + k, k < read, 0.0).to(tl.float32)
        a = a * tl.load(norm + k, k < read, 0.0) + tl.load(norm + K + k, k < read, 0.0)
        a = tl.maximum(a, 0.0, tl.PropagateNan.ALL)
        b = tl.load(columns + k, k < K, 0.0)
        a = to_tf32(a) if b.dtype == tl.float32 else a.to(b.dtype)
        total = tl.dot(a, b.T, total, input_precision="tf32")
    tl.store(terms + (part.to(tl.int64) * (M + PADDED) + m) * N + n[None, :], total, (m < end) & (n[None, :] < N))


@triton.jit
def sum_taps(
    terms, bias, y, M, H, W, ROW, FIRST, PARTS: tl.constexpr, C: tl.constexpr,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, GAP_H: tl.constexpr, GAP_W: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Writes C channels of y from FIRST on. Taps are centred on their pixel.

    Those outside the image read the padding's terms, which are zero unless a weight is not finite.
    """
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    N: tl.constexpr = KERNEL_H * KERNEL_W * C
    m = tl.program_id(0) // ACROSS * BM + tl.arange(0, BM)[:, None]
    c = tl.program_id(0) % ACROSS * BC + tl.arange(0, BC)[None, :]
    live, h, w = (m < M) & (c < C), m // W % H, m % W
    m = m.to(tl.int64)
    total = tl.zeros((BM, BC), tl.float32)
    for tap in tl.static_range(KERNEL_H * KERNEL_W):
        down = tap // KERNEL_W * GAP_H - (KERNEL_H - 1) * GAP_H // 2
        right = tap % KERNEL_W * GAP_W - (KERNEL_W - 1) * GAP_W // 2
        at = m + (down * W + right)
        if N > C:
            at = tl.where((h >= -down) & (h < H - down) & (w >= -right) & (w < W - right), at, M)
        for _ in tl.static_range(PARTS):
            total += tl.load(terms + at * N + (tap * C + c), live, 0.0).to(tl.float32)
            at += M + (1 if N > C else 0)
    if bias is not None:
        total += tl.load(bias + c, c < C, 0.0).to(tl.float32)
    tl.store(y + m * ROW + (FIRST + c), total, live)


def tap_terms(x, norm, w, parts, padded, *, BM, BN, BK, WARPS, STAGES):
    """float32 [parts, pixels, taps * C_out], from as many of x's channels as the weight [taps * C_out, C_in] takes.

    If `padded`, one more pixel stands for the padding.
    """
    pixels, (n, k) = x.numel() // x.shape[-1], w.shape
    terms = x.new_empty((parts, pixels + padded, n), dtype=torch.float32)
    normed_taps[((triton.cdiv(pixels, BM) + padded) * triton.cdiv(n, BN), parts)](
        x, norm, w, terms, pixels, x.shape[-1], k, triton.cdiv(k, parts * BK), padded, n, BM, BN, BK,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return terms


def gather(terms, bias, y, first, kernel, dilation):
    """Sums the terms into y's channels from `first` on, and returns y."""
    pixels, channels = y.numel() // y.shape[3], terms.shape[-1] // (kernel[0] * kernel[1])
    width = min(64, triton.next_power_of_2(channels))
    rows = 512 // width
    sum_taps[(triton.cdiv(pixels, rows) * triton.cdiv(channels, width),)](
        terms, bias, y, pixels, *y.shape[1:], first, terms.shape[0], channels, *kernel, *dilation, rows, width,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    return y


def copy_into(x, y, first):
    """Copies x[N, C, H, W] into y's channels from `first` on."""
    return gather(x.movedim(1, -1).contiguous()[None], None, y, first, (1, 1), (1, 1))
