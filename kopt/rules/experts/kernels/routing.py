"""chosen[T, TOP], shares[T, TOP] = the experts with the largest logits[T, E], and their softmax.

Each logit becomes an integer key that ends in its index, so a maximum finds the next expert, and no rounding enters the
choice. As in torch's CUDA kernel, NaN is the largest, and a tie goes to the lowest index. The softmax is float32, and
runs over the chosen experts or AMONG_ALL.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def route(
    logits, chosen, shares, token, slot, stores, E: tl.constexpr, TOP: tl.constexpr, AMONG_ALL: tl.constexpr,
    SCALE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The token's expert in this slot. If `stores`, it also writes the token's rows of `chosen` and `shares`."""
    e = tl.arange(0, LANES)
    row = tl.load(logits + token * E + e, e < E, float("-inf")).to(tl.float32)
    bits = row.to(tl.int32, bitcast=True)
    keys = tl.where(row != row, 0x7FC00000, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    # As a float32, a 16-bit value leaves the last 13 bits free.
    SHIFT: tl.constexpr = 13 * (logits.dtype.element_ty == tl.float32)
    if SHIFT > 0:
        keys = keys.to(tl.int64) << SHIFT
    keys += 8191 - e
    best = tl.max(keys)
    wanted, rank = best, (keys < best).to(tl.int32)
    for i in range(1, tl.where(stores, TOP, slot + 1)):
        best = tl.max(tl.where(keys < best, keys, -0x7FFFFFFF << SHIFT))
        wanted = tl.where(slot == i, best, wanted)
        rank += (keys < best).to(tl.int32)
    if stores:
        odds = tl.exp(row - tl.max(row))
        total = tl.sum(odds if AMONG_ALL else tl.where(rank < TOP, odds, 0.0))
        tl.store(chosen + token * TOP + rank, e, rank < TOP)
        tl.store(shares + token * TOP + rank, odds / total * SCALE, rank < TOP)
    return 8191 - (wanted & 8191)


@triton.jit
def route_tokens(
    logits, chosen, shares, E: tl.constexpr, TOP: tl.constexpr, AMONG_ALL: tl.constexpr, SCALE: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    route(logits, chosen, shares, tl.program_id(0), 0, True, E, TOP, AMONG_ALL, SCALE, LANES)


def unrouted(logits, top):
    """`chosen` and `shares`, for a kernel to fill."""
    shape = (logits.shape[0], top)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def routed(logits, top, among_all, scale):
    (tokens, count), (chosen, shares) = logits.shape, unrouted(logits, top)
    lanes = triton.next_power_of_2(count)
    route_tokens[(tokens,)](logits, chosen, shares, count, top, among_all, scale, lanes, num_warps=1)
    return chosen, shares
