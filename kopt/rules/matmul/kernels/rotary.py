"""Queries, keys and values: a[M, K] @ b[N, K].T + bias for each, from 16-bit operands, added up in float32.

A tile holds whole heads of D columns. For queries and keys it may divide each head by its root mean square and scale
it. It then turns the head's first R columns, in pairs that lie STEP apart. HALVED tables have a value for each
pair. Arithmetic is float32. A value is rounded to 16 bits before the turn and after it, twice as in compiled code.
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
def store_head(
    out, wanted, head, gain, cos, sin, R: tl.constexpr, STEP: tl.constexpr, HALVED: tl.constexpr, EPS: tl.constexpr
):
    """`out`, `cos` and `sin` point at each row's start. A strip at a time leaves registers for a second program."""
    BM: tl.constexpr = head.shape[0]
    SIZE: tl.constexpr = min(head.shape[1], 32)
    if EPS is not None:
        head *= tl.rsqrt(tl.sum(head * head, 1, keep_dims=True) / head.shape[1] + EPS)
    if gain is not None:
        head *= tl.load(gain + tl.arange(0, head.shape[1])[None, :]).to(tl.float32)
    rounded = head.to(out.dtype.element_ty)
    for first in tl.static_range(0, head.shape[1], SIZE):
        d = first + tl.arange(0, SIZE)[None, :]
        v = strip(rounded, first, SIZE).to(tl.float32)
        if first < R:
            at = (d // 2 if STEP == 1 else d % STEP) if HALVED else d
            c, s = tl.load(cos + at, d < R).to(tl.float32), tl.load(sin + at, d < R).to(tl.float32)
            if STEP >= SIZE:
                partner = strip(rounded, first ^ STEP, SIZE).to(tl.float32)
            else:
                low, high = tl.split(v.reshape(BM, SIZE // (2 * STEP), 2, STEP).permute(0, 1, 3, 2))
                partner = tl.join(high, low).permute(0, 1, 3, 2).reshape(BM, SIZE)
            v = tl.where(d < R, v * c + partner * tl.where(d & STEP == 0, -s, s), v)
        tl.store(out + d, v, wanted)


@triton.jit
def rotary_product(
    a, b0, b1, b2, bias0, bias1, bias2, gain0, gain1, cos0, sin0, cos1, sin1, out0, out1, out2, M, L,
    batch0, position0, head0, batch1, position1, head1, table_batch, table_position,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
    D: tl.constexpr, R: tl.constexpr, STEP: tl.constexpr, HALVED: tl.constexpr, EPS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Rows are L positions for each of a batch. The values are the last N2 of `out2`'s WIDTH columns."""
    SECOND: tl.constexpr = (N0 + BN - 1) // BN * BN
    THIRD: tl.constexpr = SECOND + (N1 + BN - 1) // BN * BN
    top, left = corner(tl.program_id(0), M, THIRD + N2, BM, BN)
    which = (left >= SECOND).to(tl.int32) + (left >= THIRD).to(tl.int32)
    left -= pick(which, 0, SECOND, THIRD)
    b, N, total = pick(which, b0, b1, b2), pick(which, N0, N1, N2), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        rows = fetch(a, top, k, M, K, BM, BK, TMA, True)
        total = tl.dot(rows, fetch(b, left, k, N, K, BN, BK, TMA, True).T, total)
    m, n = (top + tl.arange(0, BM))[:, None], (left + tl.arange(0, BN))[None, :]
    if bias0 is not None:
        total = with_bias(total, pick(which, bias0, bias1, bias2), n, N)
    if which < 2:
        row = tl.minimum(m, M - 1)
        batch, position = (row // L).to(tl.int64), (row % L).to(tl.int64)
        at = batch * table_batch + position * table_position
        cos, sin = pick(which, cos0, cos1, None) + at, pick(which, sin0, sin1, None) + at
        gain = None if gain0 is None else pick(which, gain0, gain1, None)
        place = batch * pick(which, batch0, batch1, None) + position * pick(which, position0, position1, None)
        for first in tl.static_range(0, BN, D):
            head = ((left + first) // D).to(tl.int64)
            out = pick(which, out0, out1, None) + (place + head * pick(which, head0, head1, None)) * D
            wanted = (m < M) & (left + first < N)
            store_head(out, wanted, strip(total, first, D), gain, cos, sin, R, STEP, HALVED, EPS)
    elif N2 > 0:
        tl.store(out2 + m.to(tl.int64) * WIDTH + (WIDTH - N2) + n, total, (m < M) & (n < N2))


def rotary(
    a, weights, biases, gains, tables, outs, length, steps, table_steps, size, width, step, halved, eps,
    *, BM, BN, BK, TMA, WARPS, STAGES,
):  # fmt: skip
    """Operands are `packed`. `steps` are the strides of queries and of keys, in heads: by batch, position and head."""
    (m, k), widths = a.shape, [weight.shape[0] for weight in weights]
    if TMA:
        a = TensorDescriptor.from_tensor(a, [BM, BK])
        weights = [TensorDescriptor.from_tensor(weight, [BN, BK]) for weight in weights]
    rotary_product[(triton.cdiv(m, BM) * sum(triton.cdiv(n, BN) for n in widths),)](
        a, *[*weights, None][:3], *[*biases, None, None, None][:3], *[*gains, None, None][:2], *tables,
        *[*outs, None][:3], m, length, *steps, *table_steps, *[*widths, 0][:3], outs[-1].shape[-1], k,
        size, width, step, halved, eps, BM, BN, BK, TMA, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
