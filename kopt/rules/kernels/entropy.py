"""-log_softmax(x[rows, R])[row, target[row]], in one pass and with one exponential an element.

The sum of exponentials is float32, and is rescaled once a block when the maximum rises. A target outside the row gives
NaN.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import prologue


@triton.jit
def row_surprise(x, targets, out, rows, prologue_args, R: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * STEP
    target = tl.load(targets + row)
    valid = (target >= 0) & (target < R)
    target = tl.where(valid, target, 0) + tl.zeros((1,), tl.int64)
    picked = prologue(tl.load(x + target).to(tl.float32), prologue_args, row, target, rows, R)
    peak, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, R, BLOCK):
        r = start + tl.arange(0, BLOCK)
        value = prologue(tl.load(x + r, r < R).to(tl.float32), prologue_args, row, r, rows, R)
        value = tl.where(r < R, value, float("-inf"))
        higher = tl.maximum(peak, tl.max(value))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        peak, total = higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(value - shift))
    tl.store(out + row + tl.arange(0, 1), tl.where(valid, peak - picked + tl.log(total), float("nan")))


def surprise(x, targets, prologue_args, *, BLOCK, WARPS):
    rows, length = x.shape
    out = x.new_empty(rows, dtype=torch.float32)
    row_surprise[(rows,)](
        x, targets.contiguous(), out, rows, *prologue_args, length, x.stride(0), BLOCK, num_warps=WARPS
    )
    return out
