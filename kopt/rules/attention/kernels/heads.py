"""Blocks of one attention head, and their products on tensor cores.

A block is a tuple of one or two parts, each a power of two wide, so that a head of 96 costs 64 + 32 and not 128.
float32 rows are scaled by a power of two that brings their peak into [2**14, 2**15), and then held as float16 hi + lo.
That keeps each value to 2**-22 of itself, or to 2**-39 of its row's peak. `hi` alone is as precise as TF32.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def head_part(
    x, rows, row_step, column_step, ROWS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    r, d = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
    if RAGGED:
        part = tl.load(x + (r * row_step + d * column_step), (r < rows) & (d < D), 0.0)
    elif FIRST + WIDTH > D:
        part = tl.load(x + (r * row_step + d * column_step), d < D, 0.0)
    else:
        part = tl.load(x + (r * row_step + d * column_step))
    return part


@triton.jit
def head_block(
    x, rows, row_step, column_step, ROWS: tl.constexpr, D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr,
    RAGGED: tl.constexpr,
):  # fmt: skip
    """Zeros past D and, if RAGGED, past `rows`."""
    block = (head_part(x, rows, row_step, column_step, ROWS, 0, D0, D, RAGGED),)
    if D1 > 0:
        block = block + (head_part(x, rows, row_step, column_step, ROWS, D0, D1, D, RAGGED),)
    return block


@triton.jit
def store_head(x, block, rows, row_step, column_step, D: tl.constexpr):
    for i in tl.static_range(len(block)):
        r = tl.arange(0, block[i].shape[0])[:, None]
        d = i * block[0].shape[1] + tl.arange(0, block[i].shape[1])[None, :]
        tl.store(x + (r * row_step + d * column_step), block[i], (r < rows) & (d < D))


@triton.jit
def in_halves(block):
    """hi, lo, and the factor that undoes each row's scaling."""
    peak = tl.max(tl.abs(block[0].to(tl.float32)), 1)
    if len(block) > 1:
        peak = tl.maximum(peak, tl.max(tl.abs(block[1].to(tl.float32)), 1))
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23 & 255, 15)
    factor = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    hi, lo = (), ()
    for i in tl.static_range(len(block)):
        scaled = block[i].to(tl.float32) * factor
        high = scaled.to(tl.float16)
        hi, lo = hi + (high,), lo + ((scaled - high.to(tl.float32)).to(tl.float16),)
    return hi, lo, ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def head_operand(
    x, scales, start, count, row_step, column_step, ROWS: tl.constexpr, D: tl.constexpr, D0: tl.constexpr,
    D1: tl.constexpr, RAGGED: tl.constexpr, SCALED: tl.constexpr, LOW: tl.constexpr, AHEAD: tl.constexpr, centre,
    VALUES: tl.constexpr,
):  # fmt: skip
    """Rows from `start`, less any `centre`, as hi, lo and scales. With AHEAD, `halve_heads` has made them.

    A row of VALUES that reaches 2**64 gets a scale of NaN, which leaves it to the exact path. Even a weight that the
    GPU's exponential rounds to 0 could count for it.
    """
    x += tl.cast(start, tl.int64) * row_step
    if AHEAD:
        hi = head_block(x, ROWS, row_step, 1, ROWS, D0 + D1, D0, D1, False)
        lo = head_block(x + (D0 + D1), ROWS, row_step, 1, ROWS, D0 + D1, D0, D1, False) if LOW else hi
        scale = tl.load(scales + start + tl.arange(0, ROWS))
    elif SCALED:
        block = head_block(x, count - start, row_step, column_step, ROWS, D, D0, D1, RAGGED)
        if centre is not None:
            common = head_block(centre, 1, 0, 1, 1, D, D0, D1, False)
            block = (block[0] - common[0], block[1] - common[1]) if D1 > 0 else (block[0] - common[0],)
        hi, lo, scale = in_halves(block)
        if VALUES:
            scale = tl.where(scale < 2.0**50, scale, float("nan"))
    else:
        hi = head_block(x, count - start, row_step, column_step, ROWS, D, D0, D1, RAGGED)
        lo, scale = hi, tl.full((ROWS,), 1.0, tl.float32)
    return hi, lo, scale


@triton.jit
def head_scores(q_hi, q_lo, k_hi, k_lo, LOW: tl.constexpr):
    """Tensor cores truncate as they add, so the small products go first."""
    scores = tl.zeros((q_hi[0].shape[0], k_hi[0].shape[0]), tl.float32)
    if LOW:
        for i in tl.static_range(len(q_hi)):
            scores = tl.dot(q_hi[i], k_lo[i].T, tl.dot(q_lo[i], k_hi[i].T, scores))
    for i in tl.static_range(len(q_hi)):
        scores = tl.dot(q_hi[i], k_hi[i].T, scores)
    return scores


