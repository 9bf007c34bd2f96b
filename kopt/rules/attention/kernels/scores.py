"""What attention does to a block of scores before it weighs the values: the mask, and the edges of a softmax."""

import triton
import triton.language as tl


@triton.jit
def masked(scores, values, MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr):
    if MASK == "bias":
        scores += values.to(tl.float32)
    elif MASK == "hide":
        scores = tl.where((values != 0) == KEEP, scores, float("-inf"))
    elif MASK == "add -inf":
        scores = tl.where((values != 0) == KEEP, scores, scores - float("inf"))
    elif MASK == "add":
        scores = tl.where((values != 0) == KEEP, scores, scores + FILL)
    else:
        scores = tl.where((values != 0) == KEEP, scores, FILL)
    return scores


@triton.jit
def edge_scores(
    scores, mask, row, m, start, N, mr, mc, FORM: tl.constexpr, CAUSAL: tl.constexpr, RAGGED: tl.constexpr,
    MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr, MASK_ROWS: tl.constexpr,
):  # fmt: skip
    """Masked scores of the queries `m` and the keys from `start`. `mask` points at the query `row`."""
    n = start + tl.arange(0, scores.shape[1])
    if MASK != "":
        offsets = tl.arange(0, scores.shape[1])[None, :] * mc
        at = mask + tl.cast(start, tl.int64) * mc + (offsets + (m - row)[:, None] * mr if MASK_ROWS else offsets)
        scores = masked(scores, tl.load(at, n[None, :] < N, 0) if RAGGED else tl.load(at), MASK, FILL, KEEP)
    if CAUSAL or RAGGED:
        seen = n[None, :] <= tl.minimum(m, N - 1)[:, None] if CAUSAL else n[None, :] < N
        scores = tl.where(seen, scores, 0.0 if FORM == "linear" else float("-inf"))
    return scores


@triton.jit
def finite_top(top):
    """-inf minus -inf would be NaN in a row that has met no key so far."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def inverse_sum(total, FORM: tl.constexpr):
    """A row with no keys gives zeros in a safe softmax, and otherwise NaN."""
    return 1.0 / (tl.where(total == 0, 1.0, total) if FORM == "safe softmax" else total)
