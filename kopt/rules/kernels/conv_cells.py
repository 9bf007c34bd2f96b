"""A convolution of a packed input, a tile of [cells, C_out] at a time, and what follows it. `place_product` multiplies.

Along each axis, output o and tap k read the packed input at (o * STRIDE + k * GAP + SHIFT) / UP, where that is whole.
UP is the stride of a transposed convolution. Outputs are grouped in cells of CELL: a pool's window, or else one of each
of UP phases. A tile's rows are cells, so that all of them use the same taps and no inserted zero is multiplied.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import math

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, place_product
from kopt.rules.kernels.rows import reduce_rows, softmax_rows


@triton.jit
def reach(
    q, KERNEL: tl.constexpr, STRIDE: tl.constexpr, UP: tl.constexpr, GAP: tl.constexpr, SHIFT: tl.constexpr,
    PERIOD: tl.constexpr,
):  # fmt: skip
    """For place `q` of a cell: its first tap, how many it has (they are PERIOD apart), and where the first reads."""
    at = q * STRIDE + SHIFT
    first = 0 if UP == 1 else KERNEL
    for k in tl.static_range(0 if UP == 1 else PERIOD):
        first = tl.where((at + k * GAP) % UP == 0, k, first)
    return first, (KERNEL - first + PERIOD - 1) // PERIOD, (at + first * GAP) // UP


@triton.jit
def convolve_packed(
    x, exponents, raw, w, scales, bias, y, epilogue_args, N, N_STEP, C: tl.constexpr, C_STEP: tl.constexpr,
    D_STEP: tl.constexpr, IN_D: tl.constexpr, LOW_D: tl.constexpr,
    H_STEP: tl.constexpr, IN_H: tl.constexpr, LOW_H: tl.constexpr,
    W_STEP: tl.constexpr, IN_W: tl.constexpr, LOW_W: tl.constexpr,
    KERNEL_D: tl.constexpr, STRIDE_D: tl.constexpr, UP_D: tl.constexpr, GAP_D: tl.constexpr, SHIFT_D: tl.constexpr,
    PERIOD_D: tl.constexpr, SIZE_D: tl.constexpr, CELL_D: tl.constexpr, CELLS_D: tl.constexpr, OUT_D: tl.constexpr,
    KERNEL_H: tl.constexpr, STRIDE_H: tl.constexpr, UP_H: tl.constexpr, GAP_H: tl.constexpr, SHIFT_H: tl.constexpr,
    PERIOD_H: tl.constexpr, SIZE_H: tl.constexpr, CELL_H: tl.constexpr, CELLS_H: tl.constexpr, OUT_H: tl.constexpr,
    KERNEL_W: tl.constexpr, STRIDE_W: tl.constexpr, UP_W: tl.constexpr, GAP_W: tl.constexpr, SHIFT_W: tl.constexpr,
    PERIOD_W: tl.constexpr, SIZE_W: tl.constexpr, CELL_W: tl.constexpr, CELLS_W: tl.constexpr, OUT_W: tl.constexpr,
    BEFORE: tl.constexpr, POOL: tl.constexpr, AFTER: tl.constexpr, REDUCE: tl.constexpr,
    G: tl.constexpr, CO: tl.constexpr, CP: tl.constexpr, FILTER: tl.constexpr,
    LAST: tl.constexpr, LANES: tl.constexpr, PHASES: tl.constexpr, HALVES: tl.constexpr,
    BP: tl.constexpr, BC: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Without a pool, a program takes LANES neighbouring places of each cell, so that its stores are contiguous."""
    D: tl.constexpr = (KERNEL_D, STRIDE_D, UP_D, GAP_D, SHIFT_D, PERIOD_D, SIZE_D, CELL_D)
    H: tl.constexpr = (KERNEL_H, STRIDE_H, UP_H, GAP_H, SHIFT_H, PERIOD_H, SIZE_H, CELL_H)
    W: tl.constexpr = (KERNEL_W, STRIDE_W, UP_W, GAP_W, SHIFT_W, PERIOD_W, SIZE_W, CELL_W)
    X: tl.constexpr = (C, C_STEP, D_STEP, IN_D, LOW_D, H_STEP, IN_H, LOW_H, W_STEP, IN_W, LOW_W, CO)
    CELLS: tl.constexpr = CELLS_D * CELLS_H * CELLS_W
    PARTS: tl.constexpr = (CELLS + BP - 1) // BP * PHASES
    ACROSS: tl.constexpr = (CO + BC - 1) // BC
    OUT: tl.constexpr = OUT_D * OUT_H * OUT_W
    STORED: tl.constexpr = OUT if POOL == "none" else CELLS
    part, plane = tl.program_id(0) // ACROSS % PARTS, tl.program_id(0) // (ACROSS * PARTS)
    n, top = plane // G, part // PHASES * BP

    cell = tl.minimum(top + tl.arange(0, BP), CELLS - 1)
    cd, ch, cw = cell // (CELLS_H * CELLS_W) * CELL_D, cell // CELLS_W % CELLS_H * CELL_H, cell % CELLS_W * CELL_W
    rows = ((cd // UP_D * STRIDE_D * SIZE_H + ch // UP_H * STRIDE_H) * SIZE_W + cw // UP_W * STRIDE_W) * CP
    x += plane.to(tl.int64) * (HALVES * SIZE_D * SIZE_H * SIZE_W * CP)
    left = tl.program_id(0) % ACROSS * BC
    own = left + tl.arange(0, BC)
    columns = (plane % G * CO + tl.minimum(own, CO - 1)) * FILTER
    c, real = (plane % G * CO + own)[None, :], (own < CO)[None, :]
    unit, wide = 1.0, False
    if raw.dtype.element_ty != x.dtype.element_ty:
        exponent = tl.load(exponents + n)
        wide = exponent == 255
        unit = tl.where(wide, 16777216.0, ((exponent - 14) << 23).to(tl.float32, bitcast=True))
    tile = (x, raw + n.to(tl.int64) * N_STEP + plane % G * (C * C_STEP), wide, w, rows, columns, left)

    if POOL == "none":
        RUNS: tl.constexpr = (CELL_W + LANES - 1) // LANES
        qd, qh, qw = part // (RUNS * CELL_H) % CELL_D, part // RUNS % CELL_H, part % RUNS * LANES
        v = place_product(tile, qd, qh, qw, D, H, W, X, CP, HALVES, BK)
        if LANES > 1:
            odd = place_product(tile, qd, qh, qw + 1, D, H, W, X, CP, HALVES, BK)
            if LANES > 2:
                v = tl.join(v, place_product(tile, qd, qh, qw + 2, D, H, W, X, CP, HALVES, BK))
                odd = tl.join(odd, place_product(tile, qd, qh, qw + 3, D, H, W, X, CP, HALVES, BK))
            v = tl.join(v, odd).reshape(BP, BC, LANES).permute(0, 2, 1).reshape(BP * LANES, BC)
        p = top * LANES + tl.arange(0, BP * LANES)
        if CELL_D * CELL_H * CELL_W > 1:
            line, ow = p // (CELLS_W * LANES), p % (CELLS_W * LANES)
            od, oh = line // CELLS_H * CELL_D + qd, line % CELLS_H * CELL_H + qh
            if CELL_W != LANES:
                ow = tl.where(qw + ow % LANES < CELL_W, ow // LANES * CELL_W + qw + ow % LANES, OUT_W)
            live = ((od < OUT_D) & (oh < OUT_H) & (ow < OUT_W))[:, None]
            p = ((od * OUT_H + oh) * OUT_W + ow)[:, None]
        else:
            live, p = (p < OUT)[:, None], p[:, None]
        v = v * (unit * tl.load(scales + c, real, 0.0)) + tl.load(bias + c, real, 0.0)
        v = epilogue(v, epilogue_args, n, c, p, N, G * CO, OUT, "after_conv")
    else:
        v = tl.full((BP, BC), 0.0 if POOL == "mean" or POOL == "sum" else float("-inf"), tl.float32)
        earlier = v  # a long sum goes in runs, since the roundings of one chain add up where its terms are alike
        IN_RUNS: tl.constexpr = (POOL == "mean" or POOL == "sum") and CELL_D * CELL_H * CELL_W > 32
        for q in range(CELL_D * CELL_H * CELL_W):
            qd, qh, qw = q // (CELL_H * CELL_W), q // CELL_W % CELL_H, q % CELL_W
            u = place_product(tile, qd, qh, qw, D, H, W, X, CP, HALVES, BK)
            u = u * (unit * tl.load(scales + c, real, 0.0)) + tl.load(bias + c, real, 0.0)
            at = (((cd + qd) * OUT_H + ch + qh) * OUT_W + cw + qw)[:, None]
            u = softmax_rows(epilogue(u, epilogue_args, n, c, at, N, G * CO, OUT, "after_conv"), real, BEFORE)
            if POOL == "mean" or POOL == "sum":
                v += u
                if IN_RUNS:
                    earlier, v = tl.where(q % 8 == 7, earlier + v, earlier), tl.where(q % 8 == 7, 0.0, v)
            else:
                v = tl.maximum(v, -u if POOL == "min" else u, tl.PropagateNan.ALL)
        if IN_RUNS:
            v += earlier
        v *= -1.0 if POOL == "min" else 1.0 / (CELL_D * CELL_H * CELL_W) if POOL == "mean" else 1.0
        p = (top + tl.arange(0, BP))[:, None]
        live = p < CELLS
        v = epilogue(v, epilogue_args, n, c, p, N, G * CO, STORED, "after_pool")

    v = epilogue(softmax_rows(v, real, AFTER), epilogue_args, n, c, p, N, G * CO, STORED, "after_softmax")
    n = n.to(tl.int64)
    if REDUCE == "none":
        to = p * (G * CO) + c if LAST else c * STORED + p
        kept = live & real
        if not LAST and POOL == "none" and (CELL_W != LANES or (LANES == 1 and PHASES > 1)):
            # Triton cannot tell that these pixels are neighbours, and might run a warp along the channels.
            to, v, kept = to.T.reshape(BC * BP * LANES), v.T.reshape(BC * BP * LANES), kept.T.reshape(BC * BP * LANES)
        tl.store(y + n * (G * CO * STORED) + to, v, kept)
    elif REDUCE == "pixels":
        tl.store(y + (n * PARTS + part) * (G * CO) + c, tl.sum(tl.where(live, v, 0.0), 0, keep_dims=True), real)
    else:
        v = reduce_rows(v, real, REDUCE) * (1.0 / CO if REDUCE == "mean" else 1.0)
        tl.store(y + n * STORED + p, v, live)


def launch_cells(x, packed, exponents, weights, hooked, axes, lows, stages, groups, dtype, last, form, tiling):
    """Gives [N, C_out, pixels], or [N, 1, pixels] after a reduction of channels, or float32 partial sums of pixels.

    `stages` name the softmax before the pool, the pool, the softmax after it and the reduction. Any may be "none".
    `form` is CP, FILTER and HALVES: the values in a packed pixel, the step between filters, and the planes of pixels.
    """
    (_, scales, bias), (_, pool, _, reduction), (BP, BC, BK, WARPS, STAGES) = weights, stages, tiling
    cell, cells, outs = ([axis[i] for axis in axes] for i in range(7, 10))
    batch, channels = x.shape[0], bias.shape[0]
    layout = [value for axis in zip(x.stride()[2:], x.shape[2:], lows, strict=True) for value in axis]
    lanes = min(4, triton.next_power_of_2(cell[2])) if pool == "none" else 1
    phases = cell[0] * cell[1] * triton.cdiv(cell[2], lanes) if pool == "none" else 1
    parts = triton.cdiv(math.prod(cells), BP) * phases
    shape = (parts if reduction == "pixels" else math.prod(outs if pool == "none" else cells), channels)
    shape = shape if reduction in ("none", "pixels") else (shape[0], 1)
    last = last or reduction == "pixels"
    y = x.new_empty((batch, *(shape if last else shape[::-1])), dtype=scales.dtype if reduction == "pixels" else dtype)
    convolve_packed[(batch * groups * parts * triton.cdiv(channels // groups, BC),)](
        packed, exponents, x, *weights, y, *hooked, batch, x.stride(0), x.shape[1] // groups, x.stride(1),
        *layout, *axes[0], *axes[1], *axes[2], *stages, groups, channels // groups, *form[:2], last, lanes,
        phases, form[2], BP, BC, BK, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return y.mT if last else y
