"""out[B, H, E] = softmax(mask(cap(SCALE * q @ keys.T))) @ values, with a new token in caches [B, H / G, N, D or E].

`prologue` gives the query, the new key and value, and the mask. A program takes the G heads that share a cache through
SPAN of its slots. One more program writes the new token and scores it, and no other reads that slot. A second kernel
joins their parts, and advances the cache's counter, which by then nothing reads. `sinks`[H] give each head's softmax
one more score.

A hidden slot still makes NaN of the result if it holds an infinity or a NaN, or if its score overflows. So with SKIP, a
span that is wholly hidden is read once for its magnitudes, and is multiplied only if those cannot rule that out.

The query, the key and the softmax's weights are rounded once to the caches' 16-bit type, and all sums are float32.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kopt.rules.attention.kernels.scores import beside_sink, finite_top, inverse_sum, masked
from kopt.rules.kernels.chained import prefetch, wait_for_inputs
from kopt.rules.kernels.hooks import prologue


@triton.jit
def new_heads(prologue_args, PART: tl.constexpr, b, h, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The new token's heads `h`, with zeros past their width."""
    # Loads of one shape get one layout, so no barrier stands between them.
    d = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (h.shape[0], BLOCK))
    value = prologue(prologue_args, PART, b, h, d if BLOCK == WIDTH else tl.minimum(d, WIDTH - 1))
    return tl.where(d < WIDTH, value, 0.0)


@triton.jit
def old_slots(cache, first, slot, N, row, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BN: tl.constexpr):
    """BN slots from `first`, with zeros for the one that is being written."""
    n, d = tl.arange(0, BN)[:, None], tl.arange(0, BLOCK)[None, :]
    wanted = (first + n < N) & (first + n != slot) & (d < WIDTH)
    return tl.load(cache + tl.cast(first, tl.int64) * row + (n * row + d * column), wanted, 0.0)


@triton.jit
def final_scores(
    products, prologue_args, b, h, n, SCALE: tl.constexpr, CAP: tl.constexpr, MASK: tl.constexpr, FILL: tl.constexpr,
    KEEP: tl.constexpr,
):  # fmt: skip
    # The zero ends the product here. Fused into the softmax's subtraction, it would not cancel its maximum.
    scores = (products * SCALE if CAP is None else libdevice.tanh(products * SCALE) * CAP) + 0.0
    if MASK != "":
        scores = masked(scores, prologue(prologue_args, "mask", b, h, n), MASK, FILL, KEEP)
    return scores


@triton.jit
def store_part(parts, count, total, top, weight, G: tl.constexpr, E: tl.constexpr):
    """The weighted values, the largest score and the sum of the weights, of the first G rows."""
    r, e = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])[None, :]
    parts += r * count * (E + 4)
    tl.store(parts[:, None] + e, total, (r < G)[:, None] & (e < E))
    tl.store(parts + E, top, r < G)
    tl.store(parts + E + 1, weight, r < G)


