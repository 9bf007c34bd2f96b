"""Queries, keys and values: a[M, K] @ b[N, K].T + bias for each, from 16-bit operands, added up in float32.

A tile holds whole heads of D columns: BN columns, and BX more where D is no power of two. For queries and keys it may
divide each head by its root mean square and scale it, if there is no BX. It then turns the head's first R columns, in
pairs that lie STEP apart. HALVED tables have a value for each pair.

Arithmetic is float32. A value is rounded to 16 bits before the turn and after it, twice as in compiled code.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.rules.kernels.tiles import corner, fetch, pick, with_bias


@triton.jit
def strip(v, FIRST: tl.constexpr, SIZE: tl.constexpr):
    """v[:, FIRST : FIRST + SIZE], for a power of two that divides FIRST. It moves no data."""
    for level in tl.static_range(8):
        if 128 >> level >= SIZE and 128 >> level < v.shape[1]:
            v = tl.split(v.reshape(v.shape[0], 2, 128 >> level).permute(0, 2, 1))[FIRST >> (7 - level) & 1]
    return v


@triton.jit
def tile_strip(total, extra, FIRST: tl.constexpr, SIZE: tl.constexpr):
    """The same for a tile in two parts."""
    return strip(total, FIRST, SIZE) if total.shape[1] > FIRST else strip(extra, FIRST - total.shape[1], SIZE)


@triton.jit
def store_head(
    out, wanted, total, extra, gain, cos, sin, FIRST: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    STEP: tl.constexpr, HALVED: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """`out`, `cos` and `sin` point at each row's start. A strip at a time leaves registers for a second program."""
    BM: tl.constexpr = total.shape[0]
    UNEVEN: tl.constexpr = STEP & (STEP - 1) != 0
    EDGES: tl.constexpr = 32 | D | (STEP if UNEVEN else 0)
    SIZE: tl.constexpr = EDGES & -EDGES  # the largest power of two that divides them all
    START: tl.constexpr = 0 if extra is None else FIRST
    if extra is None:
        total = strip(total, FIRST, D)
        if EPS is not None:
            total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / D + EPS)
        if gain is not None:
            total *= tl.load(gain + tl.arange(0, D)[None, :]).to(tl.float32)
    else:
        extra = extra.to(out.dtype.element_ty)
    rounded = total.to(out.dtype.element_ty)
    for first in tl.static_range(0, D, SIZE):
        d = first + tl.arange(0, SIZE)[None, :]
        v = tile_strip(rounded, extra, START + first, SIZE).to(tl.float32)
        if first < R:
            at = (d // 2 if STEP == 1 else d % STEP) if HALVED else d
            c, s = tl.load(cos + at, d < R).to(tl.float32), tl.load(sin + at, d < R).to(tl.float32)
            if STEP >= SIZE:
                partner = tile_strip(rounded, extra, START + (first + STEP) % R, SIZE).to(tl.float32)
            else:
                low, high = tl.split(v.reshape(BM, SIZE // (2 * STEP), 2, STEP).permute(0, 1, 3, 2))
                partner = tl.join(high, low).permute(0, 1, 3, 2).reshape(BM, SIZE)
            v = tl.where(d < R, v * c + partner * tl.where(d < STEP if UNEVEN else d & STEP == 0, -s, s), v)
        tl.store(out + d, v, wanted)


@triton.jit
def rotary_product(
    a, b0, b1, b2, x0, x1, x2, bias0, bias1, bias2, gain0, gain1, cos0, sin0, cos1, sin1, out0, out1, out2, M, L,
    batch0, position0, head0, batch1, position1, head1, table_batch, table_position,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, PERIOD: tl.constexpr,
    D: tl.constexpr, R: tl.constexpr, STEP: tl.constexpr, HALVED: tl.constexpr, EPS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BX: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Rows are L positions for each of a batch. The values are the last N2 of `out2`'s WIDTH columns.

    `x0` to `x2` are the weights again, for blocks of BX. With a PERIOD of 2 or 3, the heads of `b0` take turns: a
    query, with 3 a key, and one that goes unchanged to its own columns of `out2`.
    """
    TILE: tl.constexpr = BN + BX
    SECOND: tl.constexpr = (N0 + TILE - 1) // TILE * TILE
    THIRD: tl.constexpr = SECOND + (N1 + TILE - 1) // TILE * TILE
    top, left = corner(tl.program_id(0), M, THIRD + N2, BM, TILE)
    which = (left >= SECOND).to(tl.int32) + (left >= THIRD).to(tl.int32)
    left -= pick(which, 0, SECOND, THIRD)
    b, N, total = pick(which, b0, b1, b2), pick(which, N0, N1, N2), tl.zeros((BM, BN), tl.float32)
    x = pick(which, x0, x1, x2) if BX else None
    extra = tl.zeros((BM, BX), tl.float32) if BX else None
    for k in range(0, K, BK):
        rows = fetch(a, top, k, M, K, BM, BK, TMA, True)
        total = tl.dot(rows, fetch(b, left, k, N, K, BN, BK, TMA, True).T, total)
        if BX:
            extra = tl.dot(rows, fetch(x, left + BN, k, N, K, BX, BK, TMA, True).T, extra)
    m, n = (top + tl.arange(0, BM))[:, None], (left + tl.arange(0, BN))[None, :]
    further = (left + BN + tl.arange(0, BX))[None, :] if BX else None
    if bias0 is not None:
        total = with_bias(total, pick(which, bias0, bias1, bias2), n, N)
        if BX:
            extra = with_bias(extra, pick(which, bias0, bias1, bias2), further, N)
    if which < 2:
        row = tl.minimum(m, M - 1)
        batch, position = (row // L).to(tl.int64), (row % L).to(tl.int64)
        at = batch * table_batch + position * table_position
        for first in tl.static_range(0, TILE, D):
            head, part, turned = (left + first) // D, which, True
            if PERIOD > 1:
                turned = (which == 1) | (head % PERIOD < PERIOD - 1)
                head, part = tl.where(which == 1, head, head // PERIOD), tl.where(which == 1, 1, head % PERIOD)
            wanted = (m < M) & (left + first < N)
            if turned:
                cos, sin = pick(part, cos0, cos1, None) + at, pick(part, sin0, sin1, None) + at
                gain = None if gain0 is None else pick(part, gain0, gain1, None)
                place = batch * pick(part, batch0, batch1, None) + position * pick(part, position0, position1, None)
                out = pick(part, out0, out1, None) + (place + head.to(tl.int64) * pick(part, head0, head1, None)) * D
                store_head(out, wanted, total, extra, gain, cos, sin, first, D, R, STEP, HALVED, EPS)
            elif PERIOD > 1:
                own = out2 + m.to(tl.int64) * WIDTH + (left + first)
                store_head(own, wanted, total, extra, None, None, None, first, D, 0, 1, False, None)
    elif N2 > 0:
        values = out2 + m.to(tl.int64) * WIDTH + (WIDTH - N2)
        tl.store(values + n, total, (m < M) & (n < N2))
        if BX:
            tl.store(values + further, extra, (m < M) & (further < N2))


def rotary(
    a, weights, biases, gains, tables, outs, length, steps, table_steps, period, size, width, step, halved, eps,
    *, BM, BN, BK, TMA, WARPS, STAGES, BX=0,
):  # fmt: skip
    """Operands are `packed`. `steps` are the strides of queries and of keys, in heads: by batch, position and head."""
    (m, k), widths = a.shape, [weight.shape[0] for weight in weights]

    def blocks(rows):
        found = [TensorDescriptor.from_tensor(weight, [rows, BK]) if TMA else weight for weight in weights if rows]
        return [*found, None, None, None][:3]

    rotary_product[(triton.cdiv(m, BM) * sum(triton.cdiv(n, BN + BX) for n in widths),)](
        TensorDescriptor.from_tensor(a, [BM, BK]) if TMA else a, *blocks(BN), *blocks(BX),
        *[*biases, None, None, None][:3], *[*gains, None, None][:2], *tables, *[*outs, None][:3], m, length, *steps,
        *table_steps, *[*widths, 0, 0][:3], outs[-1].shape[-1], k, period, size, width, step, halved, eps,
        BM, BN, BX, BK, TMA, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
