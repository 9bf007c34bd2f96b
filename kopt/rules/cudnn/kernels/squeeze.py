"""gate[N, C_out] = epilogue(second @ prologue(first @ mean(x) + bias) + bias), for a channels-last x[N, P, C].

The first launch sums a block of channels over a chunk of the pixels, and multiplies that by its part of the first
weight. The second adds up those parts, and applies the rest. All is float32 and in a fixed order, and is rounded once.
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue, spatial


@triton.jit
def squeeze_parts(
    x, weight, parts, chunks, P: spatial, C: tl.constexpr, H: tl.constexpr,
    BP: tl.constexpr, BC: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    chunk = tl.program_id(0) // ACROSS
    n, c = (chunk // chunks).to(tl.int64), tl.program_id(0) % ACROSS * BC + tl.arange(0, BC)[None, :]
    row, h = tl.arange(0, BP)[:, None], tl.arange(0, BH)[:, None]
    factors = tl.load(weight + h * C + c, (h < H) & (c < C), 0.0)
    total = tl.zeros((BP, BC), tl.float32)
    for start in range(chunk % chunks * BP, P, chunks * BP):
        total += tl.load(x + (n * P + start) * C + (row * C + c), (start + row < P) & (c < C), 0.0).to(tl.float32)
    part = tl.sum(factors.to(tl.float32) * (tl.sum(total, 0, keep_dims=True) / P), 1, keep_dims=True)
    tl.store(parts + tl.program_id(0).to(tl.int64) * H + h, part, h < H)


@triton.jit
def excite(
    parts, first_bias, weight, bias, y, prologue_args, epilogue_args, SAMPLES, count, C: tl.constexpr, H: tl.constexpr,
    BC: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """A sample has `count` parts."""
    ACROSS: tl.constexpr = (C + BC - 1) // BC
    n, row, h = tl.program_id(0) // ACROSS, tl.arange(0, BC)[:, None], tl.arange(0, BH)[None, :]
    c = tl.program_id(0) % ACROSS * BC + row
    factors = tl.load(weight + c * H + h, (c < C) & (h < H), 0.0)
    total = tl.zeros((BC, BH), tl.float32)
    for start in range(0, count, BC):
        total += tl.load(parts + (n.to(tl.int64) * count + start + row) * H + h, (start + row < count) & (h < H), 0.0)
    hidden = tl.sum(total, 0, keep_dims=True)
    if first_bias is not None:
        hidden += tl.load(first_bias + h, h < H).to(tl.float32)
    hidden = tl.where(h < H, prologue(hidden, prologue_args, n, h, SAMPLES, H), 0.0)
    gate = tl.sum(factors.to(tl.float32) * hidden, 1, keep_dims=True)
    if bias is not None:
        gate += tl.load(bias + c, c < C).to(tl.float32)
    tl.store(y + n.to(tl.int64) * C + c, epilogue(gate, epilogue_args, n, c, SAMPLES, C), c < C)


def squeeze_excite(x, first, first_bias, second, bias, prologue_args, epilogue_args, dtype, *, PROGRAMS, BP, BC, DEPTH):
    """`x` is [N, C, *size], `first` is [H, C, 1, ...] and `second` is [C_out, H, 1, ...]. Gives [N, C_out, 1, ...]."""
    (samples, channels), (outs, hidden) = x.shape[:2], second.shape[:2]
    across, bh = triton.cdiv(channels, BC), triton.next_power_of_2(hidden)
    chunks, warps = triton.cdiv(PROGRAMS, samples * across), 4 if bh <= 64 else 8
    parts = x.new_empty(samples * chunks * across * hidden, dtype=torch.float32)
    y = x.new_empty((samples, outs, *second.shape[2:]), dtype=dtype)
    squeeze_parts[(samples * chunks * across,)](
        x, first, parts, chunks, math.prod(x.shape[2:]), channels, hidden, DEPTH * BP, BC, bh,
        num_warps=warps, num_stages=1,
    )  # fmt: skip
    excite[(samples * triton.cdiv(outs, 32),)](
        parts, first_bias, second, bias, y, *prologue_args, *epilogue_args, samples, chunks * across, outs, hidden,
        32, bh, num_warps=warps, num_stages=1,
    )  # fmt: skip
    return y