@triton.jit
def attend_span(
    keys, values, position, parts, prologue_args, N, k0, k1, kr: tl.constexpr, kc: tl.constexpr, v0, v1,
    vr: tl.constexpr, vc: tl.constexpr, KV: tl.constexpr, G: tl.constexpr, BG: tl.constexpr, D: tl.constexpr,
    E: tl.constexpr, BD: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, MASK: tl.constexpr, FILL: tl.constexpr,
    KEEP: tl.constexpr, WRAPS: tl.constexpr, SKIP: tl.constexpr, SPAN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    STAGES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    count = tl.cdiv(N, SPAN) + 1
    group, part = tl.program_id(0) // count, tl.program_id(0) % count
    b, kv, start = (group // KV).to(tl.int64), (group % KV).to(tl.int64), (part - 1) * SPAN
    keys += b * k0 + kv * k1
    values += b * v0 + kv * v1
    parts += (group.to(tl.int64) * G * count + part) * (E + 4)
    if launch_pdl:
        if part > 0 and tl.program_id(0) < 2**23 // (BN * (D + E)):  # 16 MB in all
            ahead = tl.minimum(start + tl.arange(0, BN), N - 1).to(tl.int64)[:, None]
            prefetch(keys + ahead * kr, kc, D)
            prefetch(values + ahead * vr, vc, E)
        wait_for_inputs()
    slot = tl.load(position)
    if WRAPS:
        slot = tl.where(slot < 0, slot + N, slot)
    valid = (slot >= 0) & (slot < N)
    slot = tl.where(valid, slot, 0).to(tl.int32)
    h = kv * G + tl.minimum(tl.arange(0, BG), G - 1)[:, None]
    q = new_heads(prologue_args, "query", b, h, D, BD).to(keys.dtype.element_ty)

    if part == 0:
        tl.device_assert(valid, "the position is outside the cache")
        own = kv + tl.zeros((1, 1), tl.int64)
        key = new_heads(prologue_args, "key", b, own, D, BD).to(q.dtype)
        value = new_heads(prologue_args, "value", b, own, E, BD).to(q.dtype)
        d = tl.arange(0, BD)[None, :]
        tl.store(keys + slot.to(tl.int64) * kr + d * kc, key, valid & (d < D))
        tl.store(values + slot.to(tl.int64) * vr + d * vc, value, valid & (d < E))
        score = tl.sum(q.to(tl.float32) * key.to(tl.float32), 1, keep_dims=True)
        score = final_scores(score, prologue_args, b, h, slot, SCALE, CAP, MASK, FILL, KEEP)
        share = tl.where(valid, tl.exp(score - finite_top(score)), float("nan"))
        store_part(parts, count, share * value.to(tl.float32), tl.reshape(score, BG), tl.reshape(share, BG), G, E)
    else:
        end = tl.minimum(start + SPAN, N)
        if SKIP:
            flags = prologue(prologue_args, "mask", b, h, tl.minimum(start + tl.arange(0, SPAN), N - 1)[None, :])
            hidden = masked(tl.zeros(flags.shape, tl.float32), flags, MASK, FILL, KEEP) == float("-inf")
            if tl.min(hidden.to(tl.int32)) > 0:
                mass = tl.zeros((BN, BD), q.dtype)  # a sum is at least its largest term, however it rounds
                for first in range(start, end, BN):
                    mass += tl.abs(old_slots(keys, first, slot, N, kr, kc, D, BD, BN))
                    mass += tl.abs(old_slots(values, first, slot, N, vr, vc, E, BD, BN))
                most = tl.sum(mass.to(tl.float32)) * tl.sum(tl.abs(q.to(tl.float32))) * (1.0 + SCALE * SCALE)
                end = tl.where(most < 1e38, start, end)
        # Tensor cores take 16 rows, so fewer heads are repeated.
        rows = tl.reshape(tl.broadcast_to(q[None], (BM // BG, BG, BD)), (BM, BD))
        heads = kv * G + tl.minimum(tl.arange(0, BM) % BG, G - 1)[:, None]
        total, weight = tl.zeros((BM, BD), tl.float32), tl.zeros((BM,), tl.float32)
        top = tl.full((BM,), float("-inf"), tl.float32)
        for first in tl.range(start, end, BN, num_stages=STAGES):
            n = first + tl.arange(0, BN)[None, :]
            k = old_slots(keys, first, slot, N, kr, kc, D, BD, BN)
            v = old_slots(values, first, slot, N, vr, vc, E, BD, BN)
            scores = tl.dot(rows, tl.trans(k))
            scores = final_scores(scores, prologue_args, b, heads, tl.minimum(n, N - 1), SCALE, CAP, MASK, FILL, KEEP)
            scores = tl.where((n < N) & (n != slot), scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            decay, top = tl.exp(top - finite_top(higher)), higher
            scores = tl.exp(scores - finite_top(top)[:, None])
            weight = weight * decay + tl.sum(scores, 1)
            total = tl.dot(scores.to(v.dtype), v, total * decay[:, None])
        store_part(parts, count, total, top, weight, G, E)


@triton.jit
def join_spans(
    parts, out, counter, sinks, count, H: tl.constexpr, E: tl.constexpr, FORM: tl.constexpr, PARTS: tl.constexpr,
    BE: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        wait_for_inputs()
    row, e = tl.program_id(0).to(tl.int64), tl.program_id(1) * BE + tl.arange(0, BE)
    total, weight = tl.zeros((BE,), tl.float32), tl.zeros((1,), tl.float32)
    top = tl.full((1,), float("-inf"), tl.float32)
    for first in range(0, count, PARTS):
        i = first + tl.arange(0, PARTS)
        at = parts + (row * count + i) * (E + 4)
        tops, weights = tl.load(at + E, i < count, float("-inf")), tl.load(at + E + 1, i < count, 0.0)
        sums = tl.load(at[:, None] + e[None, :], (i < count)[:, None] & (e < E)[None, :], 0.0)
        higher = tl.maximum(top, tl.max(tops))
        decay, top = tl.exp(top - finite_top(higher)), higher
        shares = tl.exp(tops - finite_top(top))
        total = total * decay + tl.sum(sums * shares[:, None], 0)
        weight = weight * decay + tl.sum(weights * shares)
    inverse = inverse_sum(weight, FORM) if sinks is None else beside_sink(weight, top, tl.load(sinks + row % H), 1.0)
    tl.store(out + row * E + e, total * inverse, e < E)
    if counter is not None:
        tl.store(counter, tl.load(counter) + 1, (row == 0) & (tl.program_id(1) == 0))


def attend_cached(
    keys, values, position, heads, dtype, prologue_args, sinks=None, *, FORM, SCALE, WRAPS, COUNTS, CAP=None, MASK="",
    FILL=0.0, KEEP=True, SKIP, SPAN, PARTS, BN, STAGES, PDL,
):  # fmt: skip
    """Writes the slot at `position`, which WRAPS if it is negative. If it COUNTS the tokens, it then grows by one."""
    (batch, kv, n, d), e = keys.shape, values.shape[3]
    g, count = heads // kv, triton.cdiv(n, SPAN) + 1
    bg, bd = triton.next_power_of_2(g), triton.next_power_of_2(max(16, d, e))
    parts = keys.new_empty((batch, heads, count, e + 4), dtype=torch.float32)
    out = keys.new_empty((batch, heads, e), dtype=dtype)
    attend_span[(batch * kv * count,)](
        keys, values, position, parts, *prologue_args, n, *keys.stride(), *values.stride(), kv, g, bg, d, e, bd,
        SCALE, CAP, MASK, FILL, KEEP, WRAPS, bool(SKIP), SPAN, max(16, bg), BN, STAGES, launch_pdl=bool(PDL),
        num_stages=STAGES,
    )  # fmt: skip
    columns = min(bd, 2048 // PARTS)
    join_spans[(batch * heads, triton.cdiv(e, columns))](
        parts, out, position if COUNTS else None, sinks, count, heads, e, FORM, PARTS, columns, launch_pdl=bool(PDL),
        num_stages=1,
    )  # fmt: skip
    return out
