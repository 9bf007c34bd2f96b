"""Convolutions restated for the library's channels-last kernels. x is [N, C, *size], and a weight [C_out, C_in, *taps].

Each form sums the products that the convolution states and no others, in another order. Padding channels are zero on
both sides, and no tap is padded, so a NaN or an infinity reaches only the outputs that depend on it.
"""

import math

import torch
import torch.nn.functional as F


def laid_out(weight):
    """Channels-last even in its dimensions of size 1, from whose strides the library reads the layout."""
    moved = weight.movedim(1, -1)
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)


def stored(x):
    """x in channels-last, written once. Inductor would write a cheap value again for each launch that reads it.

    It must have the operand of `as_strided` in memory. The flip is a copy that it fuses and never drops.
    """
    moved = x.movedim(1, -1).flip([]).contiguous()
    return moved.as_strided(moved.shape, moved.stride()).movedim(-1, 1)


def windows(x, taps, stride, padding, channels):
    """The windows along the last len(taps) axes as channels, padded with zeros to `channels`."""
    dims = x.dim()
    x = F.pad(x, [size for size in reversed(padding) for _ in range(2)]) if any(padding) else x
    for axis, (size, step) in enumerate(zip(taps, stride, strict=True), dims - len(taps)):
        x = x.unfold(axis, size, step)
    x = x.movedim(1, dims - 1).flatten(dims - 1).movedim(-1, 1)
    spare = channels - x.shape[1]
    return F.pad(x, [0, 0] * (dims - 2) + [0, spare]) if spare else x


def product(x, weight, bias):
    """A convolution with one tap."""
    return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def phase_weights(weight, stride, padding, axis=0):
    """For each residue of the output position modulo the stride, the taps that reach it, reversed."""
    if axis == len(stride):
        return [laid_out(weight)]
    found = []
    for phase in range(stride[axis]):
        taps = torch.ops.aten.slice(weight, 2 + axis, (phase + padding[axis]) % stride[axis], None, stride[axis])
        found += phase_weights(taps.flip(2 + axis), stride, padding, axis + 1)
    return found


def by_phases(x, weights, bias, taps, stride, padding, output_padding, groups):
    """A transposed convolution as one forward convolution for each phase, interleaved."""
    rank = len(stride)
    sizes = [(x.shape[2 + a] - 1) * stride[a] - 2 * padding[a] + taps[a] + output_padding[a] for a in range(rank)]
    lengths = [-(-sizes[a] // stride[a]) for a in range(rank)]
    parts = []
    for number, weight in enumerate(weights):
        leads = [(number // math.prod(stride[a + 1 :]) % stride[a] + padding[a]) // stride[a] for a in range(rank)]
        before = [weight.shape[2 + a] - 1 - leads[a] for a in range(rank)]
        pads = [max(0, before[a], lengths[a] + leads[a] - x.shape[2 + a]) for a in range(rank)]
        part = torch.convolution(x, weight, None, [1] * rank, pads, [1] * rank, False, [0] * rank, groups)
        for a in range(rank):
            part = part.narrow(2 + a, pads[a] - before[a], lengths[a])
        parts.append(part.movedim(1, -1))
    for a in reversed(range(rank)):
        sets = [parts[start : start + stride[a]] for start in range(0, len(parts), stride[a])]
        parts = [torch.stack(phases, 2 + a).flatten(1 + a, 2 + a).narrow(1 + a, 0, sizes[a]) for phases in sets]
    return (parts[0] if bias is None else parts[0] + bias).movedim(-1, 1)
