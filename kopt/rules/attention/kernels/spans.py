"""What a mask [B0, B1, B2, M, N] holds, found from its values in one pass.

Each 32 rows get a span: (first, end, clear first, clear end, expected). The mask hides the keys outside the first range
from all of them, and leaves the scores in the second as they are. The ranges count words of 32 keys. A finite mask
hides nothing from a row that has no other keys. `expected` is set if the rows are as EXPECT says: "causal" or "open".

Flags are also packed into bits [B0, B1, B2, words, M], which are set for the keys that a row sees.
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.attention.kernels.heads import head_steps


@triton.jit
def survey_mask(
    mask, bits, spans, M, N, groups, words, B1, B2, m0, m1, m2, mr, mc, KEEP: tl.constexpr, FINITE: tl.constexpr,
    DEEP: tl.constexpr, EXPECT: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """A bias hides a key from DEEP down, if its row has a key above DEEP / 8."""
    batch, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    m, bit = tl.minimum(group * 32 + tl.arange(0, 32), M - 1), tl.arange(0, 32)[None, None, :]
    mask += batch // B2 // B1 * m0 + batch // B2 % B1 * m1 + batch % B2 * m2 + m.to(tl.int64)[:, None, None] * mr
    words = tl.cast(words, tl.int32)
    first, end, clear_first, clear_end, expected = words, 0, words, words, 1
    highest = tl.full((32,), float("-inf"), tl.float32)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)
        n = word[None, :, None] * 32 + bit
        values = tl.load(mask + n.to(tl.int64) * mc, n < N, 0)
        if bits is not None:
            clear = ((values != 0) == KEEP) & (n < N)
            hidden = ~clear
            packed = tl.sum(tl.where(clear, 1 << bit, 0), 2)
            tl.store(bits + (batch * words + word[None, :]) * M + m[:, None], packed, word[None, :] < words)
            high, whole = tl.where(packed != 0, 0.0, DEEP if FINITE else float("-inf")), packed == -1
        else:
            values = tl.where(n < N, values.to(tl.float32), float("-inf"))
            clear, hidden = values == 0, values <= DEEP
            high, whole = tl.max(tl.where(values == values, values, 0.0), 2), tl.min(clear.to(tl.int32), 2) > 0
        if EXPECT != "":
            seen = (n < N) & (n <= m[:, None, None]) if EXPECT == "causal" else n < N
            expected = tl.minimum(expected, tl.min(tl.where(seen, clear, hidden).to(tl.int32)))
        highest = tl.maximum(highest, tl.max(high, 1))
        needed, is_clear = tl.max(high, 0) > DEEP, tl.min(whole.to(tl.int32), 0) > 0
        first = tl.minimum(first, tl.min(tl.where(needed, word, words)))
        end = tl.maximum(end, tl.max(tl.where(needed, word + 1, 0)))
        clear_first = tl.minimum(clear_first, tl.min(tl.where(is_clear, word, words)))
        clear_end = tl.minimum(clear_end, tl.min(tl.where(is_clear | (word < clear_first), words, word)))
    needs_all = tl.max(((highest <= DEEP / 8) & (highest > float("-inf"))).to(tl.int32)) > 0
    spans += (batch * (groups + 1) + group) * 5
    tl.store(spans, tl.where(needs_all, 0, first))
    tl.store(spans + 1, tl.where(needs_all, words, end))
    tl.store(spans + 2, clear_first)
    tl.store(spans + 3, clear_end)
    tl.store(spans + 4, expected)


@triton.jit
def block_span(spans, row, M, BM: tl.constexpr, BN: tl.constexpr, MASK_ROWS: tl.constexpr):
    """The span of BM rows, in blocks of BN keys. Every thread reads it all, so none waits for another."""
    for i in tl.static_range((BM + 31) // 32 if MASK_ROWS else 1):
        at = spans + tl.minimum(row + 32 * i, M - 1) // 32 * 5 if MASK_ROWS else spans
        own = (tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))
        if i == 0:
            first, end, clear_first, clear_end, expected = own
        else:
            first, end, expected = tl.minimum(first, own[0]), tl.maximum(end, own[1]), expected & own[4]
            clear_first, clear_end = tl.maximum(clear_first, own[2]), tl.minimum(clear_end, own[3])
    return first * 32 // BN, tl.cdiv(end * 32, BN), tl.cdiv(clear_first * 32, BN), clear_end * 32 // BN, expected


def surveyed(mask, n, bits, keep, finite, deep, expect):
    (*batch, m, _), words = mask.shape, (n + 127) // 128 * 4
    groups = (m + 31) // 32
    bits = mask.new_empty((*batch, words, m), dtype=torch.int32) if bits else None
    spans = mask.new_empty((*batch, groups + 1, 5), dtype=torch.int32)  # or a trace would assume whether it is 1
    survey_mask[(math.prod(batch) * groups,)](
        mask,
        bits,
        spans,
        m,
        n,
        groups,
        words,
        *batch[1:],
        *head_steps(mask),
        keep,
        finite,
        deep,
        expect,
        8,
        num_warps=8,
    )
    return bits, spans


def spans_of_flags(flags, n, keep, finite, expect=""):
    """The bits and the spans of flags that show a key where they equal `keep`."""
    return surveyed(flags, n, True, keep, finite, -1.0, expect)


def spans_of_bias(bias, n, deep, expect=""):
    return surveyed(bias, n, False, True, True, deep, expect)[1]
