"""A convolution of a packed input, a tile of [cells, C_out] at a time, and what follows it. `place_product` multiplies.

Along each axis, output o and tap k read the packed input at (o * STRIDE + k * GAP + SHIFT) / UP, where that is whole.
UP is the stride of a transposed convolution. Outputs are grouped in cells of CELL: a pool's window, or else one of each
of UP phases. A tile's rows are cells, so that all of them use the same taps and no inserted zero is multiplied.

    D, H, W  KERNEL, STRIDE, UP, GAP, SHIFT, PERIOD, SIZE (of the packed input), CELL
    X        the input's C and C_STEP; its (STEP, length, LOW) for each axis; the filters of a group, and of all
    GRID     CELLS for each axis, OUT for each axis, and PHASES: how many programs share out a cell's places
    FORM     CP (the values in a packed pixel), FILTER (the step between filters), HALVES (planes of pixels), BP, BC, BK
"""

import math

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, is_harmed, place_product, scaled_back, spatial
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
def cell_corner(cell, D, H, W, GRID):
    """A cell's first output along each axis, and the packed pixel from which its reads are counted."""
    cd, ch, cw = cell // (GRID[1] * GRID[2]) * D[7], cell // GRID[2] % GRID[1] * H[7], cell % GRID[2] * W[7]
    return cd, ch, cw, (cd // D[2] * D[1] * H[6] + ch // H[2] * H[1]) * W[6] + cw // W[2] * W[1]


@triton.jit
def farthest(A):
    """How far past its corner a cell reads along an axis."""
    return ((A[7] - 1) * A[1] + (A[0] - 1) * A[3] + A[4]) // A[2]


@triton.jit
def finished(total, tile, bias, c, real, EXACT: tl.constexpr):
    total = scaled_back(total, tile, c, real, EXACT)
    if bias is not None:
        total += tl.load(bias + c, real, 0.0).to(tl.float32)
    elif len(tile[5]):
        total += 0.0  # a unit of zero leaves -0
    return total


@triton.jit
def locate(program, X, GRID, FORM):
    """A program's sample, group, part, first cell and first filter.

    No pointer comes here, or Inductor would take a store at these indices for a write to that tensor too.
    """
    PARTS: spatial = (GRID[0] * GRID[1] * GRID[2] + FORM[3] - 1) // FORM[3] * GRID[6]
    ACROSS: tl.constexpr = (X[11] + FORM[4] - 1) // FORM[4]
    G: tl.constexpr = X[12] // X[11]
    part, plane = program // ACROSS % PARTS, program // (ACROSS * PARTS)
    return plane // G, plane % G, part, part // GRID[6] * FORM[3], program % ACROSS * FORM[4]


@triton.jit
def operands_of(program, x, w, scaling, N_STEP, D, H, W, X, GRID, FORM):
    """The `tile` that a program gives its products."""
    CELLS: spatial = GRID[0] * GRID[1] * GRID[2]
    n, group, _, top, left = locate(program, X, GRID, FORM)
    rows = cell_corner(tl.minimum(top + tl.arange(0, FORM[3]), CELLS - 1), D, H, W, GRID)[3] * FORM[0]
    columns = (group * X[11] + tl.minimum(left + tl.arange(0, FORM[4]), X[11] - 1)) * FORM[1]
    x += (n * (X[12] // X[11]) + group).to(tl.int64) * (FORM[2] * D[6] * H[6] * W[6] * FORM[0])
    if len(scaling):
        raw, whole, units, exponents, counts, marks, limits = scaling
        raw += n.to(tl.int64) * N_STEP + group * (X[0] * X[1])
        first, last = (
            cell_corner(top, D, H, W, GRID)[3],
            cell_corner(tl.minimum(top + FORM[3], CELLS) - 1, D, H, W, GRID)[3],
        )
        last += (farthest(D) * H[6] + farthest(H)) * W[6] + farthest(W)
        found = tl.load(exponents + n), tl.load(counts + n), tl.load(marks + n)
        scaling = raw, whole, units, found[0], found[1], found[2], (first, last), (tl.load(limits), tl.load(limits + 1))
    return x, w, rows, columns, left, scaling


@triton.jit
def place_of(part, q, D, H, W, POOL: tl.constexpr, LANES: tl.constexpr):
    """A program's q-th. Without a pool, it takes LANES neighbours in each cell, so that its stores are contiguous."""
    if POOL == "none":
        RUNS: tl.constexpr = (W[7] + LANES - 1) // LANES
        qd, qh, qw = part // (RUNS * H[7]) % D[7], part // RUNS % H[7], part % RUNS * LANES + q
    else:
        qd, qh, qw = q // (H[7] * W[7]), q // W[7] % H[7], q % W[7]
    return qd, qh, qw


@triton.jit
def convolve_tile(
    program, x, w, bias, scaling, y, epilogue_args, N, N_STEP, D, H, W, X, GRID, FORM,
    BEFORE: tl.constexpr, POOL: tl.constexpr, AFTER: tl.constexpr, REDUCE: tl.constexpr, LAST: tl.constexpr,
    LANES: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """Stores one tile, and gives a bit for each of its places that is in doubt. Past 31, places share bits."""
    PLACES: tl.constexpr = D[7] * H[7] * W[7]
    CELLS: spatial = GRID[0] * GRID[1] * GRID[2]
    OUT: spatial = GRID[3] * GRID[4] * GRID[5]
    STORED: spatial = OUT if POOL == "none" else CELLS
    FILTERS: tl.constexpr = X[12]
    BP: tl.constexpr = FORM[3]
    BC: tl.constexpr = FORM[4]
    n, group, part, top, left = locate(program, X, GRID, FORM)
    tile = operands_of(program, x, w, scaling, N_STEP, D, H, W, X, GRID, FORM)
    own = (left + tl.arange(0, BC))[None, :]
    c, real = group * X[11] + own, own < X[11]
    if POOL == "none":
        qd, qh, qw = place_of(part, 0, D, H, W, POOL, LANES)
        v, doubts = place_product(tile, qd, qh, qw, D, H, W, X, FORM, EXACT)
        if LANES > 1:
            odd, doubt = place_product(tile, qd, qh, qw + 1, D, H, W, X, FORM, EXACT)
            doubts |= doubt << 1
            if LANES > 2:
                third, doubt = place_product(tile, qd, qh, qw + 2, D, H, W, X, FORM, EXACT)
                doubts |= doubt << 2
                fourth, doubt = place_product(tile, qd, qh, qw + 3, D, H, W, X, FORM, EXACT)
                doubts |= doubt << 3
                v, odd = tl.join(v, third), tl.join(odd, fourth)
            v = tl.join(v, odd).reshape(BP, BC, LANES).permute(0, 2, 1).reshape(BP * LANES, BC)
        p = top * LANES + tl.arange(0, BP * LANES)
        if PLACES > 1:
            line, ow = p // (GRID[2] * LANES), p % (GRID[2] * LANES)
            od, oh = line // GRID[1] * D[7] + qd, line % GRID[1] * H[7] + qh
            if W[7] != LANES:
                ow = tl.where(qw + ow % LANES < W[7], ow // LANES * W[7] + qw + ow % LANES, GRID[5])
            live = ((od < GRID[3]) & (oh < GRID[4]) & (ow < GRID[5]))[:, None]
            p = ((od * GRID[4] + oh) * GRID[5] + ow)[:, None]
        else:
            live, p = (p < OUT)[:, None], p[:, None]
        v = epilogue(finished(v, tile, bias, c, real, EXACT), epilogue_args, n, c, p, N, FILTERS, OUT, "after_conv")
    else:
        v = tl.full((BP, BC), 0.0 if POOL == "mean" or POOL == "sum" else float("-inf"), tl.float32)
        earlier = v  # a long sum goes in runs, since the roundings of one chain add up where its terms are alike
        IN_RUNS: tl.constexpr = (POOL == "mean" or POOL == "sum") and PLACES > 32
        cd, ch, cw, _ = cell_corner(tl.minimum(top + tl.arange(0, BP), CELLS - 1), D, H, W, GRID)
        doubts = 0
        for q in range(PLACES):
            qd, qh, qw = place_of(part, q, D, H, W, POOL, LANES)
            u, doubt = place_product(tile, qd, qh, qw, D, H, W, X, FORM, EXACT)
            doubts |= doubt << q % 31
            at = (((cd + qd) * GRID[4] + ch + qh) * GRID[5] + cw + qw)[:, None]
            u = finished(u, tile, bias, c, real, EXACT)
            u = softmax_rows(epilogue(u, epilogue_args, n, c, at, N, FILTERS, OUT, "after_conv"), real, BEFORE)
            if POOL == "mean" or POOL == "sum":
                v += u
                if IN_RUNS:
                    earlier, v = tl.where(q % 8 == 7, earlier + v, earlier), tl.where(q % 8 == 7, 0.0, v)
            else:
                v = tl.maximum(v, -u if POOL == "min" else u, tl.PropagateNan.ALL)
        if IN_RUNS:
            v += earlier
        v *= -1.0 if POOL == "min" else 1.0 / PLACES if POOL == "mean" else 1.0
        p = (top + tl.arange(0, BP))[:, None]
        live = p < CELLS
        v = epilogue(v, epilogue_args, n, c, p, N, FILTERS, STORED, "after_pool")

    v = epilogue(softmax_rows(v, real, AFTER), epilogue_args, n, c, p, N, FILTERS, STORED, "after_softmax")
    n = n.to(tl.int64)
    if REDUCE == "none":
        to = p * FILTERS + c if LAST else c * STORED + p
        kept = live & real
        if not LAST and POOL == "none" and (W[7] != LANES or (LANES == 1 and GRID[6] > 1)):
            # Triton cannot tell that these pixels are neighbours, and might run a warp along the channels.
            to, v, kept = to.T.reshape(BC * BP * LANES), v.T.reshape(BC * BP * LANES), kept.T.reshape(BC * BP * LANES)
        tl.store(y + n * (FILTERS * STORED) + to, v, kept)
    elif REDUCE == "pixels":
        PARTS: spatial = (CELLS + BP - 1) // BP * GRID[6]
        tl.store(y + (n * PARTS + part) * FILTERS + c, tl.sum(tl.where(live, v, 0.0), 0, keep_dims=True), real)
    else:
        v = reduce_rows(v, real, REDUCE) * (1.0 / X[11] if REDUCE == "mean" else 1.0)
        tl.store(y + n * STORED + p, v, live)
    return doubts


@triton.jit
def convolve_or_redo(
    x, w, bias, scaling, queued, queue, y, epilogue_args, N, N_STEP, D, H, W, X, GRID, FORM,
    BEFORE: tl.constexpr, POOL: tl.constexpr, AFTER: tl.constexpr, REDUCE: tl.constexpr, LAST: tl.constexpr,
    LANES: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """The first launch queues its tiles in doubt. The second, with EXACT, redoes those that prove to be harmed.

    In one kernel, that rare work would take registers from every tile.
    """
    if EXACT:
        for turn in range(tl.program_id(0), tl.load(queued), tl.num_programs(0)):
            program, doubts = tl.load(queue + 2 * turn), tl.load(queue + 2 * turn + 1)
            tile = operands_of(program, x, w, scaling, N_STEP, D, H, W, X, GRID, FORM)
            part, harmed = locate(program, X, GRID, FORM)[2], 0
            for q in range(LANES if POOL == "none" else D[7] * H[7] * W[7]):
                qd, qh, qw = place_of(part, q, D, H, W, POOL, LANES)
                if (((doubts >> q % 31) & 1) != 0) & (harmed == 0):
                    harmed = is_harmed(tile, qd, qh, qw, D, H, W, FORM).to(tl.int32)
            if harmed != 0:
                convolve_tile(
                    program, x, w, bias, scaling, y, epilogue_args, N, N_STEP, D, H, W, X, GRID, FORM,
                    BEFORE, POOL, AFTER, REDUCE, LAST, LANES, True,
                )  # fmt: skip
    else:
        doubts = convolve_tile(
            tl.program_id(0), x, w, bias, scaling, y, epilogue_args, N, N_STEP, D, H, W, X, GRID, FORM,
            BEFORE, POOL, AFTER, REDUCE, LAST, LANES, False,
        )  # fmt: skip
        if len(scaling):  # noqa: SIM102 (one test is static, the other is not)
            if doubts != 0:
                turn = tl.atomic_add(queued, 1, sem="relaxed")
                tl.store(queue + 2 * turn, tl.program_id(0))
                tl.store(queue + 2 * turn + 1, doubts)


@triton.jit
def convolve_packed(
    x, w, bias, raw, whole, units, exponents, counts, marks, limits, queued, queue, y, epilogue_args,
    N, N_STEP, C: tl.constexpr, C_STEP: spatial,
    D_STEP: spatial, IN_D: spatial, LOW_D: tl.constexpr,
    H_STEP: spatial, IN_H: spatial, LOW_H: tl.constexpr,
    W_STEP: spatial, IN_W: spatial, LOW_W: tl.constexpr,
    KERNEL_D: tl.constexpr, STRIDE_D: tl.constexpr, UP_D: tl.constexpr, GAP_D: tl.constexpr, SHIFT_D: tl.constexpr,
    PERIOD_D: tl.constexpr, SIZE_D: spatial, CELL_D: tl.constexpr, CELLS_D: spatial, OUT_D: spatial,
    KERNEL_H: tl.constexpr, STRIDE_H: tl.constexpr, UP_H: tl.constexpr, GAP_H: tl.constexpr, SHIFT_H: tl.constexpr,
    PERIOD_H: tl.constexpr, SIZE_H: spatial, CELL_H: tl.constexpr, CELLS_H: spatial, OUT_H: spatial,
    KERNEL_W: tl.constexpr, STRIDE_W: tl.constexpr, UP_W: tl.constexpr, GAP_W: tl.constexpr, SHIFT_W: tl.constexpr,
    PERIOD_W: tl.constexpr, SIZE_W: spatial, CELL_W: tl.constexpr, CELLS_W: spatial, OUT_W: spatial,
    BEFORE: tl.constexpr, POOL: tl.constexpr, AFTER: tl.constexpr, REDUCE: tl.constexpr,
    G: tl.constexpr, CO: tl.constexpr, LAST: tl.constexpr, LANES: tl.constexpr, PHASES: tl.constexpr,
    CP: tl.constexpr, FILTER: tl.constexpr, HALVES: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, BK: tl.constexpr,
    EXACT: tl.constexpr,
):  # fmt: skip
    """Groups the sizes. Triton keeps a tuple's constants beside its other values only in a call's arguments."""
    scaling = () if raw is None else (raw, whole, units, exponents, counts, marks, limits)
    convolve_or_redo(
        x, w, bias, scaling, queued, queue, y, epilogue_args, N, N_STEP,
        (KERNEL_D, STRIDE_D, UP_D, GAP_D, SHIFT_D, PERIOD_D, SIZE_D, CELL_D),
        (KERNEL_H, STRIDE_H, UP_H, GAP_H, SHIFT_H, PERIOD_H, SIZE_H, CELL_H),
        (KERNEL_W, STRIDE_W, UP_W, GAP_W, SHIFT_W, PERIOD_W, SIZE_W, CELL_W),
        (C, C_STEP, D_STEP, IN_D, LOW_D, H_STEP, IN_H, LOW_H, W_STEP, IN_W, LOW_W, CO, G * CO),
        (CELLS_D, CELLS_H, CELLS_W, OUT_D, OUT_H, OUT_W, PHASES),
        (CP, FILTER, HALVES, BP, BC, BK),
        BEFORE, POOL, AFTER, REDUCE, LAST, LANES, EXACT,
    )  # fmt: skip


def launch_cells(x, packed, w, bias, scaling, hooked, geometry, result, form, warps, depth):
    """Gives [N, C_out, pixels], or [N, 1, pixels] after a reduction of channels, or partial sums of pixels.

    `scaling` is empty, or the kernel's operands from `whole` to `queued`. The stages of `result` name the softmax
    before the pool, the pool, the softmax after it and the reduction. Any may be "none".
    """
    (axes, lows, groups, channels), (stages, dtype, last) = geometry, result
    (_, pool, _, reduction), batch = stages, x.shape[0]
    cell, cells, outs = ([axis[i] for axis in axes] for i in range(7, 10))
    layout = [value for axis in zip(x.stride()[2:], x.shape[2:], lows, strict=True) for value in axis]
    lanes = min(4, triton.next_power_of_2(cell[2])) if pool == "none" else 1
    phases = cell[0] * cell[1] * triton.cdiv(cell[2], lanes) if pool == "none" else 1
    parts = triton.cdiv(math.prod(cells), form[3]) * phases
    shape = (parts if reduction == "pixels" else math.prod(outs if pool == "none" else cells), channels)
    shape = shape if reduction in ("none", "pixels") else (shape[0], 1)
    last = last or reduction == "pixels"
    y = x.new_empty((batch, *(shape if last else shape[::-1])), dtype=dtype)
    tiles = batch * groups * parts * triton.cdiv(channels // groups, form[4])
    operands = (x, *scaling, scaling[-1].new_empty(2 * tiles)) if scaling else [None] * 9

    def launch(programs, exact):
        convolve_packed[(programs,)](
            packed, w, bias, *operands, y, *hooked, batch, x.stride(0), x.shape[1] // groups, x.stride(1),
            *layout, *axes[0], *axes[1], *axes[2], *stages, groups, channels // groups, last, lanes, phases, *form,
            exact, num_warps=warps, num_stages=1 if exact else depth,
        )  # fmt: skip

    launch(tiles, False)
    if scaling:
        launch(triton.cdiv(512 * tiles, 512 + tiles), True)  # about the lesser, with no test of a size that may vary
    return y.mT if last else y
