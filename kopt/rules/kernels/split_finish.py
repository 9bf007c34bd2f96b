"""What follows a float32 product's tile: out[B, M, N] = ending(epilogue(alpha * tile + beta * bias)).

A triangle is `triu` or `tril`. A reduction leaves one value for each row of a tile, in out[B, M, tiles across], and the
caller reduces those. With K shared out in parts, there is neither epilogue nor ending: out is [B, parts, M, N], and the
parts are then added in a fixed order.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue

ENDINGS = {"": 0, "triu": 1, "tril": -1, "sum": 2, "max": 3, "min": 4, "logsumexp": 5}


@triton.jit
def k_range(part, top, left, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr,
            ENDING: tl.constexpr, DIAGONAL: tl.constexpr):  # fmt: skip
    """The steps of K that a program takes: none where a triangle discards its whole tile."""
    start, stop = 0, K
    if PARTS > 1:
        length = tl.cdiv(K, PARTS * BK) * BK
        start, stop = part * length, tl.minimum(part * length + length, K)
    elif ENDING == 1:
        stop = tl.where(left + BN - 1 - top < DIAGONAL, 0, K)
    elif ENDING == -1:
        stop = tl.where(left - (top + BM - 1) > DIAGONAL, 0, K)
    return start, stop


@triton.jit
def reduce_rows(x, inside, ENDING: tl.constexpr):
    if ENDING == 2:
        result = tl.sum(tl.where(inside, x, 0.0), 1)
    else:
        x = tl.where(inside, -x if ENDING == 4 else x, float("-inf"))
        peak = tl.max(x, 1)
        if ENDING == 5:
            peak = tl.where(tl.abs(peak) < float("inf"), peak, 0.0)
            result = tl.log(tl.sum(tl.exp(x - peak[:, None]), 1)) + peak
        else:
            peak += tl.sum(tl.where(x == x, 0.0, x), 1)  # tl.max drops a NaN
            result = -peak if ENDING == 4 else peak
    return result


@triton.jit
def finish(
    total, bias, out, epilogue_args, slab, top, left, B, M, N, PARTS: tl.constexpr,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_B: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    ENDING: tl.constexpr, DIAGONAL: tl.constexpr,
):  # fmt: skip
    """`slab` counts the parts of all batches."""
    batch = slab // PARTS
    rows = top + tl.arange(0, total.shape[0])
    m, n = rows[:, None], (left + tl.arange(0, total.shape[1]))[None, :]
    if ALPHA != 1:
        total *= ALPHA
    if BETA != 0:
        at, wanted = bias + batch.to(tl.int64) * BIAS_B + n.to(tl.int64) * BIAS_N, n < N
        if BIAS_M != 0:
            at, wanted = at + m.to(tl.int64) * BIAS_M, wanted & (m < M)
        if PARTS > 1:
            total += BETA * tl.load(at, wanted & (slab % PARTS == 0), 0.0)
        else:
            total += BETA * tl.load(at, wanted)
    total = epilogue(total, epilogue_args, batch, m, n, B, M, N)
    if ENDING > 1:
        at = out + (slab * M + rows).to(tl.int64) * tl.cdiv(N, total.shape[1]) + left // total.shape[1]
        tl.store(at, reduce_rows(total, n < N, ENDING), rows < M)
    else:
        if ENDING != 0:
            total = tl.where(ENDING * (n - m) >= ENDING * DIAGONAL, total, 0.0)
        tl.store(out + (slab * M + m).to(tl.int64) * N + n, total, (m < M) & (n < N))


def finishing(like, shape, parts, bn, bias=None, alpha=1.0, beta=0.0, ending="", diagonal=0, dtype=None):
    """The bias, an empty result, and the constants of `finish`."""
    batch, m, n = shape
    width = triton.cdiv(n, bn) if ENDINGS[ending] > 1 else n
    out = like.new_empty((batch, parts, m, width), dtype=dtype)
    steps = (0, 0, 0) if bias is None else bias.expand(shape).stride()
    steps = [step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)]
    return like if bias is None else bias, out, (parts, alpha, beta, *steps, ENDINGS[ending], diagonal)


def add_parts(out):
    return out.sum(1) if out.shape[1] > 1 else out.squeeze(1)
