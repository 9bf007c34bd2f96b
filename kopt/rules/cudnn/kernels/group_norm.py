"""y = epilogue(group_norm(prologue(x))) for a channels-last x[samples, P, C], with groups of any width.

The first launch takes each channel's moments over a chunk of the pixels, and the second merges them into each group's.
The third reads x again from its end, which is the likeliest to be still in L2. Moments are a mean and the squares about
it, in float32 and in a fixed order, so a shift of the input costs no more than its rounding.
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue, spatial


@triton.jit
def pooled_moments(count, mean, squares):
    """The mean of all rows and the squares about it, from each row's own."""
    share = count / tl.maximum(tl.sum(count, 0), 1.0)
    rough = tl.sum(share * mean, 0)
    apart = mean - rough
    return rough + tl.sum(share * apart, 0), tl.sum(squares + count * apart * apart, 0)


@triton.jit
def channel_moments(
    x, kept, board, prologue_args, SAMPLES, chunks, P: spatial, C: tl.constexpr,
    BP: tl.constexpr, BC: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Chunks take DEPTH tiles in turn. Each place in a tile has its own running moments, by Welford's method."""
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    chunk = tl.program_id(0) // ACROSS
    n, c = chunk // chunks, tl.program_id(0) % ACROSS * BC + tl.arange(0, BC)[None, :]
    row = tl.arange(0, BP)[:, None]
    seen, count = 0.0, tl.zeros((BP, 1), tl.float32)
    mean, squares = tl.zeros((BP, BC), tl.float32), tl.zeros((BP, BC), tl.float32)
    # Without stages, the compiler moves each load down to its use, and too few are in flight.
    for start in tl.range(chunk % chunks * (DEPTH * BP), P, chunks * (DEPTH * BP), num_stages=3):
        at = (n.to(tl.int64) * P + start) * C + (row * C + c)
        for tile in tl.static_range(DEPTH):
            p = start + tile * BP + row
            live = p < P
            value = tl.load(x + at + tile * BP * C, live & (c < C)).to(tl.float32)
            value = prologue(value, prologue_args, n, c, p, SAMPLES, C, P)
            if kept is not None:  # the last launch will see the value as it is rounded here
                value = value.to(kept.dtype.element_ty)
                tl.store(kept + at + tile * BP * C, value, live & (c < C))
            apart, share = tl.where(live, value.to(tl.float32) - mean, 0.0), 1.0 / (seen + 1.0)
            mean += apart * share
            squares += apart * (seen * share) * apart
            seen, count = seen + 1.0, count + live.to(tl.float32)
    mean, squares = pooled_moments(count, mean, squares)
    to = board + chunk.to(tl.int64) * (2 * C) + c
    tl.store(to, mean[None, :], c < C)
    tl.store(to + C, squares[None, :], c < C)


@triton.jit
def group_moments(
    board, gain, table, chunks, P: spatial, C: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Gives each of a group's WIDTH channels its mean and its scale. Chunks took ROWS pixels in turn."""
    n, first = (tl.program_id(0) // (C // WIDTH)).to(tl.int64), tl.program_id(0) % (C // WIDTH) * WIDTH
    count = tl.zeros((BLOCK,), tl.float32)
    mean, squares = count, count
    for start in range(0, chunks * WIDTH, BLOCK):
        j = start + tl.arange(0, BLOCK)
        chunk, live = j // WIDTH, j < chunks * WIDTH
        rest = tl.minimum(tl.maximum(P % (chunks * ROWS) - chunk * ROWS, 0), ROWS)
        more = tl.where(live, P // (chunks * ROWS) * ROWS + rest, 0).to(tl.float32)
        at = board + n * chunks * (2 * C) + (chunk * (2 * C) + first + j % WIDTH)
        apart, share = tl.load(at, live, 0.0) - mean, more / tl.maximum(count + more, 1.0)
        mean += apart * share
        squares += tl.load(at + C, live, 0.0) + apart * (count * share) * apart
        count += more
    centre, spread = pooled_moments(count, mean, squares)
    scale = tl.rsqrt(spread / P / WIDTH + EPS)
    for start in range(0, WIDTH, 256):
        c = first + start + tl.arange(0, 256)
        own = c < first + WIDTH
        tl.store(table + n * (2 * C) + c, centre, own)
        tl.store(table + n * (2 * C) + C + c, scale if gain is None else scale * tl.load(gain + c, own), own)


@triton.jit
def normalise_pixels(
    x, table, shift, y, prologue_args, epilogue_args, SAMPLES, P: spatial, C: tl.constexpr,
    KEPT: tl.constexpr, LAST: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    DOWN: spatial = (P + BP - 1) // BP
    piece = tl.num_programs(0) - 1 - tl.program_id(0)
    n, c = piece // (ACROSS * DOWN), piece % ACROSS * BC + tl.arange(0, BC)[None, :]
    start, row = piece // ACROSS % DOWN * BP, tl.arange(0, BP)[:, None]
    p, sample = start + row, n.to(tl.int64)
    at, inside = (sample * P + start) * C + (row * C + c), (p < P) & (c < C)
    value = tl.load(x + at, inside).to(tl.float32)
    if not KEPT:
        value = prologue(value, prologue_args, n, c, p, SAMPLES, C, P)
    table += sample * (2 * C)
    value = (value - tl.load(table + c, c < C)) * tl.load(table + C + c, c < C)
    if shift is not None:
        value += tl.load(shift + c, c < C).to(tl.float32)
    value = epilogue(value, epilogue_args, n, c, p, SAMPLES, C, P)
    tl.store(y + (at if LAST else (sample * C + c) * P + p), value, inside)


def group_norm(x, gain, shift, form, result, prologue_args, epilogue_args, *, PROGRAMS, BP, BC, DEPTH):
    """`x` is [samples, C, *size], and `form` is the groups and epsilon. Gives the prologue's value, if kept, and y.

    `result` is the type to keep that value in or None, the type of y, and whether y is channels-last.
    """
    (groups, eps), (kept_type, dtype, last) = form, result
    (samples, channels), pixels, shape = x.shape[:2], math.prod(x.shape[2:]), x.movedim(1, -1).shape
    blocks = samples * triton.cdiv(channels, BC)
    chunks = triton.cdiv(PROGRAMS, blocks)
    kept = None if kept_type is None else x.new_empty(shape, dtype=kept_type)
    board, table = (x.new_empty(samples * count * 2 * channels, dtype=torch.float32) for count in (chunks, 1))
    y = x.new_empty(shape if last else x.shape, dtype=dtype)
    channel_moments[(blocks * chunks,)](
        x, kept, board, *prologue_args, samples, chunks, pixels, channels, BP, BC, DEPTH, num_warps=4
    )
    group_moments[(samples * groups,)](
        board, gain, table, chunks, pixels, channels, channels // groups, eps, DEPTH * BP, 2048,
        num_warps=8, num_stages=1,
    )  # fmt: skip
    if kept is not None:  # Inductor would compute the prologue's operands again, though they are not read
        x, prologue_args = kept, [kept] * len(prologue_args)
    normalise_pixels[(blocks * triton.cdiv(pixels, 4 * BP),)](
        x, table, shift, y, *prologue_args, *epilogue_args, samples, pixels, channels,
        kept is not None, last, 4 * BP, BC, num_warps=4,
    )  # fmt: skip
    y = y.movedim(-1, 1) if last else y
    return y if kept is None else (kept.movedim(-1, 1), y)
