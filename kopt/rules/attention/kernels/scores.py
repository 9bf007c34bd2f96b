"""What attention does to a block of scores before it weighs the values: the mask, and the edges of a softmax."""

import triton
import triton.language as tl


@triton.jit
def score_terms(x, rows, start, width, column_step, BN: tl.constexpr, RAGGED: tl.constexpr):
    """A block of a mask or a bias. `rows` holds their offsets, and is 0 if all rows are alike."""
    n = tl.arange(0, BN)[None, :]
    at = x + tl.cast(start, tl.int64) * column_step + (rows + n * column_step)
    return tl.load(at, start + n < width, 0) if RAGGED else tl.load(at)


@triton.jit
def mask_words(bits, rows, start, word_step, wanted, BN: tl.constexpr):
    """For each 32 keys of a block, a word for each row. Nothing is read unless it is `wanted`."""
    words = ()
    for i in tl.static_range((BN + 31) // 32):
        words = words + (tl.load(bits + ((start // 32 + i) * word_step + rows), wanted),)
    return words


@triton.jit
def unpacked(words, start, BN: tl.constexpr):
    n, word = tl.arange(0, BN)[None, :], words[0][:, None]
    for i in tl.static_range(1, len(words)):
        word = tl.where(n < 32 * i, word, words[i][:, None])
    if BN < 32:
        word = word >> start % 32
    # In a tensor core's result, `n & 6` is the same for all of a thread's keys. So each key's test is of a constant.
    return (word >> (n & 6)) & (1 << (n & 25))


@triton.jit
def masked(scores, values, MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr, bias=None):
    """Flags keep the `bias` from the scores that they hide."""
    shown = scores if bias is None else scores + bias.to(tl.float32)
    if MASK == "bias":
        scores = shown + values.to(tl.float32)
    elif MASK == "hide":
        scores = tl.where((values != 0) == KEEP, shown, float("-inf"))
    elif MASK == "add -inf":
        scores = tl.where((values != 0) == KEEP, shown, scores - float("inf"))
    elif MASK == "add":
        scores = tl.where((values != 0) == KEEP, shown, scores + FILL)
    else:
        scores = tl.where((values != 0) == KEEP, shown, FILL)
    return scores


@triton.jit
def within_keys(scores, m, start, N, FORM: tl.constexpr, CAUSAL: tl.constexpr, RAGGED: tl.constexpr):
    if CAUSAL or RAGGED:
        n = tl.arange(0, scores.shape[1])[None, :]
        last = tl.minimum(m, N - 1)[:, None] if CAUSAL else N - 1
        seen = (n & -7) <= last - start - (n & 6)  # in two parts, as in `unpacked`
        scores = tl.where(seen, scores, 0.0 if FORM == "linear" else float("-inf"))
    return scores


@triton.jit
def edge_scores(
    scores, mask, bias, row, m, start, N, mr, mc, mask_width, bias_width, partly, FORM: tl.constexpr,
    CAUSAL: tl.constexpr, RAGGED: tl.constexpr, MASK: tl.constexpr, FILL: tl.constexpr, KEEP: tl.constexpr,
    MASK_ROWS: tl.constexpr,
):  # fmt: skip
    """Masked scores of the queries `m` and the keys from `start`. `mask` and `bias` point at the query `row`.

    Bits count only if the block is `partly` hidden.
    """
    BN: tl.constexpr = scores.shape[1]
    terms = None
    if bias is not None:
        terms = score_terms(bias, (m - row)[:, None] * bias_width, start, bias_width, 1, BN, RAGGED)
    if MASK == "":
        scores = within_keys(scores, m, start, N, FORM, CAUSAL, RAGGED)
    elif mask.dtype.element_ty == tl.int32:
        words = mask_words(mask, (m - row) * mr, start, mc, partly, BN)
        if partly:
            scores = masked(scores, unpacked(words, start, BN), MASK, FILL, True, terms)
            scores = within_keys(scores, m, start, N, FORM, CAUSAL, RAGGED)
    else:
        values = score_terms(mask, (m - row)[:, None] * mr if MASK_ROWS else 0, start, mask_width, mc, BN, RAGGED)
        scores = masked(scores, values, MASK, FILL, KEEP, terms)
        scores = within_keys(scores, m, start, N, FORM, CAUSAL, RAGGED)
    return scores


@triton.jit
def finite_top(top):
    """-inf minus -inf would be NaN in a row that has met no key so far."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def inverse_sum(total, FORM: tl.constexpr):
    """A row with no keys gives zeros in a safe softmax, and otherwise NaN."""
    return 1.0 / (tl.where(total == 0, 1.0, total) if FORM == "safe softmax" else total)


@triton.jit
def beside_sink(total, top, sink, LIFT: tl.constexpr):
    """As `inverse_sum`, with one more score. `total` adds up the exponentials of the others less `top`, times LIFT."""
    top, sink = top.to(total.dtype), sink.to(total.dtype)
    higher = finite_top(tl.maximum(top, sink))
    decay = tl.exp(top - higher)
    return decay / (total * decay + LIFT * tl.exp(sink - higher))
