"""out[B0, B1, B2, M, E] = FORM(mask(epilogue(SCALE * q @ k.T) + bias)) @ v, with no scores in memory.

q, k, v and the mask have any strides, and are broadcast over any batch axis. A program takes BM queries through the
keys in blocks of BN, with a running maximum and sum for the softmax. It takes only the blocks that matter, and reads
the mask only for those that it partly hides. With CLEAR, the others get a pass of their own. With SPLITS, several
programs share a row's keys, and a second kernel joins them. LATE leaves SCALE to the softmax's exponent, which saves a
product for each score. With REPAIR, `out` holds a library's answer, and only tiles where that may differ are computed.
`sinks` give each head's softmax one more score.

16-bit operands multiply exactly, and all sums are float32. The weights are rounded to v's type, or with LOW are kept as
two such parts. SCALED operands are held in float16 halves: the error is that of float32 sums of N / BN terms, plus at
worst about 2**-20 * sum(|a| * |b|) in each product. Rows that the halves would not serve, because their operands span
too wide a range or are not finite, are stored all the same, and a last kernel takes them again exactly.
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.attention.kernels.centres import centre_of
from kopt.rules.attention.kernels.flash_exact import attend_exactly, query_margins, result_margins
from kopt.rules.attention.kernels.heads import (
    add_values,
    halved,
    head_operand,
    head_scores,
    head_steps,
    head_widths,
    steps_in_units,
    store_head,
    unexpanded,
)
from kopt.rules.attention.kernels.peaks import key_peaks, may_skip
from kopt.rules.attention.kernels.scores import beside_sink, edge_scores, finite_top, inverse_sum
from kopt.rules.attention.kernels.spans import block_span
from kopt.rules.kernels.hooks import epilogue, spatial


@triton.jit
def flash_attention(
    q, k, v, out, mask, bias, spans, peaks, centres, k_scales, v_scales, margins, sinks, t0, t1, t2, tr,
    epilogue_args, M, N, B0, B1, B2,
    q0, q1, q2, qr, qc, k0, k1, k2, kr: spatial, kc, v0, v1, v2, vr: spatial, vc, o0, o1, o2, om, oc,
    m0, m1, m2, mr, mc, mw, a0, a1, a2, aw, s0, s1, s2, p0, p1, p2, UNIT: tl.constexpr,
    D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr, E: tl.constexpr, E0: tl.constexpr, E1: tl.constexpr,
    FORM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr, SCALED: tl.constexpr, LOW: tl.constexpr,
    MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr, MASK_ROWS: tl.constexpr,
    GAIN: tl.constexpr, GAP: tl.constexpr, REPAIR: tl.constexpr, TOGETHER: tl.constexpr,
    CLEAR: tl.constexpr, RAGGED: tl.constexpr, SINGLE: tl.constexpr, LATE: tl.constexpr, STEPS: tl.constexpr,
    AHEAD: tl.constexpr, SPLITS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    # Heads go TOGETHER as far as L2 holds their keys. Their last rows start first, as under a mask they take longest.
    blocks = tl.cdiv(M, BM)
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    batch, turn = tile // (blocks * TOGETHER) * TOGETHER, tile % (blocks * TOGETHER)
    if TOGETHER > 1:
        heads = tl.minimum(B0 * B1 * B2 - batch, TOGETHER)
        batch, turn = batch + turn % heads, turn // heads
    row = (blocks - 1 - turn) * BM
    b0, b1, b2 = (batch // B2 // B1).to(tl.int64), (batch // B2 % B1).to(tl.int64), (batch % B2).to(tl.int64)
    q += (b0 * q0 + b1 * q1 + b2 * q2) * UNIT
    k_at, v_at = (b0 * k0 + b1 * k1 + b2 * k2) * UNIT, (b0 * v0 + b1 * v1 + b2 * v2) * UNIT
    if AHEAD:
        k_scales += k_at // ((D0 + D1) * (2 if LOW else 1) * BN) * BN
        v_scales += v_at // ((E0 + E1) * (2 if LOW else 1) * BN) * BN
    m = tl.minimum(row + tl.arange(0, BM), M - 1)
    if mask is not None:
        mask += b0 * m0 + b1 * m1 + b2 * m2 + row.to(tl.int64) * mr
    if bias is not None:
        bias += b0 * a0 + b1 * a1 + b2 * a2 + row.to(tl.int64) * aw
    low, high, open_first, open_end, expected = 0, tl.cdiv(N, BN), 0, N // BN, 1
    if spans is not None:  # before the queries, so that both wait for memory together
        spans += b0 * s0 + b1 * s1 + b2 * s2
        low, high, open_first, open_end, expected = block_span(spans, row, M, BM, BN, MASK_ROWS)
    q_hi, q_lo, q_scale = head_operand(
        q, None, row, M, qr * UNIT, qc, BM, D, D0, D1, True, SCALED, LOW, False, None, False
    )
    margin = query_margins(q_hi, q_scale, D, LOW) if SCALED else q_scale
    if centres is not None:
        centres += batch.to(tl.int64) * D

    first, end, clear_first, clear_end, rows = 0, tl.cdiv(N, BN), open_first, open_end if CLEAR else 0, M - row
    if peaks is not None:
        skips = may_skip(q_hi, q_scale, peaks + (b0 * p0 + b1 * p1 + b2 * p2), N, GAIN, GAP)
        first, end = tl.where(skips, low, first), tl.where(skips, tl.minimum(high, end), end)
        if REPAIR:
            stands = skips & (expected != 0)
            end, rows = tl.where(stands, 0, end), tl.where(stands, 0, rows)
    if CAUSAL:
        end, clear_end = tl.minimum(end, tl.cdiv(row + BM, BN)), tl.minimum(clear_end, (row + 1) // BN)
    end = tl.maximum(first, end)
    if SPLITS > 1:
        share = tl.cdiv(end - first, SPLITS)
        first, end = tl.minimum(first + split * share, end), tl.minimum(first + (split + 1) * share, end)
    clear_first = tl.minimum(tl.maximum(clear_first, first), end)
    clear = tl.maximum(tl.minimum(clear_end, end) - clear_first, 0)

    total = (tl.zeros((BM, E0), tl.float32),)
    if E1 > 0:
        total = total + (tl.zeros((BM, E1), tl.float32),)
    top, weight = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    lifted: tl.constexpr = LOW and not SCALED and q_hi[0].dtype == tl.float16
    reach = tl.zeros((BM, 1), tl.float32)
    rate: tl.constexpr = 1.4426950408889634 * (SCALE if LATE else 1.0)
    for EDGE in tl.static_range(0 if CLEAR else 1, 2):
        count = end - first - clear if EDGE else clear
        if not CLEAR and spans is None and peaks is None and SPLITS == 1:
            count = tl.maximum(count, 1)  # no change, but a path around the loop can make ptxas serialise its products
        for i in tl.range(0, 1 if SINGLE else count, num_stages=STAGES):
            block = first + i if EDGE else clear_first + i
            if EDGE and CLEAR:
                block += tl.where(block < clear_first, 0, clear)
            start = block * BN
            n = start + tl.arange(0, BN)
            k_hi, k_lo, k_scale = head_operand(
                k + k_at, k_scales, start, N, kr * UNIT, kc, BN, D, D0, D1, EDGE and RAGGED, SCALED, LOW, AHEAD,
                centres, False,
            )  # fmt: skip
            v_hi, v_lo, v_scale = head_operand(
                v + v_at, v_scales, start, N, vr * UNIT, vc, BN, E, E0, E1, EDGE and RAGGED, SCALED, LOW, AHEAD,
                None, True,
            )  # fmt: skip
            scores = head_scores(q_hi, q_lo, k_hi, k_lo, LOW and SCALED)
            if SCALED:
                scores *= k_scale[None, :] * q_scale[:, None]
            if not LATE:
                # The zero ends the product here. Fused into the subtraction below, it would not cancel its maximum.
                # It also keeps the NaN of a doubted score, which a comparison among the steps would drop.
                zero = scores * 0.0 if SCALED and STEPS else 0.0
                scores *= SCALE
                scores = epilogue(scores, epilogue_args, batch, m[:, None], n[None, :], B0 * B1 * B2, M, N) + zero
            if EDGE:
                partly = True if CLEAR or spans is None else (block < open_first) | (block >= open_end)
                scores = edge_scores(
                    scores, mask, bias, row, m, start, N, mr, mc, mw, aw, partly,
                    FORM, CAUSAL, RAGGED, MASK, FILL / SCALE if LATE else FILL, KEEP, MASK_ROWS,
                )  # fmt: skip
            decay = tl.full((BM,), 1.0, tl.float32)
            if FORM == "relu":
                scores = tl.maximum(scores, 0.0, tl.PropagateNan.ALL)
            elif FORM != "linear":
                higher = tl.maximum(top, tl.max(scores, 1))
                decay, top = tl.exp2((top - finite_top(higher)) * rate), higher
                powers = (scores - finite_top(top)[:, None]) * rate
                # Lifting all the weights keeps the low parts of small ones within float16's range.
                scores = tl.exp2(powers + 14.0 if lifted else powers)
                weight = weight * decay + tl.sum(scores, 1)
            total, largest = add_values(total, decay, scores, v_hi, v_lo, v_scale, SCALED, LOW)
            if SCALED and BM > 16 and not SINGLE:  # no change, but Triton then holds it like the sums, in few registers
                margin = tl.minimum(margin, largest + 1.0)
            reach = largest[:, None] if SINGLE else reach * decay[:, None] + largest[:, None]

    r = tl.arange(0, BM)
    if SPLITS > 1:
        out += ((batch.to(tl.int64) * M + row) * SPLITS + split) * (E + 4)
        store_head(out, total, M - row, SPLITS * (E + 4), 1, E)
        tl.store(out + r * SPLITS * (E + 4) + E, top * SCALE if LATE else top, r < M - row)
        tl.store(out + r * SPLITS * (E + 4) + E + 1, weight, r < M - row)
        tl.store(out + r * SPLITS * (E + 4) + E + 2, tl.sum(reach, 1), r < M - row)
        tl.store(out + r * SPLITS * (E + 4) + E + 3, margin, r < M - row)
    else:
        if margins is not None:
            margin = result_margins(total, tl.sum(reach, 1), margin, N, E, SCALED, LOW)
            tl.store(margins + batch.to(tl.int64) * M + row + r, margin, r < M - row)
        if FORM != "relu" and FORM != "linear":
            inverse = inverse_sum(weight, FORM)[:, None]
            if sinks is not None:
                sink = tl.load(sinks + (b0 * t0 + b1 * t1 + b2 * t2) + m * tr)
                inverse = beside_sink(weight, top * SCALE if LATE else top, sink, 2.0**14 if lifted else 1.0)[:, None]
            total = (total[0] * inverse, total[1] * inverse) if E1 > 0 else (total[0] * inverse,)
        out += (b0 * o0 + b1 * o1 + b2 * o2 + row.to(tl.int64) * om) * UNIT
        store_head(out, total, rows, om * UNIT, oc, E)


@triton.jit
def join_splits(
    parts, out, margins, sinks, t0, t1, t2, tr, M, N, B1, B2, o0, o1, o2, om, oc, E: tl.constexpr, WIDTH: tl.constexpr,
    FORM: tl.constexpr, SCALED: tl.constexpr, LOW: tl.constexpr, LIFT: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row, e = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    parts += (row * SPLITS + tl.arange(0, SPLITS)) * (E + 4)
    tops = tl.load(parts + E)
    decay = tl.exp2((tops - finite_top(tl.max(tops))) * 1.4426950408889634)
    total = tl.sum(tl.load(parts[:, None] + e, e < E, 0.0) * decay[:, None], 0, keep_dims=True)
    if margins is not None:
        reach = tl.sum(tl.load(parts + E + 2) * decay, 0, keep_dims=True)
        margin = tl.min(tl.load(parts + E + 3), 0, keep_dims=True)
        tl.store(margins + row + tl.arange(0, 1), result_margins((total,), reach, margin, N, E, SCALED, LOW))
    batch = row // M
    out += batch // B2 // B1 * o0 + batch // B2 % B1 * o1 + batch % B2 * o2 + row % M * om
    weight = tl.sum(tl.load(parts + E + 1) * decay)
    inverse = inverse_sum(weight, FORM)
    if sinks is not None:
        sink = tl.load(sinks + (batch // B2 // B1 * t0 + batch // B2 % B1 * t1 + batch % B2 * t2 + row % M * tr))
        inverse = beside_sink(weight, tl.max(tops), sink, LIFT)
    tl.store(out + e * oc, total * inverse, e < E)


def by_heads(x, axes):
    """A view of a batch of matrices, or of what broadcasts to one, with these three batch axes."""
    return x.reshape(*axes, *(1, 1, *x.shape)[-2:])


def aligned(x, n):
    """A contiguous mask whose rows are padded to a multiple of 16 keys, so that the kernel loads it in vectors."""
    x = x.expand(-1, -1, -1, -1, n)
    return (
        x if isinstance(n, int) and n % 16 == 0 else torch.constant_pad_nd(x, (0, (n + 15) // 16 * 16 - n))
    ).contiguous()


def attend(
    q, k, v, axes, heads, order, dtype, epilogue_args, mask=None, spans=None, bias=None, given=None, sinks=None, *,
    FORM, SCALE, SCALED, LOW, CAUSAL=False, MASK="", FILL=0.0, KEEP=True, SKIP=False, GAIN=0.0, GAP=0.0, LATE=False,
    STEPS=False, PACK=False, AHEAD=False, SPLITS=1, CENTRE=False, TOGETHER=1, BRANCH=False, BM, BN, WARPS, STAGES,
):  # fmt: skip
    """`q` expands to the batch `axes`. The result is [-1, *heads, M, E], with its dimensions in memory in `order`.

    The mask may be bits, and it and the contiguous `bias` may have longer rows than N. A `given` result is repaired.
    With BRANCH, one pass takes all blocks, and branches around the bits.
    """
    (b0, b1, b2, m, d), (n, e) = q.expand(*axes, -1, -1).shape, v.shape[3:]
    q, k, v = unexpanded(q), unexpanded(k), unexpanded(v)
    sizes = (b0 * b1 * b2 // math.prod(heads), *heads, m, e)[-len(order) :]
    out = q.new_empty([sizes[i] for i in order], dtype=dtype) if given is None else given
    result = out.permute([order.index(i) for i in range(len(order))]) if given is None else given
    target = result.view(b0, b1, b2, m, e)
    packed = mask is not None and mask.dtype == torch.int32
    if PACK:  # single queries that share their keys become the rows of one block
        q, target, mask, sinks = (x if x is None else x.transpose(2, 3) for x in (q, target, mask, sinks))
        b2, m = m, b2
    # Inductor copies a computed operand for each argument that takes it, so an unused argument is None.
    peaks = key_peaks(k, v, GAP != 0) if SKIP else None
    centres = centre_of(k).expand(*(k.shape[:3] if AHEAD else (b0, b1, b2)), 1, d).contiguous() if CENTRE else None
    keys, k_scales = halved(k, centres, LOW, BN, False) if AHEAD else (k, None)
    values, v_scales = halved(v, None, LOW, BN, True) if AHEAD else (v, None)
    steps, unit = steps_in_units(q, keys, values, target)
    mask_steps, bias_steps, span_steps, peak_steps = (
        [0] * count if x is None else head_steps(x, count)
        for x, count in ((mask.mT if packed else mask, 5), (bias, 3), (spans, 3), (peaks, 3))
    )
    mask_width = n if mask is None or packed or mask.shape[4] == 1 else mask.shape[4]
    mask_steps += [mask_width, *bias_steps, 0 if bias is None else bias.shape[4]]
    sinking = [None] * 5 if sinks is None else [sinks, *head_steps(sinks, 4)]
    rows, widths = math.prod((b0, b1, b2, m)), (*head_widths(d), *head_widths(e))
    parts = q.new_empty((rows, SPLITS, e + 4), dtype=torch.float32) if SPLITS > 1 else out
    margins = q.new_empty(rows, dtype=torch.float32) if SCALED or (LOW and q.dtype == torch.float16) else None
    masking = (MASK, FILL, KEEP, mask is not None and bool(mask.shape[4 if packed else 3] > 1))
    varies = not isinstance(n, int)  # across a range of sizes, which the kernel's constants must all suit
    ragged = varies or n % BN != 0
    single = not varies and n <= BN and SCALED and spans is None and SPLITS == 1
    # A second pass costs registers and a second start of the pipeline. Short rows do not repay that.
    long_rows = mask is None and (CAUSAL or ragged) and (varies or n > 4 * BN * SPLITS)
    clear = long_rows if spans is None else not (packed and BRANCH)
    flash_attention[(b0 * b1 * b2 * triton.cdiv(m, BM) * SPLITS,)](
        q, keys, values, parts, mask, bias, spans, peaks, None if AHEAD else centres, k_scales, v_scales, margins,
        *sinking, *epilogue_args, m, n, b0, b1, b2, *steps, *mask_steps, *span_steps, *peak_steps,
        unit, *widths, FORM, SCALE, CAUSAL, SCALED, LOW, *masking, GAIN, GAP, given is not None, TOGETHER, clear,
        ragged, single, LATE, STEPS, AHEAD, SPLITS, BM, BN, STAGES, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    if SPLITS > 1:
        join_splits[(rows,)](
            parts, out, margins, *sinking, m, n, b1, b2, *head_steps(target), e, triton.next_power_of_2(e), FORM,
            SCALED, LOW, 2.0**14 if LOW and not SCALED and q.dtype == torch.float16 else 1.0, SPLITS,
        )  # fmt: skip
    if margins is not None:
        tiles, (steps, unit) = b0 * b1 * b2 * triton.cdiv(m, 128), steps_in_units(q, k, v, target)
        attend_exactly[(min(tiles, 256) if isinstance(tiles, int) else 256,)](
            q, k, v, out, mask, bias, margins, *sinking, *epilogue_args, m, n, b0, b1, b2, *steps, *mask_steps,
            unit, *widths, FORM, SCALE, CAUSAL, *masking, 64 if max(d, e) <= 96 else 32 if max(d, e) <= 128 else 16,
            num_warps=8, num_stages=1,
        )  # fmt: skip
    return result
