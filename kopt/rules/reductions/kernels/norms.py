"""Reduces x[outer, R, INNER] along R, and applies the result to the same elements: norms and softmax.

A row that fits one block is read once. A longer one is cut into chunks, and each chunk's two statistics are posted on a
board as one 64-bit word. With two launches, the first posts and the second applies. In a relay, one launch does both:
a program posts its own chunk, and applies the chunk `lag` programs back, which is meant to be still in L2. No program
waits for another: it reads the board once, and works out for itself any statistics that are not there yet.

Sums are float32 trees in a fixed order. A variance is taken about each chunk's own mean, and a softmax about each
chunk's own maximum, so a shift of the input costs no more than its rounding.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue
from kopt.rules.reductions.kernels.lanes import lane_blocks, lanes_of


@triton.jit
def total_of(value, inside):
    return tl.sum(tl.where(inside, value, 0.0), 1, keep_dims=True)


@triton.jit
def peak_of(value, inside):
    return tl.max(tl.where(inside, value, float("-inf")), 1, keep_dims=True)


@triton.jit
def below(value, peak):
    """A chunk that is all -inf must add nothing, and not NaN."""
    return value - tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def summarise(value, inside, count, KIND: tl.constexpr):
    if KIND == "standard":
        rough = total_of(value, inside) / count
        rest = total_of(value - rough, inside) / count
        first = rough + rest
        second = total_of((value - first) * (value - first), inside)
        # Subtracting a mean that is small beside the values rounds them all one way, so `rest` would then be a bias.
        first = tl.where(rough * rough * count > second, first, rough)
    elif KIND == "softmax" or KIND == "log_softmax":
        first = peak_of(value, inside)
        second = total_of(tl.exp(below(value, first)), inside)
    else:
        first = total_of(tl.abs(value) if KIND == "l1" else value * value if KIND == "l2" else value, inside)
        second = first
    return first, second


@triton.jit
def chunk_word(
    x, block, chunk, outer, prologue_args, R: tl.constexpr, INNER: tl.constexpr, XO: tl.constexpr, XR: tl.constexpr,
    XI: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, EVICTION: tl.constexpr,
):  # fmt: skip
    """A chunk's statistics. Zero means "not posted", so a true zero becomes -0.0."""
    o, i, _ = lanes_of(block, outer, INNER, 1)
    r = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + o * XO + i * XI + r.to(tl.int64) * XR, r < R, eviction_policy=EVICTION).to(tl.float32)
    value = prologue(value, prologue_args, o, r, i, outer, R, INNER)
    first, second = summarise(value, r < R, tl.minimum(R - chunk * BLOCK, BLOCK).to(tl.float32), KIND)
    low, high = tl.reshape(first, ()), tl.reshape(second, ())
    word = low.to(tl.uint32, bitcast=True).to(tl.int64) | (high.to(tl.int32, bitcast=True).to(tl.int64) << 32)
    return tl.where(word == 0, word + 2147483648, word)


@triton.jit
def merged(words, chunk, R: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr):
    """A row's statistics from its chunks'.

    They come back as scalars: blocks would bring their layout, and the row would pass through shared memory to match.
    """
    used = chunk < (R + BLOCK - 1) // BLOCK
    firsts = words.to(tl.int32).to(tl.float32, bitcast=True)
    seconds = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    if KIND == "standard":
        counts = tl.where(used, tl.minimum(R - chunk * BLOCK, BLOCK), 0).to(tl.float32)
        first = (tl.sum(firsts.to(tl.float64) * counts) / R).to(tl.float32)
        second = tl.sum(seconds + counts * (firsts - first) * (firsts - first))
    elif KIND == "softmax" or KIND == "log_softmax":
        firsts = tl.where(used, firsts, float("-inf"))
        first = tl.max(firsts)
        second = tl.sum(seconds * tl.exp(below(firsts, first)))
    else:
        first = tl.sum(firsts)
        second = first
    return first, second


