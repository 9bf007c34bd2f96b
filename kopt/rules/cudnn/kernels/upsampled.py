"""A convolution of x[N, K, H, W] after nearest upsampling, as one with fewer taps on x itself.

Each phase of the output reads a pixel through several taps, which are summed in float32 and rounded once. That adds
the error of one more rounding of the weights. The phases become filters for the library, and a pass interleaves them.
`inf * a + inf * b` can be NaN where `inf * (a + b)` is not, and a sum of float16 taps can overflow. So that pass
computes every result that is not finite again, from the weight's own taps.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.layout import channels_last


@triton.jit
def sum_taps(
    weight, sums, C: tl.constexpr, K: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    FH: tl.constexpr, FW: tl.constexpr, WC: tl.constexpr, WK: tl.constexpr, WH: tl.constexpr, WW: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """sums[FH, FW, C, TH, TW, K], from a weight at any strides. Phase r's tap j goes into its tap (r + j) // factor."""
    TH: tl.constexpr = (KH - 1) // FH + 1
    TW: tl.constexpr = (KW - 1) // FW + 1
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    c, k = pair // K, pair % K
    for phase in range(FH * FW):
        for tap in tl.static_range(TH * TW):
            total = tl.zeros((BLOCK,), tl.float32)
            for term in tl.static_range(FH * FW):
                h, w = tap // TW * FH + term // FW - phase // FW, tap % TW * FW + term % FW - phase % FW
                real = (c < C) & (h >= 0) & (h < KH) & (w >= 0) & (w < KW)
                total += tl.load(weight + (c * WC + k * WK + h * WH + w * WW), real, 0.0).to(tl.float32)
            tl.store(sums + (((phase * C + c) * (TH * TW) + tap) * K + k), total, c < C)


@triton.jit
def interleave(
    z, x, weight, bias, y, epilogue_args, SAMPLES, C: tl.constexpr, K: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    FH: tl.constexpr, FW: tl.constexpr, WC: tl.constexpr, WK: tl.constexpr, WH: tl.constexpr, WW: tl.constexpr,
    H: tl.constexpr, W: tl.constexpr, PAD_H: tl.constexpr, PAD_W: tl.constexpr, OUT_H: tl.constexpr,
    OUT_W: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """z[N, ZH, ZW, FH, FW, C] holds the convolution with all the padding that reaches a pixel."""
    ZH: tl.constexpr = H + (KH - 1) // FH
    ZW: tl.constexpr = W + (KW - 1) // FW
    P: tl.constexpr = OUT_H * OUT_W
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    DOWN: tl.constexpr = (P + BP - 1) // BP
    DEEP: tl.constexpr = (K + 15) // 16
    n, c = tl.program_id(0) // (ACROSS * DOWN), tl.program_id(0) % ACROSS * BC + tl.arange(0, BC)[None, :]
    p, sample = tl.program_id(0) // ACROSS % DOWN * BP + tl.arange(0, BP)[:, None], n.to(tl.int64)
    top, left, inside = p // OUT_W - PAD_H, p % OUT_W - PAD_W, (p < P) & (c < C)
    bottom, right = top + (KH - 1), left + (KW - 1)
    place = ((sample * ZH + bottom // FH) * ZW + right // FW) * (FH * FW) + bottom % FH * FW + right % FW
    value = tl.load(z + place * C + c, inside, 0.0).to(tl.float32)
    if tl.sum(value * 0.0) != 0.0:
        again = tl.zeros((BP, BC), tl.float32)
        for step in range(KH * KW * DEEP):
            tap, k = step // DEEP, step % DEEP * 16 + tl.arange(0, 16)
            h, w = top + tap // KW, left + tap % KW
            real = (p < P) & (h >= 0) & (h < H * FH) & (w >= 0) & (w < W * FW) & (k < K)[None, :]
            pixels = tl.load(x + ((sample * H + h // FH) * W + w // FW) * K + k[None, :], real, 0.0)
            taps = weight + (c * WC + k[:, None] * WK + tap // KW * WH + tap % KW * WW)
            again = tl.dot(pixels, tl.load(taps, (c < C) & (k < K)[:, None], 0.0), again, input_precision="tf32")
        value = tl.load(z + place * C + c, inside, 0.0).to(tl.float32)  # which spares the loop its registers
        value = tl.where(value * 0.0 == 0.0, value, again)
    if bias is not None:
        value += tl.load(bias + c, c < C).to(tl.float32)
    tl.store(y + (sample * P + p) * C + c, epilogue(value, epilogue_args, n, c, p, SAMPLES, C, P), inside)


def summed_taps(weight, factors):
    """A channels-last weight with a filter for each phase of each filter. Each factor divides the taps less one."""
    (filters, channels), taps = weight.shape[:2], [(weight.shape[2 + a] - 1) // factors[a] + 1 for a in range(2)]
    sums = weight.new_empty((factors[0] * factors[1] * filters, *taps, channels))
    sum_taps[(triton.cdiv(filters * channels, 256),)](
        weight, sums, *weight.shape, *factors, *weight.stride(), 256, num_warps=8, num_stages=1
    )
    return sums.movedim(-1, 1)


def upsampled(x, sums, weight, bias, factors, padding, size, epilogue_args, dtype, *, BP, BC):
    """`x` is channels-last, and so is the result, which has this `size`."""
    reach = [sums.shape[2] - 1, sums.shape[3] - 1]
    z = torch.convolution(x, sums, None, [1, 1], reach, [1, 1], False, [0, 0], 1)
    samples, filters = x.shape[0], weight.shape[0]
    y = x.new_empty((samples, *size, filters), dtype=dtype)
    interleave[(samples * triton.cdiv(size[0] * size[1], BP) * triton.cdiv(filters, BC),)](
        channels_last(z), x, weight, bias, y, *epilogue_args, samples, *weight.shape, *factors, *weight.stride(),
        *x.shape[2:], *padding, *size, BP, BC, num_warps=4, num_stages=1,
    )  # fmt: skip
    return y.movedim(-1, 1)
