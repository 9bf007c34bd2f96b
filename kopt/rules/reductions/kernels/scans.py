"""Cumulative sums and products of x[outer, R, INNER] along R, from either end, in one pass.

A program scans its lanes a block at a time in float32, and carries each block's last value into the next. The error is
that of a tree within a block, and of a running total over R / BLOCK blocks.

A tree multiplies runs of neighbours, which can overflow or vanish where no prefix does, and then meet as 0 * inf. So a
program whose products were not all finite takes them again, one by one in float64.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue
from kopt.rules.reductions.kernels.lanes import lane_blocks, lanes_of


@triton.jit
def flip_runs(value, LANES: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr):
    if RUN > 1:
        value = tl.reshape(tl.flip(tl.reshape(value, (LANES, BLOCK // RUN, RUN)), 2), (LANES, BLOCK))
    return value


@triton.jit
def scan_rows(
    x, out, outer, prologue_args, epilogue_args,
    R: tl.constexpr, INNER: tl.constexpr, XO: tl.constexpr, XR: tl.constexpr, XI: tl.constexpr,
    YO: tl.constexpr, YR: tl.constexpr, YI: tl.constexpr, PRODUCT: tl.constexpr, REVERSE: tl.constexpr,
    RUN: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """In reverse, runs of RUN elements are read forwards, as one wide load, and turned round in registers."""
    nothing: tl.constexpr = 1.0 if PRODUCT else 0.0
    o, i, live = lanes_of(tl.program_id(0), outer, INNER, LANES)
    k = tl.arange(0, BLOCK)[None, :]
    carry = tl.full((LANES, 1), nothing, tl.float32)
    for done in range(0, R, BLOCK):
        r = tl.maximum(R // RUN - 1 - (done + k) // RUN, 0) * RUN + k % RUN if REVERSE else done + k
        inside = live & (done + k < R)
        value = tl.load(x + o * XO + i * XI + r.to(tl.int64) * XR, inside).to(tl.float32)
        value = prologue(value, prologue_args, o, r, i, outer, R, INNER)
        value = flip_runs(tl.where(inside, value, nothing), LANES, BLOCK, RUN)
        value = carry * tl.cumprod(value, 1) if PRODUCT else carry + tl.cumsum(value, 1)
        # For a product, any value that is not finite makes NaN of the carry, and so of every later carry.
        carry = tl.sum(tl.where(k == BLOCK - 1, value, value * 0.0 if PRODUCT else 0.0), 1, keep_dims=True)
        value = epilogue(flip_runs(value, LANES, BLOCK, RUN), epilogue_args, o, r, i, outer, R, INNER)
        tl.store(out + o * YO + i * YI + r.to(tl.int64) * YR, value, inside)
    if PRODUCT:  # noqa: SIM102 (one test is static, the other is not)
        if tl.min((tl.abs(carry) < float("inf")).to(tl.int32)) == 0:
            tl.debug_barrier()
            product = tl.full((LANES, 1), 1.0, tl.float64)
            for step in range(R):
                at = tl.cast(R - 1 - step if REVERSE else step, tl.int64) + tl.zeros((1, 1), tl.int64)
                factor = tl.load(x + o * XO + i * XI + at * XR, live).to(tl.float32)
                product *= prologue(factor, prologue_args, o, at, i, outer, R, INNER).to(tl.float64)
                result = epilogue(product.to(tl.float32), epilogue_args, o, at, i, outer, R, INNER)
                tl.store(out + o * YO + i * YI + at * YR, result, live)


def scan(x, out, product, reverse, prologue_args, epilogue_args, *, LANES, BLOCK, WARPS):
    run = 16 // x.element_size()
    wide = reverse and x.stride(1) == 1 and x.shape[1] % run == 0 and run <= BLOCK
    scan_rows[(lane_blocks(x, LANES),)](
        x, out, x.shape[0], *prologue_args, *epilogue_args, *x.shape[1:], *x.stride(), *out.stride(),
        product, reverse, run if wide else 1, LANES, BLOCK, num_warps=WARPS,
    )  # fmt: skip
