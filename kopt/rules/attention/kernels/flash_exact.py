"""The exact path of attention: 16 queries at a time, from the operands as they are and with no shared scale.

A row that shares a scale loses an element that is far below its peak. For a score, that matters only where the query
has such an element: whatever a key loses is otherwise outweighed by the product with the key's own peak. For a result,
it matters only where that is far below the largest weighted values that went into its row. So the main kernel checks
nothing in its loop over the keys. It leaves a `margin` for each row, which is under 1 if an element of its query or
of its result is too small. Whatever else it cannot do makes that row NaN, and so its margin.

One element in a million is that small by chance. A column of them, or a row, falls short by far more in all. So this
kernel adds up the shortfalls of 128 rows, and on ordinary values that is all that it does.

Each product is three in TF32, with the error and the infinities of exact.py's. The weighted sums are float64.
"""

import triton
import triton.language as tl

from kopt.rules.attention.kernels.heads import head_block, store_head
from kopt.rules.attention.kernels.scores import beside_sink, edge_scores, finite_top, inverse_sum
from kopt.rules.kernels.exact import tf32_pair
from kopt.rules.kernels.hooks import epilogue


@triton.jit
def least_of(block, D: tl.constexpr):
    """Each row's least magnitude. It is NaN for a row of NaNs."""
    found = ()
    for i in tl.static_range(len(block)):
        sizes = tl.abs(block[i].to(tl.float32))
        if i * block[0].shape[1] + block[i].shape[1] > D:
            real = i * block[0].shape[1] + tl.arange(0, block[i].shape[1]) < D
            sizes += tl.where(real, 0.0, float("inf"))[None, :]
        found = found + (tl.min(sizes, 1),)
    return tl.minimum(found[0], found[1]) if len(block) > 1 else found[0]


@triton.jit
def query_margins(hi, scale, D: tl.constexpr, LOW: tl.constexpr):
    """An element keeps 20 bits from 2**-20 of its peak. For TF32's 11, there are a few more to spare."""
    return tl.where(scale > 2.0**-126, least_of(hi, D) * (2.0**6 if LOW else 2.0**9), 1.0)


@triton.jit
def result_margins(total, reach, queries, N, E: tl.constexpr, SCALED: tl.constexpr, LOW: tl.constexpr):
    """`reach` adds up the scales of each block's weighted values. No margin is above that of its query."""
    if SCALED:
        least = least_of(total, E)
        # Zeros have a scale of 2**-126, which N's term outweighs. The product with 0 makes NaN of a row of infinities.
        margins = (least + tl.fma(least, 0.0, N * 2.0**-116)) / reach * (2.0**-9 if LOW else 2.0**-6)
    else:  # an infinite value may have met a weight that float16 rounds to 0
        margins = 1.0 + 0.0 * (tl.sum(total[0], 1) + tl.sum(total[1], 1) if len(total) > 1 else tl.sum(total[0], 1))
    return tl.minimum(margins, queries, tl.PropagateNan.ALL)


