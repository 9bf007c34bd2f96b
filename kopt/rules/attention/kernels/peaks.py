"""Whether keys that a mask hides may be skipped.

A hidden key still counts if its score outweighs the mask or is NaN, and 0 times an infinite value is NaN. So keys and
values are read once beforehand, and a tile skips its hidden keys only if their `peaks` rule all that out.
"""

import math

import torch
import triton
import triton.language as tl

from kopt.rules.attention.kernels.heads import head_block, head_widths, steps_in_units


@triton.jit
def largest_bits(block):
    """The bits of the largest magnitude. As an integer, NaN is above infinity."""
    largest = tl.max(block[0].to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    if len(block) > 1:
        largest = tl.maximum(largest, tl.max(block[1].to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF))
    return largest


@triton.jit
def survey_keys(
    k, v, peaks, N, B1, B2, k0, k1, k2, kr, kc, v0, v1, v2, vr, vc, UNIT: tl.constexpr,
    D: tl.constexpr, D0: tl.constexpr, D1: tl.constexpr, E: tl.constexpr, E0: tl.constexpr, E1: tl.constexpr,
):  # fmt: skip
    """For each 64 keys: the bits of their largest magnitude, or of a value of theirs that is not finite."""
    batch, start = (tl.program_id(0) // tl.cdiv(N, 64)).to(tl.int64), tl.program_id(0) % tl.cdiv(N, 64) * 64
    b0, b1, b2 = batch // B2 // B1, batch // B2 % B1, batch % B2
    v += (b0 * v0 + b1 * v1 + b2 * v2 + start.to(tl.int64) * vr) * UNIT
    values = head_block(v, N - start, vr * UNIT, vc, 64, E, E0, E1, True)
    peak = 0
    if k is not None:
        k += (b0 * k0 + b1 * k1 + b2 * k2 + start.to(tl.int64) * kr) * UNIT
        peak = largest_bits(head_block(k, N - start, kr * UNIT, kc, 64, D, D0, D1, True))
    largest = largest_bits(values)
    tl.store(peaks + batch * (tl.cdiv(N, 64) + 1) + start // 64, tl.where(largest < 0x7F800000, peak, largest))


@triton.jit
def may_skip(q, q_scale, peaks, N, GAIN: tl.constexpr, GAP: tl.constexpr):
    """Whether hidden keys add nothing: every value is finite, and no score can make up for the GAP that the mask opens.

    No score is larger than GAIN * |q @ k|. GAP is 0 if the mask drops a score, whatever it is.
    """
    largest = tl.zeros((32,), tl.int32)
    for start in range(0, tl.cdiv(N, 64), 32):
        n = start + tl.arange(0, 32)
        largest = tl.maximum(largest, tl.load(peaks + n, n < tl.cdiv(N, 64), 0))
    sizes = largest.to(tl.float32, bitcast=True)
    if GAP == 0:
        small = sizes < float("inf")
    else:
        norms = tl.zeros_like(q_scale)
        for i in tl.static_range(len(q)):
            norms += tl.sum(tl.abs(q[i].to(tl.float32)), 1)
        norm = largest_bits((norms * q_scale,)).to(tl.float32, bitcast=True)
        small = 2.1 * GAIN * (norm * sizes) + 104.0 < GAP  # exp(-104) is 0 in float32
    # Taken over one warp's integers, so that ptxas knows it to be uniform and spends no registers on the loop's count.
    return tl.min(small.to(tl.int32)) > 0


def key_peaks(k, v, of_keys):
    """[B0, B1, B2, blocks of 64 keys], with size 1 where both are broadcast.

    The last size has one to spare, since a trace would have to assume whether it is 1.
    """
    batch = [ours if own == 1 else own for own, ours in zip(k.shape[:3], v.shape[:3], strict=True)]
    (n, d), e = k.shape[3:], v.shape[4]
    peaks = k.new_empty((*batch, triton.cdiv(n, 64) + 1), dtype=torch.int32)
    steps, unit = steps_in_units(k, v)
    keys = k if of_keys else None
    survey_keys[(math.prod(batch) * triton.cdiv(n, 64),)](
        keys, v, peaks, n, *batch[1:], *steps, unit, *head_widths(d), *head_widths(e)
    )
    return peaks