@triton.jit
def by_channel(table, o, start, R: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    """A weight or bias. Rows take turns among GROUPS parts of it, and SPAN elements in a row share one value."""
    table += o % GROUPS * (R // SPAN)
    r = start + tl.arange(0, BLOCK)[None, :]
    if SPAN >= BLOCK:
        channel = start // SPAN
        here, beyond = tl.load(table + channel), tl.load(table + tl.minimum(channel + 1, R // SPAN - 1))
        value = here if SPAN % BLOCK == 0 else tl.where(r < (channel + 1) * SPAN, here, beyond)
    else:
        value = tl.load(table + r // SPAN, r < R)
    return value.to(tl.float32)


@triton.jit
def chunk_of(piece, blocks, CHUNKS: tl.constexpr, ACROSS: tl.constexpr):
    """A piece's block of lanes and its chunk. ACROSS takes one chunk of every row in turn, to share their weights."""
    if ACROSS:
        block, chunk = piece % blocks, piece // blocks
    else:
        block, chunk = piece // CHUNKS, piece % CHUNKS
    return block, chunk


@triton.jit
def normalise_rows(
    x, out, board, weight, bias, outer, blocks, lag, prologue_args, epilogue_args,
    R: tl.constexpr, INNER: tl.constexpr, XO: tl.constexpr, XR: tl.constexpr, XI: tl.constexpr,
    YO: tl.constexpr, YR: tl.constexpr, YI: tl.constexpr,
    KIND: tl.constexpr, EPS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr,
    WEIGHT: tl.constexpr, BIAS: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr, STAGE: tl.constexpr,
):  # fmt: skip
    """STAGE is `whole`, `post`, `apply` or `relay`. Only `whole` takes more than one lane."""
    chunks: tl.constexpr = (R + BLOCK - 1) // BLOCK
    across: tl.constexpr = STAGE == "apply" and SPAN == 1 and (WEIGHT or BIAS)
    pieces = blocks * chunks
    piece = tl.program_id(0)
    if STAGE == "post" or STAGE == "relay":  # noqa: SIM102 (one test is static, the other is not)
        if piece < pieces:
            word = chunk_word(
                x, piece // chunks, piece % chunks, outer, prologue_args, R, INNER, XO, XR, XI, KIND, BLOCK,
                "evict_last" if STAGE == "relay" else "",
            )  # fmt: skip
            tl.atomic_xchg(board + piece, word, sem="relaxed")
    if STAGE != "post":
        # The second of two launches starts with what the first read last.
        piece = pieces - 1 - piece if STAGE == "apply" else piece - lag
        if (piece >= 0) & (piece < pieces):
            block, chunk = chunk_of(piece, blocks, chunks, across)
            if STAGE != "whole":
                # SLOTS is at least the threads, so each word has one reader, and all agree on which are missing.
                slot = tl.arange(0, SLOTS)
                words = tl.load(board + block * chunks + slot, slot < chunks, 0, volatile=STAGE == "relay")
            if STAGE == "relay":
                for _ in range(tl.sum(((words == 0) & (slot < chunks)).to(tl.int32))):
                    late = tl.min(tl.where(words == 0, slot, chunks - 1))
                    own = chunk_word(x, block, late, outer, prologue_args, R, INNER, XO, XR, XI, KIND, BLOCK, "")
                    words = tl.where(slot == late, own, words)
            o, i, live = lanes_of(block, outer, INNER, LANES)
            r = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
            inside = live & (r < R)
            at = x + o * XO + i * XI + r.to(tl.int64) * XR
            given = tl.load(at, inside, eviction_policy="evict_first" if STAGE == "relay" else "").to(tl.float32)
            value = prologue(given, prologue_args, o, r, i, outer, R, INNER)
            if STAGE == "whole":
                first, second = summarise(value, r < R, R, KIND)
            else:
                first, second = merged(words, slot, R, BLOCK, KIND)
            if KIND == "standard":
                value = (value - first) * tl.rsqrt(second / R + EPS)
            elif KIND == "softmax":
                value = tl.exp(below(value, first)) * (1.0 / second)
            elif KIND == "log_softmax":
                value = below(value, first) - tl.log(second)
            else:
                value = first / R if KIND == "mean" else tl.sqrt_rn(first) if KIND == "l2" else first
            if WEIGHT:
                value *= by_channel(weight, o, chunk * BLOCK, R, GROUPS, SPAN, BLOCK)
            if BIAS:
                value += by_channel(bias, o, chunk * BLOCK, R, GROUPS, SPAN, BLOCK)
            value = epilogue(given, value, epilogue_args, o, r, i, outer, R, INNER)
            at = out + o * YO + i * YI + r.to(tl.int64) * YR
            tl.store(at, value, inside, eviction_policy="evict_first" if STAGE == "relay" else "")


def normalise(x, out, form, weight, bias, prologue_args, epilogue_args, *, LANES, BLOCK, WARPS, SLACK=0):
    """`form` is KIND, EPS, GROUPS and SPAN. A relay keeps SLACK chunks behind the last that it needs; 0 is no relay."""
    blocks, chunks = lane_blocks(x, LANES), triton.cdiv(x.shape[1], BLOCK)
    stages = ["whole"] if chunks == 1 else ["relay"] if SLACK else ["post", "apply"]
    lag = min(chunks + SLACK, blocks * chunks) if stages == ["relay"] else 0
    board = x if chunks == 1 else x.new_empty(blocks * chunks, dtype=torch.int64)
    board = torch.zeros_like(board) if stages == ["relay"] else board
    slots = max(triton.next_power_of_2(chunks), 32 * WARPS)
    for stage in stages:
        normalise_rows[(blocks * chunks + lag,)](
            x, x if stage == "post" else out, board, x if weight is None else weight, x if bias is None else bias,
            x.shape[0], blocks, lag, *prologue_args, *epilogue_args, *x.shape[1:], *x.stride(), *out.stride(), *form,
            weight is not None, bias is not None, LANES, BLOCK, slots, stage, num_warps=WARPS,
        )  # fmt: skip
