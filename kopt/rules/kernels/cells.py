"""One step of an LSTM, GRU or plain RNN for a tile of samples and units, in float32.

A unit's gates are neighbouring columns: i, f, g, o for an LSTM, and for a GRU r, z, then the state's and the input's
share of n. A state travels as its bits, and all ones, which no arithmetic gives, stand for a value not yet written.
Its product with the weights is three products of float16 halves, each row scaled by a power of two. Values within 2**25
of their row's largest keep 22 bits.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kopt.rules.kernels.scaling import scaled_rows


@triton.jit
def read_state(at, inside):
    """The bits, and those of each row's largest finite magnitude, or 2**31 - 1 if the row is not all there.

    The tile must have a word for each thread, or two could read the same one and disagree.
    """
    bits = tl.load(at, inside, 0, volatile=True)
    size = bits & 0x7FFFFFFF
    return bits, tl.max(tl.where(bits == -1, 0x7FFFFFFF, tl.where(size < 0x7F800000, size, 0)), 1)


@triton.jit
def read_weights(hi, lo, scales, matrix, n, N: tl.constexpr, K: tl.constexpr):
    column = matrix * N + tl.minimum(n, N - 1)
    at = column[None, :] * K + tl.arange(0, K)[:, None]
    return tl.load(hi + at), tl.load(lo + at), tl.load(scales + column)[None, :]


@triton.jit
def state_product(state, weights):
    bits, peak = state
    w_hi, w_lo, scale = weights
    exponent = tl.minimum(tl.maximum(peak >> 23, 15), 254)[:, None]
    value = bits.to(tl.float32, bitcast=True) * ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    hi = tl.clamp(value, -32768.0, 32768.0).to(tl.float16)
    lo = ((value - hi.to(tl.float32)) * 2048.0).to(tl.float16)
    total = tl.fma(tl.dot(hi, w_lo, tl.dot(lo, w_hi)), 1.0 / 2048.0, tl.dot(hi, w_hi))
    return total * scale * ((exponent - 14) << 23).to(tl.float32, bitcast=True)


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


def in_halves(matrices):
    """Rows of one length as float16 halves, padded to a power of two, and the scale of each."""
    x = torch.cat(matrices).float()
    padding = max(16, triton.next_power_of_2(x.shape[1])) - x.shape[1]
    value, roots = scaled_rows(torch.nn.functional.pad(x, (0, padding)).contiguous())
    hi = value.clamp(-32768.0, 32768.0).half()
    return hi, ((value - hi.float()) * 2048.0).half(), roots * roots
