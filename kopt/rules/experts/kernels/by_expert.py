"""out[T, H] = the sum of share * expert(x[T, H]) over a token's experts, reading each expert in use once.

The weights are [E, N, K], with any strides. All T tokens fit one block, so nothing is sorted: a program takes BN rows
of one expert, looks for the tokens that chose it, and ends at once if there are none. The weights are the tensor core's
tall operand. Sums are float32, the inner values are rounded once, and torch adds up each token's float32 parts.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.experts.kernels.gating import expert_columns, store_inner
from kopt.rules.kernels.chained import wait_for_inputs


@triton.jit
def expert_product(
    x, w, bias, chosen, shares, out, PAIRS, N: tl.constexpr, K: tl.constexpr, W_E: tl.constexpr, W_N: tl.constexpr,
    W_K: tl.constexpr, TOP: tl.constexpr, SLOTS: tl.constexpr, GATE: tl.constexpr, SPARSE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """The first product, from a row of `x` for each token. With `shares` it is the second, from a row for each pair."""
    if launch_pdl:
        wait_for_inputs()
    block, group = tl.program_id(0), tl.program_id(1)
    token, slot = tl.arange(0, BM), tl.arange(0, SLOTS)[None, :]
    pairs = token[:, None] * TOP + slot
    experts = tl.load(chosen + pairs, (slot < TOP) & (pairs < PAIRS), -1)
    # If SPARSE, there are programs for each pair instead, and an expert's first pair does the work of all.
    expert = tl.load(chosen + group) if SPARSE else group
    pair = tl.min(tl.where(experts == expert, pairs, PAIRS), 1)
    first, wanted = tl.min(pair), pair < PAIRS
    if first == group if SPARSE else first < PAIRS:
        n, exists = expert_columns(block, N, GATE, BN)
        rows, total = w + expert.to(tl.int64) * W_E + n[:, None] * W_N, tl.zeros((BN, BM), tl.float32)
        values = x + (token if shares is None else pair)[None, :] * K
        for start in range(0, K, BK):
            k = start + tl.arange(0, BK)
            tile = tl.load(rows + k[None, :] * W_K, exists[:, None] & (k < K)[None, :], 0.0)
            value = tl.load(values + k[:, None], wanted[None, :] & (k < K)[:, None], 0.0)
            total = tl.dot(tile, value, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + expert * N + n, exists, 0.0).to(tl.float32)[:, None]
        if shares is None:
            store_inner(out, tl.trans(total), pair[:, None], wanted[:, None], block, N, GATE)
        else:
            total *= tl.load(shares + pair, wanted, 0.0).to(tl.float32)[None, :]
            tl.store(out + pair[None, :] * N + n[:, None], total, wanted[None, :] & exists[:, None])


def by_expert(x, up, up_bias, down, down_bias, gate, chosen, shares, dtype, *, SPARSE, BM, BN, BK, WARPS, STAGES, PDL):
    """BM is at least T. SPARSE suits fewer pairs of a token and an expert than there are experts."""
    (tokens, top), (count, width, depth) = chosen.shape, down.shape
    inner, parts = x.new_empty((tokens * top, depth)), x.new_empty((tokens, top, width), dtype=torch.float32)
    products = (x, up, up_bias, None, inner, gate), (inner, down, down_bias, shares, parts, "")
    for rows, w, bias, share, out, form in products:
        expert_product[(triton.cdiv(w.shape[1], BN), tokens * top if SPARSE else count)](
            rows, w, bias, chosen, share, out, tokens * top, *w.shape[1:], *w.stride(), top,
            triton.next_power_of_2(top), form, SPARSE, BM, BN, BK, launch_pdl=bool(PDL), num_warps=WARPS,
            num_stages=STAGES,
        )  # fmt: skip
    return sum(parts.unbind(1)).to(dtype)  # Inductor fuses additions with what follows, where a reduction is a launch
