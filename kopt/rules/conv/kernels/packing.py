"""Packs a convolution's operands in 16 bits, channels last, so that each tap is one aligned run of channels.

    x[N, G * C, D, H, W] -> [N * G, 1 or 2 halves, padded D * H * W, padded C]
    weight[C_out, C, *kernel] -> [1 or 2 halves, C_out, taps, padded C]

16-bit types are copied. float32 becomes (hi + lo / 2**11) * 2**(exponent - 141) in float16, with one exponent for each
sample and for each filter. `hi` alone has TF32's 11 bits, and both have 22. A tie rounds to even, or with `away` from
zero. A value is tiny if it is not zero and its `hi` is under 2**-14. Its error is then at most that of 2**-13.

Packing leaves what a product needs to judge the harm of that, all in the packed units:

    counts     of each sample's tiny values. From 64 on, a count only says that there are many
    marks      each sample's first exponent in the low byte, and then a bit for each band of pixels with a tiny value
    limits[0]  tiny inputs cost a sum no more than rounding terms that add up to this, or to twice their count
    limits[1]  tiny weights cost it no more than rounding terms that add up to this times its largest input
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import spatial
from kopt.rules.kernels.layout import untransposed
from kopt.rules.kernels.tf32 import to_tf32


@triton.jit
def is_tiny(value, raw):
    return (raw != 0) & (tl.abs(value) < 2.0**-14)


@triton.jit
def is_huge(exponent):
    """Whether its unit, times another, could overflow. An infinity has such an exponent."""
    return exponent > 204


@triton.jit
def unit_of(exponent):
    return ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def in_units(raw, exponent):
    return raw * ((268 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_of(sizes):
    return tl.minimum(tl.maximum(tl.max(sizes).to(tl.int32, bitcast=True) >> 23, 15), 254)


@triton.jit
def bands(first, last, PIXELS: spatial):
    """The bits of `marks` for these packed pixels and those between them."""
    BAND: spatial = (PIXELS + 53) // 54
    lowest = tl.full((), 256, tl.int64)
    return (lowest << (tl.minimum(last, PIXELS - 1) // BAND + 1)) - (lowest << (first // BAND))


@triton.jit
def store_halves(to, value, kept, PLANE: spatial, HALVES: tl.constexpr, AWAY: tl.constexpr):
    high = (to_tf32(value) if AWAY else value).to(to.dtype.element_ty)
    tl.store(to, high, kept)
    if HALVES == 2:
        tl.store(to + PLANE, ((value - high.to(tl.float32)) * 2048.0).to(tl.float16), kept)


@triton.jit
def size_order(x):
    """An integer that grows with |x|, but is largest at zero."""
    return x.to(tl.uint32, bitcast=True) * 2 - 1


@triton.jit
def has_tiny(raw, exponent):
    return tl.min(size_order(raw)) < size_order(unit_of(exponent) * 2.0**-14)


@triton.jit
def noted(raw, exponent, count, marks, own):
    """Records a block's tiny values, and raises those that would become zero, so that a product can find them.

    The loads spare most atomics where such values are everywhere.
    """
    tiny = is_tiny(in_units(raw, exponent), raw)
    size = tl.maximum(tl.abs(raw), unit_of(exponent) * 2.0**-24).to(tl.int32, bitcast=True)
    raw = tl.where(tiny, (size | raw.to(tl.int32, bitcast=True) & -(2**31)).to(tl.float32, bitcast=True), raw)
    found = tl.sum(tiny.to(tl.float32)).to(tl.int32)
    tl.atomic_add(count, tl.minimum(found, 64), tl.load(count, volatile=True) < 64, sem="relaxed")
    tl.atomic_or(marks, own, (tl.load(marks, volatile=True) & own) != own, sem="relaxed")
    return raw


@triton.jit
def gather_limits(filters, limits, FILTERS: tl.constexpr):
    """The largest of each limit among the filters."""
    for row in tl.static_range(2):
        largest = tl.zeros((128,), tl.float32)
        for start in range(0, FILTERS, 128):
            f = start + tl.arange(0, 128)
            largest = tl.maximum(largest, tl.load(filters + (row + 1) * FILTERS + f, f < FILTERS, 0.0))
        tl.store(limits + row, tl.max(largest))


@triton.jit
def pack_input(
    x, filters, packed, exponents, counts, marks, limits, queued, N_STEP, C_STEP: spatial, D_STEP: spatial,
    H_STEP: spatial, W_STEP: spatial, D: spatial, H: spatial, W: spatial,
    SIZE_D: spatial, SIZE_H: spatial, SIZE_W: spatial,
    LOW_D: tl.constexpr, LOW_H: tl.constexpr, LOW_W: tl.constexpr, G: tl.constexpr, C: tl.constexpr, CP: tl.constexpr,
    FILTERS: tl.constexpr, HALVES: tl.constexpr, PASS: tl.constexpr, PROGRAMS: spatial, BP: tl.constexpr,
    BC: tl.constexpr, AWAY: tl.constexpr,
):  # fmt: skip
    """The `guess` pass raises the exponent of any sample that needs a larger one. `mend` redoes those samples."""
    PIXELS: spatial = SIZE_D * SIZE_H * SIZE_W
    ACROSS: tl.constexpr = (CP + BC - 1) // BC
    if PASS == "exact" or PASS == "guess":  # noqa: SIM102 (one test is static, the other is not)
        if tl.program_id(0) == 0:  # this spares two small launches
            gather_limits(filters, limits, FILTERS)
            tl.store(queued, 0)
    plane = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    n = plane // G
    x += n * N_STEP + plane % G * C * C_STEP
    packed += plane * (HALVES * PIXELS * CP)
    first = tl.program_id(0) % PROGRAMS
    turns = 1
    if PASS != "copy":
        exponent = (tl.load(marks + n) & 255).to(tl.int32)
    if PASS == "mend":
        guessed, exponent = exponent, tl.load(exponents + n)
        turns = tl.where(exponent != guessed, tl.cdiv(tl.cdiv(PIXELS, BP) * ACROSS - first, PROGRAMS), 0)
    for turn in range(turns):
        block = first + turn * PROGRAMS
        top = block // ACROSS * BP
        p, c = top + tl.arange(0, BP), block % ACROSS * BC + tl.arange(0, BC)
        d, h, w = p // (SIZE_H * SIZE_W) - LOW_D, p // SIZE_W % SIZE_H - LOW_H, p % SIZE_W - LOW_W
        inside = (p < PIXELS) & (d >= 0) & (d < D) & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        at = (d * D_STEP + h * H_STEP + w * W_STEP)[:, None] + (c * C_STEP)[None, :]
        value = tl.load(x + at, inside[:, None] & (c < C)[None, :], 0.0)
        if PASS == "guess":
            needed = exponent_of(tl.abs(value))
            tl.atomic_max(exponents + n, needed, needed > exponent, sem="relaxed")
        if PASS != "copy":
            if has_tiny(value, exponent):
                value = noted(value, exponent, counts + n, marks + n, bands(top, top + BP - 1, PIXELS))
            value = in_units(value, exponent)
        to, kept = packed + (p[:, None] * CP + c[None, :]), (p < PIXELS)[:, None] & (c < CP)[None, :]
        store_halves(to, value, kept, PIXELS * CP, HALVES, AWAY and HALVES == 1)


@triton.jit
def filter_values(weight, k, C: tl.constexpr, CP: tl.constexpr, TAPS: tl.constexpr, C_STEP, TAP_STEP):
    real = (k < TAPS * CP) & (k % CP < C)
    return tl.load(weight + (k % CP * C_STEP + k // CP * TAP_STEP), real, 0.0), real


@triton.jit
def pack_filters(
    weight, packed, whole, filters, G_STEP: tl.constexpr, F_STEP: tl.constexpr, C_STEP: tl.constexpr,
    TAP_STEP: tl.constexpr, FILTERS: tl.constexpr, CO: tl.constexpr, C: tl.constexpr, CP: tl.constexpr,
    TAPS: tl.constexpr, FLIP: tl.constexpr, HALVES: tl.constexpr, AWAY: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """`filters` gets three rows: each filter's unit, and its two limits."""
    K: tl.constexpr = TAPS * CP
    STEP: tl.constexpr = -TAP_STEP if FLIP else TAP_STEP
    f = tl.program_id(0)
    weight += f // CO * G_STEP + f % CO * F_STEP + ((TAPS - 1) * TAP_STEP if FLIP else 0)
    peaks = tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        raw, _ = filter_values(weight, start + tl.arange(0, BK), C, CP, TAPS, C_STEP, STEP)
        peaks = tl.maximum(peaks, tl.where(raw == raw, tl.abs(raw), float("inf")))
    exponent, empty = exponent_of(peaks), tl.max(peaks) == 0
    # Sums of zero would put every tile in doubt, so a filter of zeros gets other weights and a unit of zero.
    stand_in = tl.where(empty, 4096.0, 0.0)
    sizes, losses = tl.zeros((BK,), tl.float32), tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        raw, real = filter_values(weight, k, C, CP, TAPS, C_STEP, STEP)
        value = in_units(raw, exponent) + tl.where(real, stand_in, 0.0)
        tl.store(whole + f * K + k, raw, k < K)
        store_halves(packed + f * K + k, value, k < K, FILTERS * K, HALVES, AWAY)
        sizes += tl.abs(value)
        losses += tl.where(is_tiny(value, raw), tl.clamp(tl.abs(value) * 2.0**22, 2.0**-100, 2.0**-14), 0.0)
    tl.store(filters + f, tl.where(empty, 0.0, unit_of(exponent)))
    tl.store(filters + FILTERS + f, tl.where(is_huge(exponent), 0.0, tl.sum(sizes) * 2.0**-14))
    tl.store(filters + 2 * FILTERS + f, tl.where(is_huge(exponent), float("inf"), tl.sum(losses)))