@triton.jit
def shortfalls(margins, tile, tiles, M, WIDTH: tl.constexpr):
    """For these tiles of 128 rows: how far each row falls short, and whether the tile's rows do by enough to matter."""
    top = tile % tl.cdiv(M, 128) * 128
    m = top[:, None] + tl.arange(0, 128)[None, :]
    margins += (tile // tl.cdiv(M, 128)).to(tl.int64)[:, None] * M + m
    margin = tl.load(margins, (tile < tiles)[:, None] & (m < M), 1.0)
    short = tl.where(margin >= 1, 0.0, 1.0 / margin)
    return short, tl.where(tl.sum(short, 1) < tl.maximum(tl.minimum(M - top, 128) * (WIDTH / 128), 1.0), 0, 1)


@triton.jit
def exact_dot(a, b):
    a_hi, a_lo = tl.split(tf32_pair(a.to(tl.float32)))
    b_hi, b_lo = tl.split(tf32_pair(b.to(tl.float32)))
    cross = tl.dot(a_hi, b_lo, tl.dot(a_lo, b_hi, input_precision="tf32"), input_precision="tf32")
    return tl.fma(cross, 1.0 / 1024.0, tl.dot(a_hi, b_hi, input_precision="tf32"))


@triton.jit
def gradual_exp(x):
    """The GPU's own exponential gives 0 for a subnormal result, which may yet weigh a huge value."""
    root = tl.exp2(x * 0.7213475204444817)
    return tl.where(x < -80.0, root * root, tl.exp2(x * 1.4426950408889634))


@triton.jit
def exact_rows(
    q, k, v, mask, bias, sinks, tr, epilogue_args, batch, row, batches, M, N, qr, qc, kr, kc, vr, vc, mr, mc, mw, aw,
    D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr, E: tl.constexpr, E0: tl.constexpr, E1: tl.constexpr,
    FORM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr, MASK: tl.constexpr, FILL: tl.constexpr,
    KEEP: tl.constexpr, MASK_ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The results of 16 queries. `q`, `mask` and `bias` point at the first, which is `row`."""
    softmax: tl.constexpr = FORM != "relu" and FORM != "linear"
    room: tl.constexpr = 1.0 * BN if softmax else 1.0  # a sum of BN values can overflow where their mean does not
    m = tl.minimum(row + tl.arange(0, 16), M - 1)
    queries = head_block(q, M - row, qr, qc, 16, D, D0, D1, True)
    total = (tl.zeros((16, E0), tl.float64),)
    if E1 > 0:
        total = total + (tl.zeros((16, E1), tl.float64),)
    top, weight = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float64)
    for start in tl.range(0, tl.minimum(N, row + 16) if CAUSAL else N, BN, num_stages=2):
        keys = head_block(k + tl.cast(start, tl.int64) * kr, N - start, kr, kc, BN, D, D0, D1, True)
        values = head_block(v + tl.cast(start, tl.int64) * vr, N - start, vr, vc, BN, E, E0, E1, True)
        scores = exact_dot(queries[0], keys[0].T)
        if D1 > 0:
            scores += exact_dot(queries[1], keys[1].T)
        n = start + tl.arange(0, BN)
        scores = epilogue(scores * SCALE, epilogue_args, batch, m[:, None], n[None, :], batches, M, N) + 0.0
        scores = edge_scores(
            scores, mask, bias, row, m, start, N, mr, mc, mw, aw, True, FORM, CAUSAL, True, MASK, FILL, KEEP, MASK_ROWS
        )
        decay = tl.full((16,), 1.0, tl.float64)
        if FORM == "relu":
            scores = tl.maximum(scores, 0.0, tl.PropagateNan.ALL)
        elif softmax:
            higher = tl.maximum(top, tl.max(scores, 1))
            decay, top = gradual_exp(top - finite_top(higher)).to(tl.float64), higher
            scores = gradual_exp(scores - finite_top(top)[:, None])
            weight = weight * decay + tl.sum(scores, 1).to(tl.float64)
        added = ()
        for i in tl.static_range(len(total)):
            part = exact_dot(scores, values[i].to(tl.float32) * (1.0 / room)).to(tl.float64)
            added = added + (total[i] * decay[:, None] + part * room,)
        total = added
    inverse = inverse_sum(weight, FORM) if sinks is None else beside_sink(weight, top, tl.load(sinks + m * tr), 1.0)
    results = ()
    for i in tl.static_range(len(total)):
        results = results + ((total[i] * inverse[:, None] if softmax else total[i]).to(tl.float32),)
    return results


@triton.jit
def attend_exactly(
    q, k, v, out, mask, bias, margins, sinks, t0, t1, t2, tr, epilogue_args, M, N, B0, B1, B2,
    q0, q1, q2, qr, qc, k0, k1, k2, kr, kc, v0, v1, v2, vr, vc, o0, o1, o2, om, oc, m0, m1, m2, mr, mc, mw,
    a0, a1, a2, aw, UNIT: tl.constexpr, D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr,
    E: tl.constexpr, E0: tl.constexpr, E1: tl.constexpr, FORM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr, MASK_ROWS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """A few programs share the tiles out, and each looks at 16 of its own at a time."""
    WIDTH: tl.constexpr = D if D > E else E
    tiles, programs = B0 * B1 * B2 * tl.cdiv(M, 128), tl.num_programs(0)
    for first in range(tl.program_id(0), tiles, 16 * programs):
        matter = shortfalls(margins, first + tl.arange(0, 16) * programs, tiles, M, WIDTH)[1]
        doubted = tl.sum(matter << tl.arange(0, 16))
        for i in range(tl.where(doubted != 0, 16, 0)):
            if (doubted >> i) & 1 != 0:
                tile = first + i * programs
                short = shortfalls(margins, tile + tl.zeros((1,), tl.int32), tiles, M, WIDTH)[0]
                batch, top = tile // tl.cdiv(M, 128), tile % tl.cdiv(M, 128) * 128
                wide = tl.cast(batch, tl.int64)
                b0, b1, b2 = wide // B2 // B1, wide // B2 % B1, wide % B2
                for row in range(top, tl.minimum(top + 128, M), 16):
                    own = tl.arange(0, 128)[None, :] // 16 == (row - top) // 16
                    if tl.sum(tl.where(own, short, 0.0)) != 0:
                        at = tl.cast(row, tl.int64)
                        results = exact_rows(
                            q + (b0 * q0 + b1 * q1 + b2 * q2 + at * qr) * UNIT,
                            k + (b0 * k0 + b1 * k1 + b2 * k2) * UNIT, v + (b0 * v0 + b1 * v1 + b2 * v2) * UNIT,
                            mask if mask is None else mask + (b0 * m0 + b1 * m1 + b2 * m2 + at * mr),
                            bias if bias is None else bias + (b0 * a0 + b1 * a1 + b2 * a2 + at * aw),
                            sinks if sinks is None else sinks + (b0 * t0 + b1 * t1 + b2 * t2), tr,
                            epilogue_args, batch, row, B0 * B1 * B2, M, N,
                            qr * UNIT, qc, kr * UNIT, kc, vr * UNIT, vc, mr, mc, mw, aw, D, D0, D1, E, E0, E1,
                            FORM, SCALE, CAUSAL, MASK, FILL, KEEP, MASK_ROWS, BN,
                        )  # fmt: skip
                        target = out + (b0 * o0 + b1 * o1 + b2 * o2 + at * om) * UNIT
                        store_head(target, results, M - row, om * UNIT, oc, E)