@triton.jit
def add_values(total, decay, weights, v_hi, v_lo, v_scale, SCALED: tl.constexpr, LOW: tl.constexpr):
    """total * decay + weights @ v. float32 is added up outside the tensor cores.

    If SCALED, it also gives each row's largest weighted value, to a factor of 4 and in units of 2**28.
    """
    if SCALED:
        his, los, scale = in_halves((weights * v_scale[None, :],))
        hi, lo = his[0], los[0]
    else:
        # Cutting off bits is quicker than a cast to bfloat16 and back.
        kept: tl.constexpr = -65536 if v_hi[0].dtype == tl.bfloat16 else -8192
        high = (weights.to(tl.int32, bitcast=True) & kept).to(tl.float32, bitcast=True) if LOW else weights
        # The low part stays above 0, which would make NaN of an infinite value.
        low = tl.fma(high, -0.99999994, weights)
        hi, lo, scale = high.to(v_hi[0].dtype), low.to(v_hi[0].dtype), tl.zeros_like(decay)
    added = ()
    for i in tl.static_range(len(total)):
        part = tl.zeros_like(total[i]) if SCALED else total[i] * decay[:, None]
        if LOW:
            part = tl.dot(lo, v_hi[i], part)
        if LOW and SCALED:
            part = tl.dot(hi, v_lo[i], part)
        part = tl.dot(hi, v_hi[i], part)
        if SCALED:
            part = tl.fma(part, scale[:, None], total[i] * decay[:, None])
        added = added + (part,)
    return added, scale


@triton.jit
def halve_heads(
    x, centres, halves, scales, N, blocks, B1, B2, x0, x1, x2, row_step, column_step,
    UNIT: tl.constexpr, D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr, LOW: tl.constexpr, ROWS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """x[B0, B1, B2, N, D] as rows of hi, each followed by its lo if LOW. Rows of zeros fill the `blocks`."""
    batch, start = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS
    x += (batch // B2 // B1 * x0 + batch // B2 % B1 * x1 + batch % B2 * x2) * UNIT
    if centres is not None:
        centres += batch * D
    hi, lo, scale = head_operand(
        x, x, start, N, row_step * UNIT, column_step, ROWS, D, D0, D1, True, True, LOW, False, centres, VALUES
    )
    width: tl.constexpr = (D0 + D1) * (2 if LOW else 1)
    row = tl.program_id(0).to(tl.int64) * ROWS
    store_head(halves + row * width, hi, ROWS, width, 1, D0 + D1)
    if LOW:
        store_head(halves + row * width + (D0 + D1), lo, ROWS, width, 1, D0 + D1)
    tl.store(scales + row + tl.arange(0, ROWS), scale)


def head_widths(d):
    """D, D0 and D1."""
    first = max(16, triton.next_power_of_2(d) // 2)
    second = max(16, triton.next_power_of_2(d - first)) if d > first else 0
    return (d, 2 * first, 0) if second == first else (d, first, second)


def head_steps(x, dims=5):
    """Strides of the first `dims`, with 0 wherever `x` is broadcast."""
    return [step if size > 1 else 0 for size, step in zip(x.shape[:dims], x.stride(), strict=False)]


def steps_in_units(*tensors):
    """Their strides, all but the last in a common unit. Triton alone would see alignment only in multiples of 16."""
    steps = [head_steps(x) for x in tensors]
    unit = max(unit for unit in (8, 4, 1) if all(step % unit == 0 for own in steps for step in own[:-1]))
    return [step for own in steps for step in [*(step // unit for step in own[:-1]), own[-1]]], unit


def unexpanded(x, dims=3):
    """With size 1 in each of its first `dims` that is broadcast."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride()[:dims])]


def halved(x, centres, low, multiple, values):
    """The halves and scales of `x`, with its rows padded to a `multiple` of 16 or more."""
    (b0, b1, b2, n, d), rows = x.shape, min(32, multiple)
    (_, d0, d1), padded = head_widths(d), triton.cdiv(n, multiple) * multiple
    halves = x.new_empty((b0, b1, b2, padded, (d0 + d1) * (2 if low else 1)), dtype=torch.float16)
    scales = x.new_empty((b0, b1, b2, padded), dtype=torch.float32)
    steps, unit = steps_in_units(x)
    blocks = padded // rows
    halve_heads[(b0 * b1 * b2 * blocks,)](
        x, centres, halves, scales, n, blocks, b1, b2, *steps, unit, d, d0, d1, low, rows, values
    )
    return halves, scales
