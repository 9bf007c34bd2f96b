"""A convolution as an implicit product on tensor cores, [cells, taps * C] @ [taps * C, C_out], a place at a time.

With one half, products have 11-bit operands (8 for bfloat16) and are summed in float32. With two, hi * hi is added up
outside the tensor cores, which truncate, and the error is that of a float32 sum plus about 2**-20 * sum(|x| * |w|).
That holds at any range of the operands, down to results of about 2**-110. A result that is too small to outweigh the
error of the tiny values near it is in doubt. Most such are small by cancellation, or read only zeros, and `is_harmed`
clears those. For the others, the tile is multiplied again from the float32 operands, in one TF32 product or three.
"""

import triton
import triton.language as tl

from kopt.rules.conv.kernels.cells import launch_cells, reach
from kopt.rules.conv.kernels.packing import bands, is_huge, is_tiny, pack, unit_of
from kopt.rules.kernels.hooks import spatial
from kopt.rules.kernels.tf32 import split_tf32, tf32_products, to_tf32


@triton.jit
def place_sum(qd, qh, qw, D, H, W, CP: tl.constexpr):
    """Where a place's sum starts in the packed input and in a filter, its length, and its taps along H and W."""
    kd, nd, xd = reach(qd, D[0], D[1], D[2], D[3], D[4], D[5])
    kh, nh, xh = reach(qh, H[0], H[1], H[2], H[3], H[4], H[5])
    kw, nw, xw = reach(qw, W[0], W[1], W[2], W[3], W[4], W[5])
    first, tap = ((xd * H[6] + xh) * W[6] + xw) * CP, ((kd * H[0] + kh) * W[0] + kw) * CP
    return first, tap, tl.where(qw < W[7], nd * nh * nw, 0) * CP, tl.maximum(nh, 1), tl.maximum(nw, 1)


