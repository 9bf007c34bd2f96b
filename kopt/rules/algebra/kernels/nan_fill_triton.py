"""Puts NaN in a product's or a convolution's result `y` wherever an infinity has met a mixed sum, in place.

One operand holds the values that may be infinite, and the other flags the sums that are mixed. A program first looks
for an infinity as cheaply as it can, and on ordinary values that is all. An infinite input leaves no channel of `y`
finite at the places that it reaches, so one channel is read. For an infinite weight, a program reads one filter.
Only then are the meetings counted, in tiles. A product is a convolution with one tap, whose groups are its batch.
"""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def load_marks(at, inside):
    values = tl.load(at, inside, 0)
    marks = tl.abs(values) == float("inf") if values.dtype.is_floating() else values != 0
    return marks.to(tl.float16)


@triton.jit
def tap_reads(place, tap, size, STRIDE: tl.constexpr, PAD: tl.constexpr, GAP: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Along one axis: the input that each place of the result reads through each tap, and whether there is one."""
    if TRANSPOSED:
        at = place[:, None] + PAD - tap[None, :] * GAP
        at = tl.where((at >= 0) & (at % STRIDE == 0), at // STRIDE, -1)
    else:
        at = place[:, None] * STRIDE - PAD + tap[None, :] * GAP
    return at.to(tl.int64), (at >= 0) & (at < size)


@triton.jit
def fill_nans(
    y, x, w, samples, groups, filters, channels, places, P1, P2, I0, I1, I2,
    yn, yg, yo, yp, xn, xg, xc, x0, x1, x2, wg, wo, wc,
    K0: tl.constexpr, K1: tl.constexpr, K2: tl.constexpr, S0: tl.constexpr, S1: tl.constexpr, S2: tl.constexpr,
    A0: tl.constexpr, A1: tl.constexpr, A2: tl.constexpr, G0: tl.constexpr, G1: tl.constexpr, G2: tl.constexpr,
    TRANSPOSED: tl.constexpr, BY_FILTER: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """P and I are the sizes of `y` and `x`. K, S, A and G are the kernel's size, stride, padding and dilation."""
    TAPS: tl.constexpr = K0 * K1 * K2
    group, piece = (tl.program_id(0) % groups).to(tl.int64), tl.program_id(0) // groups
    y, x, w = y + group * yg, x + group * xg, w + group * wg
    if BY_FILTER:
        first_n, end_n, first_p, end_p, first_o, end_o = 0, samples, 0, places, piece, piece + 1
        found = tl.zeros((1024,), tl.float16)
        for start in range(0, channels * TAPS, 1024):
            term = start + tl.arange(0, 1024)
            at = w + piece.to(tl.int64) * wo + (term // TAPS).to(tl.int64) * wc + term % TAPS
            found += load_marks(at, term < channels * TAPS)
        suspect = tl.max(found) > 0
    else:
        first_n, first_p = piece // tl.cdiv(places, SPAN), piece % tl.cdiv(places, SPAN) * SPAN
        end_n, end_p, first_o, end_o = first_n + 1, tl.minimum(first_p + SPAN, places), 0, filters
        probed = first_p + tl.arange(0, SPAN)
        seen = tl.load(y + first_n.to(tl.int64) * yn + probed.to(tl.int64) * yp, probed < end_p, 0.0)
        suspect = tl.min((tl.abs(seen) < float("inf")).to(tl.int32)) == 0
    if suspect:
        tl.debug_barrier()
        for n in range(first_n, end_n):
            for top in range(first_p, end_p, 64):
                for left in range(first_o, end_o, 32):
                    p, o = top + tl.arange(0, 64), (left + tl.arange(0, 32)).to(tl.int64)[None, :]
                    met = tl.zeros((64, 32), tl.float32)
                    for done in range(0, channels * TAPS, 16):
                        j = done + tl.arange(0, 16)
                        c, t = (j // TAPS).to(tl.int64), j % TAPS
                        i0, in0 = tap_reads(p // P2 // P1, t // K2 // K1, I0, S0, A0, G0, TRANSPOSED)
                        i1, in1 = tap_reads(p // P2 % P1, t // K2 % K1, I1, S1, A1, G1, TRANSPOSED)
                        i2, in2 = tap_reads(p % P2, t % K2, I2, S2, A2, G2, TRANSPOSED)
                        inputs = x + tl.cast(n, tl.int64) * xn + c[None, :] * xc + i0 * x0 + i1 * x1 + i2 * x2
                        met = tl.dot(
                            load_marks(inputs, in0 & in1 & in2 & (c < channels)[None, :]),
                            load_marks(w + o * wo + (c * wc + t)[:, None], (c < channels)[:, None] & (o < end_o)),
                            met,
                        )
                    results = y + tl.cast(n, tl.int64) * yn + o * yo + p.to(tl.int64)[:, None] * yp
                    tl.store(results, met + float("nan"), (met > 0) & (p < end_p)[:, None])


def launch_fill(y, x, w, sizes, steps, window, span):
    """The kernel's arguments from `samples`, from `yn`, and from K0."""
    samples, groups, filters, _, places = sizes[:5]
    by_filter = x.dtype == torch.bool
    pieces = filters if by_filter else samples * triton.cdiv(places, span)
    fill_nans[(groups * pieces,)](y, x, w, *sizes, *steps, *window, by_filter, span, num_stages=1)


def fill_product_nans(y, a, b):
    """y[..., M, N] is of a[..., M, K] and b[..., N, K], with one batch dimension or none."""
    (yg, ym, yn), (ag, am, ak), (bg, bn, bk) = ((0, *each.stride())[-3:] for each in (y, a, b))
    batch, m, n = (1, *y.shape)[-3:]
    sizes, steps = (1, batch, n, a.shape[-1], m, 1, m, 1, 1, m), (0, yg, yn, ym, 0, ag, ak, 0, 0, am, bg, bn, bk)
    launch_fill(y, a, b, sizes, steps, (*[1] * 6, 0, 0, 0, 1, 1, 1, False), 64)
    return y


def fill_convolution_nans(y, x, w, settings):
    """`settings` are the arguments of `aten.convolution` after the bias. `w` is contiguous."""
    stride, padding, dilation, transposed, _, groups = settings
    ones, zeros = [1] * (5 - y.dim()), [0] * (5 - y.dim())
    filters, channels, flat = y.shape[1] // groups, x.shape[1] // groups, y.flatten(2)
    sizes = (y.shape[0], groups, filters, channels, flat.shape[2], *[*ones, *y.shape[2:]][1:], *ones, *x.shape[2:])
    taps = math.prod(w.shape[2:])
    steps = [flat.stride(0), filters * flat.stride(1), *flat.stride()[1:]]
    steps += [x.stride(0), channels * x.stride(1), x.stride(1), *zeros, *x.stride()[2:], filters * channels * taps]
    steps += [taps, filters * taps] if transposed else [channels * taps, taps]
    window = (*ones, *w.shape[2:], *ones, *stride, *zeros, *padding, *ones, *dilation, transposed)
    launch_fill(flat, x, w, sizes, steps, window, 1024)
    return flat.view(y.shape)