def peak_exponents(x, margin):
    return ((x.abs().nan_to_num(0).amax(list(range(1, x.dim()))).view(torch.int32) >> 23) + margin).clamp(15, 254)


def pack(x, filters, groups, padded, sizes, lows, halves, guess, away):
    """The packed input. With `filters` it is scaled, and has exponents, counts, marks, limits and an empty queue.

    With `guess`, the exponents come from a few pixels, which saves a read of x.
    """
    batch, channels, *extent = x.shape
    pixels = math.prod(sizes)
    packed = x.new_empty((batch * groups, halves, pixels, padded), dtype=x.dtype if filters is None else torch.float16)
    bc = min(64, triton.next_power_of_2(padded))
    bp = min(512, 4096 // bc, triton.next_power_of_2(pixels) if isinstance(pixels, int) else 512)  # it may vary
    blocks = triton.cdiv(pixels, bp) * triton.cdiv(padded, bc)

    def launch(name, found, programs):
        pack_input[(batch * groups * programs,)](
            x, filters, packed, *found, *x.stride(), *extent, *sizes, *lows, groups, channels // groups, padded,
            0 if filters is None else filters.shape[1], halves, name, programs, bp, bc, away, num_warps=4, num_stages=1,
        )  # fmt: skip

    if filters is None:
        launch("copy", [None] * 5, blocks)
        return (packed,)
    few = 4 if guess and min(extent) > 1 else 8
    seen = x[(..., *[slice(size // few // 2, None, size // few + 1) for size in extent])] if guess else x
    exponents = peak_exponents(seen, 3 if guess else 0)
    counts = exponents >> 8  # zeros, for which Inductor needs no launch this way
    found = exponents, counts, exponents.long(), x.new_empty(2), exponents.new_empty(1)
    launch("guess" if guess else "exact", found, blocks)
    if guess:
        launch("mend", found, triton.cdiv(blocks, 16))
    return packed, *found


def pack_weight(weight, groups, padded, transposed):
    """A 16-bit weight. A transposed one becomes that of a plain convolution."""
    weight = untransposed(weight, groups) if transposed else weight
    return torch.nn.functional.pad(weight.flatten(2).mT, (0, padded - weight.shape[1])).contiguous()[None]


def scale_weight(weight, groups, padded, transposed, halves, away):
    """The same for float32, in one launch: the packed weight, an unscaled copy in that order, and `filters`."""
    weight = weight.flatten(2)
    grouped = weight.unflatten(0, (groups, -1))
    grouped = grouped.transpose(1, 2) if transposed else grouped
    _, width, channels, taps = grouped.shape
    whole, filters = weight.new_empty((groups * width, taps, padded)), weight.new_empty((3, groups * width))
    packed = weight.new_empty((halves, *whole.shape), dtype=torch.float16)
    pack_filters[(groups * width,)](
        weight, packed, whole, filters, *grouped.stride(), groups * width, width, channels, padded, taps, transposed,
        halves, away, min(1024, triton.next_power_of_2(taps * padded)), num_warps=4, num_stages=1,
    )  # fmt: skip
    return packed, whole, filters
