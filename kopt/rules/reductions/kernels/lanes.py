"""Blocks of x[outer, R, INNER], for kernels that work along R. A lane is one (outer, inner) pair."""

import triton
import triton.language as tl


@triton.jit
def lanes_of(block, outer, INNER: tl.constexpr, LANES: tl.constexpr):
    """A block's two indices [LANES, 1], and which lanes exist. No block wraps, so Triton sees what is contiguous."""
    lane = tl.arange(0, LANES)[:, None]
    if INNER == 1:
        o, i = block.to(tl.int64) * LANES + lane, tl.zeros((LANES, 1), tl.int64)
    else:
        across: tl.constexpr = (INNER + LANES - 1) // LANES
        o = (block // across).to(tl.int64) + tl.zeros((LANES, 1), tl.int64)
        i = (block % across).to(tl.int64) * LANES + lane
    return o, i, (o < outer) & (i < INNER)


def lane_blocks(x, lanes):
    outer, _, inner = x.shape
    return triton.cdiv(outer, lanes) if inner == 1 else outer * triton.cdiv(inner, lanes)