@triton.jit
def step_offsets(k, nh, nw, D, H, W, CP: tl.constexpr):
    """Where step `k` of a sum reads the packed input and the weight, from its first tap."""
    tw, th, td = k // CP % nw, k // CP // nw % nh, k // CP // nw // nh
    pixel = (td * (D[3] * D[5] // D[2]) * H[6] + th * (H[3] * H[5] // H[2])) * W[6] + tw * (W[3] * W[5] // W[2])
    return pixel * CP + k % CP, ((td * D[5] * H[0] + th * H[5]) * W[0] + tw * W[5]) * CP + k % CP


@triton.jit
def coordinates(at, H, W, CP: tl.constexpr):
    return at // (CP * W[6] * H[6]), at // (CP * W[6]) % H[6], at // CP % W[6]


@triton.jit
def packed_product(tile, qd, qh, qw, D, H, W, X, CP: tl.constexpr, HALVES: tl.constexpr, BK: tl.constexpr):
    x, w, rows, columns, _, scaling = tile
    PIXELS: spatial = D[6] * H[6] * W[6]
    first, tap, length, nh, nw = place_sum(qd, qh, qw, D, H, W, CP)
    x += first
    w += tap
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    cross = total
    for start in range(0, length, BK):
        k = start + tl.arange(0, BK)
        in_x, in_w = step_offsets(k, nh, nw, D, H, W, CP)
        a_at, b_at = x + (rows[:, None] + in_x[None, :]), w + (columns[:, None] + in_w[None, :])
        live = (k < length)[None, :]
        a, b = tl.load(a_at, live, 0.0), tl.load(b_at, live, 0.0)
        if HALVES == 2:
            a_low = tl.load(a_at + PIXELS * CP, live, 0.0)
            b_low = tl.load(b_at + X[12] * D[0] * H[0] * W[0] * CP, live, 0.0)
            main = tl.dot(a, b.T)
            cross = tl.dot(a, b_low.T, tl.dot(a_low, b.T, cross))
            total = tl.fma(main, 1.0, total)  # Triton would fold a plain `+` back into the dot
        else:
            total = tl.dot(a, b.T, total)
    if HALVES == 2:
        total += cross * (1.0 / 2048.0)
    doubt = 0
    if len(scaling):
        _, _, _, exponent, count, marks, pixels, limits = scaling
        doubt = is_huge(exponent)
        if (count > 0) | (limits[1] > 0):
            limit = tl.where(count < 64, tl.minimum(2.0 * count, limits[0]), limits[0])
            limit = tl.where((marks & bands(pixels[0], pixels[1], PIXELS)) != 0, limit, 0.0) + limits[1] * 2.0**15
            if (limit > 0) & (length > 0):
                doubt |= ~(tl.min(tl.min(tl.abs(total), 1), 0) > limit)
        doubt = doubt.to(tl.int32)
    return total, doubt


@triton.jit
def is_harmed(tile, qd, qh, qw, D, H, W, FORM):
    """Whether any sum(|x| * |w|) is under the limit for the inputs that its own row reads."""
    x, w, rows, columns, _, scaling = tile
    exponent, limits = scaling[3], scaling[7]
    CP: tl.constexpr = FORM[0]
    BK: tl.constexpr = min(32, FORM[5])
    first, tap, length, nh, nw = place_sum(qd, qh, qw, D, H, W, CP)
    sizes = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    peak, count = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    for start in tl.range(0, length, BK, num_stages=3):
        k = start + tl.arange(0, BK)
        in_x, in_w = step_offsets(k, nh, nw, D, H, W, CP)
        a = tl.abs(tl.load(x + first + (rows[:, None] + in_x[None, :]), (k < length)[None, :], 0.0))
        b = tl.abs(tl.load(w + tap + (columns[:, None] + in_w[None, :]), (k < length)[None, :], 0.0))
        sizes = tl.dot(a, b.T, sizes)
        a = a.to(tl.float32)
        peak = tl.maximum(peak, tl.max(a, 1))
        count += tl.sum(is_tiny(a, a).to(tl.float32), 1)
    safe = tl.min(sizes, 1) >= tl.minimum(2.0 * count, limits[0]) + peak * limits[1]
    return is_huge(exponent) | (limits[1] == float("inf")) | (tl.min(safe.to(tl.int32)) == 0)


@triton.jit
def exact_product(tile, qd, qh, qw, D, H, W, X, CP: tl.constexpr, HALVES: tl.constexpr):
    _, _, rows, columns, _, scaling = tile
    first, tap, length, nh, nw = place_sum(qd, qh, qw, D, H, W, CP)
    raw, w = scaling[0], scaling[1] + tap
    rd, rh, rw = coordinates(rows[:, None], H, W, CP)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, length, 16):
        k = (start + tl.arange(0, 16))[None, :]
        in_x, in_w = step_offsets(k, nh, nw, D, H, W, CP)
        kd, kh, kw = coordinates(first + in_x, H, W, CP)
        xd, xh, xw, c = rd + (kd - X[4]), rh + (kh - X[7]), rw + (kw - X[10]), k % CP
        inside = (k < length) & (c < X[0]) & (xd >= 0) & (xd < X[3]) & (xh >= 0) & (xh < X[6]) & (xw >= 0) & (xw < X[9])
        a = tl.load(raw + (c * X[1] + xd * X[2] + xh * X[5] + xw * X[8]), inside, 0.0)
        b = tl.load(w + (columns[:, None] + in_w), k < length, 0.0)
        if HALVES == 2:
            high, low = split_tf32(b, to_tf32(b))
            total = tl.fma(tf32_products(a, high, low), 1.0, total)
        else:
            total = tl.dot(to_tf32(a), to_tf32(b).T, total, input_precision="tf32")
    return total


@triton.jit
def place_product(tile, qd, qh, qw, D, H, W, X, FORM, EXACT: tl.constexpr):
    if EXACT:
        total, doubt = exact_product(tile, qd, qh, qw, D, H, W, X, FORM[0], FORM[2]), 0
    else:
        total, doubt = packed_product(tile, qd, qh, qw, D, H, W, X, FORM[0], FORM[2], FORM[5])
    return total, doubt


@triton.jit
def scaled_back(total, tile, c, real, EXACT: tl.constexpr):
    if len(tile[5]) and not EXACT:
        total *= unit_of(tile[5][3]) * tl.load(tile[5][2] + c, real, 0.0)
    return total


def convolve(x, weights, bias, hooked, geometry, result, how, *, HALVES, BP, BC, BK, WARPS, STAGES):
    """`weights` come from `pack_weight` or `scale_weight`, and `how` is the `guess` and `away` of `pack`."""
    (w, whole, filters), x = (*weights, None, None)[:3], x[(slice(None), slice(None), *[None] * (5 - x.dim()))]
    axes, lows, groups, _ = geometry
    packed, *found = pack(x, filters, groups, w.shape[3], [axis[6] for axis in axes], lows, HALVES, *how)
    form, scaling = (w.shape[3], w.shape[2] * w.shape[3], HALVES, BP, BC, BK), found and (whole, filters, *found)
    return launch_cells(x, packed, w, bias, scaling, hooked, geometry, result, form, WARPS, STAGES)
