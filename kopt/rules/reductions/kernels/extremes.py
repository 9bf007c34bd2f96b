"""The largest or smallest element of x[outer, R, INNER] along R, and its index, where lanes are contiguous.

Each thread walks its own lanes in order, with UNROLL loads in flight, so threads exchange nothing. It is exact. As in
torch, a NaN beats every number, and the first of equal elements wins.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import prologue
from kopt.rules.reductions.kernels.lanes import lane_blocks, lanes_of


@triton.jit
def extreme_columns(
    x, values, indices, outer, prologue_args,
    R: tl.constexpr, INNER: tl.constexpr, XO: tl.constexpr, XR: tl.constexpr, XI: tl.constexpr,
    LARGEST: tl.constexpr, INDEX: tl.constexpr, LANES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    o, i, live = lanes_of(tl.program_id(0), outer, INNER, LANES)
    x += o * XO + i * XI
    best = tl.full((LANES, 1), float("-inf") if LARGEST else float("inf"), tl.float32)
    found = tl.zeros((LANES, 1), tl.int32)
    for start in range(0, R, UNROLL):
        for step in tl.static_range(UNROLL):
            # Past the end, the last element is read again, which changes nothing.
            r = start + step if R % UNROLL == 0 else tl.minimum(start + step, R - 1)
            value = tl.load(x + tl.cast(r, tl.int64) * XR, live).to(tl.float32)
            value = prologue(value, prologue_args, o, r, i, outer, R, INNER)
            if INDEX:
                stays = (value <= best if LARGEST else value >= best) | (best != best)
                best, found = tl.where(stays, best, value), tl.where(stays, found, r)
            elif LARGEST:
                best = tl.maximum(best, value, tl.PropagateNan.ALL)
            else:
                best = tl.minimum(best, value, tl.PropagateNan.ALL)
    tl.store(values + o * INNER + i, best, live)
    if INDEX:
        tl.store(indices + o * INNER + i, found, live)


def extremes(x, dtype, largest, index, prologue_args, *, LANES, UNROLL, WARPS):
    values = x.new_empty((x.shape[0], x.shape[2]), dtype=dtype)
    indices = torch.empty_like(values, dtype=torch.int64) if index else x
    extreme_columns[(lane_blocks(x, LANES),)](
        x, values, indices, x.shape[0], *prologue_args, *x.shape[1:], *x.stride(), largest, index, LANES, UNROLL,
        num_warps=WARPS,
    )  # fmt: skip
    return values, indices
