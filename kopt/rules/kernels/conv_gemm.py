"""A convolution as an implicit product on tensor cores, [cells, taps * C] @ [taps * C, C_out], a place at a time.

With one half, products have 11-bit operands (8 for bfloat16) and are summed in float32. With two, hi * hi is added up
outside the tensor cores, which truncate, and the error is that of a float32 sum plus about 2**-20 * sum(|x| * |w|).
A `wide` sample, whose range float16 cannot hold, is gathered unpacked and takes one or three TF32 products instead.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.conv_cells import launch_cells, reach
from kopt.rules.kernels.conv_pack import pack
from kopt.rules.kernels.tf32 import to_tf32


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
def wide_product(raw, w, rows, columns, first, length, nh, nw, D, H, W, X, CP: tl.constexpr, HALVES: tl.constexpr):
    """2**-24 of the sum, from the input itself. X is C, C_STEP, and (STEP, length, LOW) for each axis."""
    rd, rh, rw = coordinates(rows[:, None], H, W, CP)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in tl.range(0, length, 16, num_stages=1):  # small steps, to need no more registers than the other loop
        k = (start + tl.arange(0, 16))[None, :]
        in_x, in_w = step_offsets(k, nh, nw, D, H, W, CP)
        kd, kh, kw = coordinates(first + in_x, H, W, CP)
        xd, xh, xw, c = rd + (kd - X[4]), rh + (kh - X[7]), rw + (kw - X[10]), k % CP
        inside = (k < length) & (c < X[0]) & (xd >= 0) & (xd < X[3]) & (xh >= 0) & (xh < X[6]) & (xw >= 0) & (xw < X[9])
        a = tl.load(raw + (c * X[1] + xd * X[2] + xh * X[5] + xw * X[8]), inside, 0.0)
        b_at = w + (columns[:, None] + in_w)
        b = tl.load(b_at, k < length, 0.0).to(tl.float32)
        if HALVES == 2:
            b += tl.load(b_at + D[0] * H[0] * W[0] * CP, k < length, 0.0).to(tl.float32) * (1.0 / 2048.0)
            total = tl.fma(tl.dot(a, b.T * (1.0 / 16777216.0), input_precision="tf32x3"), 1.0, total)
        else:
            total = tl.dot(to_tf32(a), b.T * (1.0 / 16777216.0), total, input_precision="tf32")
    return total


@triton.jit
def place_product(tile, qd, qh, qw, D, H, W, X, CP: tl.constexpr, HALVES: tl.constexpr, BK: tl.constexpr):
    """An axis is (KERNEL, STRIDE, UP, GAP, SHIFT, PERIOD, SIZE, CELL)."""
    x, raw, wide, w, rows, columns, _ = tile
    kd, nd, xd = reach(qd, D[0], D[1], D[2], D[3], D[4], D[5])
    kh, nh, xh = reach(qh, H[0], H[1], H[2], H[3], H[4], H[5])
    kw, nw, xw = reach(qw, W[0], W[1], W[2], W[3], W[4], W[5])
    length = tl.where(qw < W[7], nd * nh * nw, 0) * CP
    nh, nw = tl.maximum(nh, 1), tl.maximum(nw, 1)
    first = ((xd * H[6] + xh) * W[6] + xw) * CP
    x += first
    w += ((kd * H[0] + kh) * W[0] + kw) * CP
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    cross = total
    for start in range(0, length, BK):
        k = start + tl.arange(0, BK)
        in_x, in_w = step_offsets(k, nh, nw, D, H, W, CP)
        a_at, b_at = x + (rows[:, None] + in_x[None, :]), w + (columns[:, None] + in_w[None, :])
        live = (k < length)[None, :]
        a, b = tl.load(a_at, live, 0.0), tl.load(b_at, live, 0.0)
        if HALVES == 2:
            a_low = tl.load(a_at + D[6] * H[6] * W[6] * CP, live, 0.0)
            b_low = tl.load(b_at + D[0] * H[0] * W[0] * CP, live, 0.0)
            main = tl.dot(a, b.T)
            cross = tl.dot(a, b_low.T, tl.dot(a_low, b.T, cross))
            total = tl.fma(main, 1.0, total)  # Triton would fold a plain `+` back into the dot
        else:
            total = tl.dot(a, b.T, total)
    if HALVES == 2:
        total += cross * (1.0 / 2048.0)
    if raw.dtype.element_ty == tl.float32:  # noqa: SIM102 (one test is static, the other is not)
        if wide:
            total = wide_product(raw, w, rows, columns, first, length, nh, nw, D, H, W, X, CP, HALVES)
    return total


def convolve(x, weights, hooked, axes, lows, stages, groups, dtype, last, how, *, HALVES, BP, BC, BK, WARPS, STAGES):
    """`how` is the `guess` and `away` of `pack`."""
    w, x = weights[0], x[(slice(None), slice(None), *[None] * (5 - x.dim()))]
    packed, exponents = pack(x, groups, w.shape[-1], [axis[6] for axis in axes], lows, HALVES, *how)
    form, tiling = (w.shape[-1], w.stride(0), HALVES), (BP, BC, BK, WARPS, STAGES)
    return launch_cells(x, packed, exponents, weights, hooked, axes, lows, stages, groups, dtype, last, form, tiling)
