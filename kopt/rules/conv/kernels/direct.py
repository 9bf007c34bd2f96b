"""A float32 convolution of few input channels as plain multiply-adds, on x[N, C, padded D * H * W].

A thread holds every channel of a tile for a few cells, so each value that it loads feeds BC multiply-adds. Triton
would load each weight alone, so they come in pairs, as int64. A sum is one float32 chain over the taps and channels.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.conv.kernels.cells import launch_cells, reach
from kopt.rules.kernels.hooks import spatial
from kopt.rules.kernels.layout import untransposed


@triton.jit
def add_tap(totals, x, w, C: tl.constexpr, PIXELS: spatial, PAIRS: tl.constexpr):
    for c in tl.static_range(C):
        value = tl.load(x + c * PIXELS)
        updated = ()
        for i in tl.static_range(len(totals) // 2):
            pair = tl.load(w + c * PAIRS + i)
            even, odd = (
                pair.to(tl.int32).to(tl.float32, bitcast=True),
                (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),
            )
            updated += (tl.fma(value, even, totals[2 * i]), tl.fma(value, odd, totals[2 * i + 1]))
        totals = updated
    return totals


@triton.jit
def side_by_side(columns, BP: tl.constexpr, BC: tl.constexpr):
    """Joining moves nothing between threads."""
    for _ in tl.static_range(BC - len(columns)):
        columns += (tl.zeros((BP,), tl.float32),)
    for _ in tl.static_range(6):
        if len(columns) > 1:
            joined = ()
            for i in tl.static_range(len(columns) // 2):
                joined += (tl.join(columns[i], columns[i + len(columns) // 2]),)
            columns = joined
    return columns[0].reshape(BP, BC)


@triton.jit
def place_product(tile, qd, qh, qw, D, H, W, X, FORM, EXACT: tl.constexpr):
    """The weight is [taps, C, 2 * PAIRS]. Nothing is scaled, so nothing is in doubt."""
    x, w, rows, columns, left, _ = tile
    kd, nd, xd = reach(qd, D[0], D[1], D[2], D[3], D[4], D[5])
    kh, nh, xh = reach(qh, H[0], H[1], H[2], H[3], H[4], H[5])
    kw, nw, xw = reach(qw, W[0], W[1], W[2], W[3], W[4], W[5])
    C: tl.constexpr = FORM[2]
    PAIRS: tl.constexpr = FORM[5]
    PIXELS: spatial = D[6] * H[6] * W[6]
    BC: tl.constexpr = columns.shape[0]
    x += (xd * H[6] + xh) * W[6] + xw + rows
    w = w.to(tl.pointer_type(tl.int64)) + (((kd * H[0] + kh) * W[0] + kw) * (C * PAIRS) + left // 2)
    totals = ()
    for _ in tl.static_range(BC if X[11] > BC else X[11] + X[11] % 2):
        totals += (tl.zeros(rows.shape, tl.float32),)
    for line in range(tl.where(qw < W[7], nd * nh, 0)):
        td, th = line // nh, line % nh
        at = x + (td * (D[3] * D[5] // D[2]) * H[6] + th * (H[3] * H[5] // H[2])) * W[6]
        taps = w + (td * D[5] * H[0] + th * H[5]) * (W[0] * C * PAIRS)
        if W[2] == 1 and W[0] * C <= 12:
            for tw in tl.static_range(W[0]):
                totals = add_tap(totals, at + tw * W[3], taps + tw * (C * PAIRS), C, PIXELS, PAIRS)
        else:
            for tw in range(nw):
                step = tw * W[5]
                totals = add_tap(totals, at + tw * (W[3] * W[5] // W[2]), taps + step * (C * PAIRS), C, PIXELS, PAIRS)
    return side_by_side(totals, rows.shape[0], BC), 0


@triton.jit
def scaled_back(total, tile, c, real, EXACT: tl.constexpr):
    return total


@triton.jit
def is_harmed(tile, qd, qh, qw, D, H, W, FORM):
    return False


def direct_weight(weight, transposed):
    """[taps, C, filters], with zeros to fill any tile. It always gets some, so that it is a new and aligned tensor."""
    weight = untransposed(weight, 1) if transposed else weight
    return torch.nn.functional.pad(weight.flatten(2).permute(2, 1, 0), (0, -len(weight) % 64 or 32)).contiguous()


def convolve(x, weights, bias, hooked, geometry, result, *, BP, BC, WARPS):
    """The input is copied only if it needs padding, or is not contiguous."""
    (w,), x = weights, x[(slice(None), slice(None), *[None] * (5 - x.dim()))]
    axes, lows, _, _ = geometry
    sides = [(low, axis[6] - low - size) for low, axis, size in zip(lows, axes, x.shape[2:], strict=True)]
    pads = [side for pair in sides[::-1] for side in pair]
    x = (torch.nn.functional.pad(x, pads) if any(pads) else x).contiguous()
    return launch_cells(
        x, x, w, bias, (), hooked, geometry, result, (1, 1, x.shape[1], BP, BC, w.shape[2] // 2), WARPS, 1
    )
