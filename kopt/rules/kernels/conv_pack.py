"""Packs a convolution's operands in 16 bits, channels last, so that each tap is one aligned run of channels.

    x[N, G * C, D, H, W] -> [N * G, 1 or 2 halves, padded D * H * W, padded C]
    weight[C_out, C, *kernel] -> [C_out, 1 or 2 halves, taps, padded C]

16-bit types are copied. float32 becomes (hi + lo / 2**11) * 2**(exponent - 141) in float16, with one exponent for each
sample and for each filter. `hi` alone has TF32's 11 bits, and both have 22, for every element within 2**25 of the
largest finite one that shares its exponent. A smaller one is kept to 2**-36 of that peak, or 2**-47 with both halves.
A tie rounds to even, or with `away` from zero.

A sample gets the exponent 255 if a whole run of its pixels is smaller than that, and not zero. It must then be read
where it lies. A run is the fewest pixels with 16 values, so that a value which is near zero by chance does not count.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
import math

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.layout import untransposed
from kopt.rules.kernels.scaling import finite_peaks
from kopt.rules.kernels.tf32 import rounded_weight, to_tf32


@triton.jit
def pack_input(
    x, exponents, other, packed, N_STEP, C_STEP: tl.constexpr, D_STEP: tl.constexpr, H_STEP: tl.constexpr,
    W_STEP: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    SIZE_D: tl.constexpr, SIZE_H: tl.constexpr, SIZE_W: tl.constexpr,
    LOW_D: tl.constexpr, LOW_H: tl.constexpr, LOW_W: tl.constexpr, G: tl.constexpr, C: tl.constexpr, CP: tl.constexpr,
    HALVES: tl.constexpr, PASS: tl.constexpr, PROGRAMS: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
    RUN: tl.constexpr, AWAY: tl.constexpr,
):  # fmt: skip
    """The `guess` pass puts in `other` any larger exponent that a sample needs. `mend` redoes those samples."""
    PIXELS: tl.constexpr = SIZE_D * SIZE_H * SIZE_W
    ACROSS: tl.constexpr = (CP + BC - 1) // BC
    plane = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    n = plane // G
    x += n * N_STEP + plane % G * C * C_STEP
    packed += plane * (HALVES * PIXELS * CP)
    first = tl.program_id(0) % PROGRAMS
    count = 1
    if PASS != "copy":
        exponent = tl.load(exponents + n)
    if PASS == "mend":
        count = tl.where(exponent != tl.load(other + n), tl.cdiv(tl.cdiv(PIXELS, BP) * ACROSS - first, PROGRAMS), 0)
    for turn in range(count):
        block = first + turn * PROGRAMS
        p, c = block // ACROSS * BP + tl.arange(0, BP), block % ACROSS * BC + tl.arange(0, BC)
        d, h, w = p // (SIZE_H * SIZE_W) - LOW_D, p // SIZE_W % SIZE_H - LOW_H, p % SIZE_W - LOW_W
        inside = (p < PIXELS) & (d >= 0) & (d < D) & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        at = (d * D_STEP + h * H_STEP + w * W_STEP)[:, None] + (c * C_STEP)[None, :]
        value = tl.load(x + at, inside[:, None] & (c < C)[None, :], 0.0)
        to, kept = packed + (p[:, None] * CP + c[None, :]), (p < PIXELS)[:, None] & (c < CP)[None, :]
        if PASS != "copy":
            found = (value.to(tl.int32, bitcast=True) >> 23) & 255
            peaks = tl.max(tl.max(tl.where(found < 255, found, 0), 1).reshape(BP // RUN, RUN), 1)
            needed = tl.max(tl.where((peaks > 0) & (peaks < exponent - 28), 255, peaks))
            # Programs that read the 255 too early spoil only what will not be used.
            tl.atomic_max((other if PASS == "guess" else exponents) + n, needed, needed > exponent, sem="relaxed")
            value *= ((268 - exponent) << 23).to(tl.float32, bitcast=True)
        if HALVES == 2:  # an infinity goes in `lo` alone, or it would meet the weight's `lo`, whose sign is arbitrary
            high = tl.clamp(value, -32768.0, 32768.0).to(tl.float16)
            tl.store(to, high, kept)
            tl.store(to + PIXELS * CP, ((value - high.to(tl.float32)) * 2048.0).to(tl.float16), kept)
        else:
            value = to_tf32(value) if AWAY else value
            tl.store(to, value.to(packed.dtype.element_ty), kept)


def peak_exponents(x, margin=0):
    return ((finite_peaks(x, list(range(1, x.dim()))).view(torch.int32) >> 23) + margin).clamp(15, 254)


def pack(x, groups, padded, sizes, lows, halves, guess, away):
    """The packed input, and its exponents. With `guess` they come from a few pixels, which saves a read of x."""
    batch, channels, *extent = x.shape
    pixels = math.prod(sizes)
    scaled = x.dtype == torch.float32
    packed = x.new_empty((batch * groups, halves, pixels, padded), dtype=torch.float16 if scaled else x.dtype)
    bc = min(64, triton.next_power_of_2(padded))
    bp = min(512, 4096 // bc, triton.next_power_of_2(pixels))
    blocks = triton.cdiv(pixels, bp) * triton.cdiv(padded, bc)
    run = min(bp, triton.next_power_of_2(triton.cdiv(16, (channels // groups - 1) % bc + 1)))

    def launch(name, exponents, other, programs):
        pack_input[(batch * groups * programs,)](
            x, exponents, other, packed, *x.stride(), *extent, *sizes, *lows, groups, channels // groups, padded,
            halves, name, programs, bp, bc, run, away, num_warps=4, num_stages=1,
        )  # fmt: skip

    if not (scaled and guess):
        exponents = peak_exponents(x) if scaled else x
        launch("exact" if scaled else "copy", exponents, x, blocks)
        return packed, exponents
    few = 4 if min(extent) > 1 else 8
    guessed = peak_exponents(x[(..., *[slice(size // few // 2, None, size // few + 1) for size in extent])], 3)
    missed = torch.zeros_like(guessed)
    launch("guess", guessed, missed, blocks)
    exponents = torch.maximum(guessed, missed)
    launch("mend", exponents, guessed, triton.cdiv(blocks, 16))
    return packed, exponents


def pack_weight(weight, bias, groups, padded, transposed, away):
    """The packed weight, and each filter's scale and bias. A transposed one becomes that of a plain convolution."""
    if transposed:
        weight = untransposed(weight, groups)
    weight = torch.nn.functional.pad(weight.flatten(2).mT, (0, padded - weight.shape[1])).contiguous()
    scales = weight.new_ones(len(weight), dtype=torch.float32)
    bias = torch.zeros_like(scales) if bias is None else bias.float().contiguous()
    if weight.dtype != torch.float32:
        return weight[:, None], scales, bias
    scales = ((peak_exponents(weight) - 14) << 23).view(torch.float32)
    value = weight / scales[:, None, None]
    high = (rounded_weight(value) if away else value).half()
    return torch.stack([high, ((value - high.float()) * 2048.0).half()], 1), scales, bias
