"""One step of an LSTM, GRU or plain RNN for a tile of samples and units, in float32.

A unit's gates are neighbouring columns: i, f, g, o for an LSTM, and for a GRU r, z, then the state's and the input's
share of n. A state travels as its bits, and all ones, which no arithmetic gives, stand for a value not yet written. Its
product with the weights is three products of float16 halves, each row scaled by a power of two. An element far below
its row's peak is off by up to 2**-35 in those units, so the product also tells where that could come to 2**-20 *
sum(|h| * |w|).
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kopt.rules.kernels.halves import halve, split_fused
from kopt.rules.kernels.row_scales import peak_scale, scale_factor, scale_root


@triton.jit
def read_state(at, inside):
    """The bits, and those of each row's largest magnitude, or 2**31 - 1 if the row is not all there.

    The tile must have a word for each thread, or two could read the same one and disagree.
    """
    bits = tl.load(at, inside, 0, volatile=True)
    return bits, tl.max(tl.where(bits == -1, 0x7FFFFFFF, tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)), 1)


@triton.jit
def read_weights(hi, lo, scales, matrix, n, N: tl.constexpr, K: tl.constexpr):
    """The halves, and each column's root, or 0 for a column of zeros."""
    column = matrix * N + tl.minimum(n, N - 1)
    at, scale = column[None, :] * K + tl.arange(0, K)[:, None], tl.load(scales + column)[None, :]
    return tl.load(hi + at), tl.load(lo + at), tl.where(scale == scale & 0x7F800000, 0.0, scale_root(scale))


@triton.jit
def state_product(state, weights, sure):
    """The product, and `sure`, but false where the product is in doubt."""
    bits, peak = state
    w_hi, w_lo, w_root = weights
    scale = peak_scale(peak.to(tl.float32, bitcast=True))[:, None]
    hi, lo = halve(bits.to(tl.float32, bitcast=True) * scale_factor(scale))
    cross = tl.dot(hi, w_lo, tl.dot(lo, w_hi))
    total = tl.fma(cross, 1.0 / 2048.0, tl.dot(hi, w_hi))
    root = tl.where(peak[:, None] == 0, 0.0, scale_root(scale)) * w_root
    # As `in_doubt` if every row were lossy and had the largest norm there is, which spares each step two reductions.
    spare = (tl.abs(total) + 0.5 * tl.abs(cross) - 16.0 * w_hi.shape[0]) * root
    return total * root * root, sure & (spare >= 0)


@triton.jit
def gate(z, WHICH: tl.constexpr):
    """After `tl.split`, many threads would each compute the same units."""
    return tl.sum(tl.where(tl.arange(0, 4)[None, None, :] == WHICH, z.reshape(z.shape[0], z.shape[1] // 4, 4), 0.0), 2)


@triton.jit
def advance(from_input, from_state, bias, n, carried, CELL: tl.constexpr):
    """The new state's bits, and what the unit carries on: an LSTM's cell, or else the state."""
    if CELL == "gru":  # the columns that a share leaves out have zero weights, which an infinity would make NaN
        from_input = tl.where(n[None, :] % 4 == 2, 0.0, from_input)
        from_state = tl.where(n[None, :] % 4 == 3, 0.0, from_state)
    z = from_input + bias + from_state
    if CELL == "rnn_tanh":
        h = libdevice.tanh(z)
    elif CELL == "rnn_relu":
        h = tl.maximum(z, 0.0, tl.PropagateNan.ALL)
    else:
        first, second, third, fourth = gate(z, 0), gate(z, 1), gate(z, 2), gate(z, 3)
        if CELL == "lstm":
            carried = tl.sigmoid(second) * carried + tl.sigmoid(first) * libdevice.tanh(third)
            h = tl.sigmoid(fourth) * libdevice.tanh(carried)
        else:
            new = libdevice.tanh(fourth + tl.sigmoid(first) * third)
            h = new + tl.sigmoid(second) * (carried - new)
    return h.to(tl.int32, bitcast=True), carried if CELL == "lstm" else h


def by_unit(x, cell, share):
    """A weight or bias with each unit's gates together. `share` is 2 for the state's, and 3 for the input's."""
    if cell not in ("lstm", "gru"):
        return x
    gates = list(x.chunk(4 if cell == "lstm" else 3))
    if cell == "gru":
        gates.insert(5 - share, torch.zeros_like(gates[0]))
    return torch.stack(gates, 1).flatten(0, 1)


def weight_halves(matrices):
    """The weights as one float32 matrix; and its halves, with rows padded to a power of two, and their scales."""
    x = torch.cat(matrices).float().contiguous()
    padding = max(16, triton.next_power_of_2(x.shape[1])) - x.shape[1]
    return x, *split_fused(torch.nn.functional.pad(x, (0, padding)))
