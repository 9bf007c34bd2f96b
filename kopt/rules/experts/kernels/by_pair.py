"""out[T, H] = epilogue(the sum of share * expert(x[T, H]) over a token's experts), in two launches.

It is for so few tokens that they seldom share an expert. The weights are [E, N, K], with K contiguous. A program of the
first launch takes a few rows for one pair of a token and an expert, and given `logits` it finds that expert itself. A
program of the second takes a few rows of all of a token's experts, so the sum needs no atomics. Sums are float32, and
the inner values and the result are rounded once.
"""

import triton
import triton.language as tl

from kopt.rules.experts.kernels.gating import expert_columns, store_inner
from kopt.rules.experts.kernels.routing import route
from kopt.rules.kernels.chained import wait_for_inputs
from kopt.rules.kernels.hooks import epilogue


@triton.jit
def pair_up(
    x, w, bias, logits, chosen, shares, inner, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    W_E: tl.constexpr, W_N: tl.constexpr, TOP: tl.constexpr, GATE: tl.constexpr, AMONG_ALL: tl.constexpr,
    SCALE: tl.constexpr, LANES: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        wait_for_inputs()
    pair, block = tl.program_id(0), tl.program_id(1)
    token, slot = pair // TOP, pair % TOP
    if logits is None:
        expert = tl.load(chosen + pair)
    else:
        expert = route(logits, chosen, shares, token, slot, block + slot == 0, E, TOP, AMONG_ALL, SCALE, LANES)
    n, exists = expert_columns(block, N, GATE, BN)
    rows, total = w + expert.to(tl.int64) * W_E + n[:, None] * W_N, tl.zeros((BN,), tl.float32)
    for start in range(0, K, BK):
        k = (start + tl.arange(0, BK))[None, :]
        tile = tl.load(rows + k, exists[:, None] & (k < K), 0.0, eviction_policy="evict_first")
        total += tl.sum(tile.to(tl.float32) * tl.load(x + token * K + k, k < K, 0.0).to(tl.float32), 1)
    if bias is not None:
        total += tl.load(bias + expert * N + n, exists, 0.0).to(tl.float32)
    store_inner(inner, total[None, :], pair, True, block, N, GATE)


@triton.jit
def pair_down(
    inner, w, bias, chosen, shares, out, epilogue_args, T, N: tl.constexpr, K: tl.constexpr, W_E: tl.constexpr,
    W_N: tl.constexpr, TOP: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    if launch_pdl:
        wait_for_inputs()
    token, n = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    sums = tl.zeros((BN, BK), tl.float32)
    for start in range(0, K, BK):
        k = (start + tl.arange(0, BK))[None, :]
        for slot in tl.static_range(TOP):
            pair = token * TOP + slot
            rows = w + tl.load(chosen + pair).to(tl.int64) * W_E + n[:, None] * W_N
            tile = tl.load(rows + k, (n < N)[:, None] & (k < K), 0.0, eviction_policy="evict_first")
            value = tl.load(inner + pair * K + k, k < K, 0.0).to(tl.float32)
            sums += tile.to(tl.float32) * (value * tl.load(shares + pair).to(tl.float32))
    total = tl.sum(sums, 1)
    if bias is not None:
        for slot in tl.static_range(TOP):
            row = tl.load(bias + tl.load(chosen + token * TOP + slot) * N + n, n < N, 0.0).to(tl.float32)
            total += row * tl.load(shares + token * TOP + slot).to(tl.float32)
    tl.store(out + token * N + n, epilogue(total, epilogue_args, token, n, T, N), n < N)


def pair_blocks(n, k, experts, values, warps):
    """BN, BK and the warps. A thread takes 8 values of a row, or the vector would pass through shared memory."""
    bk = min(triton.next_power_of_2(k), values // max(4, 2 * experts))
    return min(triton.next_power_of_2(n), values // (experts * bk)), bk, max(1, min(warps, bk // 256))


def by_pair(
    x, up, up_bias, down, down_bias, gate, chosen, shares, dtype, epilogue_args, logits=None, among_all=False,
    scale=1.0, *, VALUES, WARPS, PDL,
):  # fmt: skip
    """A program asks for VALUES weights at once. With `logits`, `chosen` and `shares` are filled on the way."""
    (tokens, top), (count, columns, hidden), (_, width, depth) = chosen.shape, up.shape, down.shape
    inner, out = x.new_empty((tokens * top, depth)), x.new_empty((tokens, width), dtype=dtype)
    bn, bk, warps = pair_blocks(columns, hidden, 1, VALUES, WARPS)
    pair_up[(tokens * top, triton.cdiv(columns, bn))](
        x, up, up_bias, logits, chosen, shares, inner, count, columns, hidden, up.stride(0), up.stride(1), top, gate,
        among_all, scale, triton.next_power_of_2(count), bn, bk, launch_pdl=bool(PDL), num_warps=warps, num_stages=1,
    )  # fmt: skip
    bn, bk, warps = pair_blocks(width, depth, triton.next_power_of_2(top), VALUES, WARPS)
    pair_down[(tokens, triton.cdiv(width, bn))](
        inner, down, down_bias, chosen, shares, out, *epilogue_args, tokens, width, depth, down.stride(0),
        down.stride(1), top, bn, bk, launch_pdl=bool(PDL), num_warps=warps, num_stages=1,
    )  # fmt: skip
    return out
