"""The columns of an expert's product that a program takes, and the activation between the two products.

With a GATE, the first product has two columns for each inner value: in its two "halves", or "interleaved".
"""

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import prologue


@triton.jit
def expert_columns(block, N: tl.constexpr, GATE: tl.constexpr, BN: tl.constexpr):
    """A block of BN of the product's N columns, in which each gate has its partner, and which of them exist."""
    j = tl.arange(0, BN)
    if GATE == "halves":
        i = block * (BN // 2) + j % (BN // 2)
        n, exists = i + j // (BN // 2) * (N // 2), i < N // 2
    else:
        n = block * BN + j
        exists = n < N
    return n, exists


@triton.jit
def store_inner(inner, total, pair, wanted, block, N: tl.constexpr, GATE: tl.constexpr):
    """Activates total[rows, BN], and rounds it once into each `wanted` row's `pair` of `inner`."""
    ROWS: tl.constexpr = total.shape[0]
    PARTS: tl.constexpr = 1 + (GATE != "")
    BI: tl.constexpr = total.shape[1] // PARTS
    if GATE == "":
        value = prologue(total, 0, 0)
    else:
        if GATE == "halves":
            first, second = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, BI)), (0, 2, 1)))
        else:
            first, second = tl.split(tl.reshape(total, (ROWS, BI, 2)))
        value = prologue(first, second, 0, 0)
    i = (block * BI + tl.arange(0, BI))[None, :]
    tl.store(inner + pair * (N // PARTS) + i, value, wanted & (i < N // PARTS))
