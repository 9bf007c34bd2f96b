"""A recurrent layer's every step in one launch, for x[T, B, I] and H units.

A launch runs several lanes at once: a layer's directions, or a stack of layers, each a step behind the one below. A
lane's programs share out its units, keep their weights on the chip, and wait at each step until they can read the whole
state. Each word tells for itself whether it has been written, so no fence is needed.

Nothing promises that all programs run at once. So one that waits too long stops and raises a flag, and a second launch,
in which no program waits for another, then does the work again. A program raises the same flag if it doubts a
product, since the second launch takes the exact path. Without the flag, that launch returns at once.
"""

import torch
import triton
import triton.language as tl

from kopt.rules.kernels.exact import exact_block
from kopt.rules.recurrent.kernels.rnn_step import (
    advance,
    by_unit,
    read_state,
    read_weights,
    state_product,
    weight_halves,
)


@triton.jit
def await_state(at, inside, tries):
    """With the tries for the next one, which are -1 once a state has not come."""
    bits, peak = read_state(at, inside)
    missing = tl.max(peak, 0) == 0x7FFFFFFF
    left = tries
    while missing & (left > 0):
        bits, peak = read_state(at, inside)
        missing = tl.max(peak, 0) == 0x7FFFFFFF
        left -= 1
    return (bits, peak), tl.where(missing, -1, tries)


@triton.jit
def input_share(inputs, lane, t, b, n, T, B, N: tl.constexpr, LANES: tl.constexpr, STACKED: tl.constexpr):
    """The input's product, which is made beforehand for all but the upper layers of a stack."""
    inside = (b < B)[:, None] & (n < N)[None, :]
    if STACKED:
        at, inside = (tl.cast(t, tl.int64) * B + b[:, None]) * N, inside & (lane == 0)
    else:
        at = ((tl.where(lane == 0, t, T - 1 - t).to(tl.int64) * B + b[:, None]) * LANES + lane) * N
    return tl.load(inputs + at + n[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def persistent_steps(
    hi, lo, scales, inputs, biases, starts, states, ends, again, T, B, H: tl.constexpr,
    G: tl.constexpr, LANES: tl.constexpr, STACKED: tl.constexpr, CELL: tl.constexpr,
    K: tl.constexpr, BN: tl.constexpr, PATIENCE: tl.constexpr,
):  # fmt: skip
    """Programs that wait for each other have neighbouring numbers, so that they start together."""
    N: tl.constexpr = H * G
    PARTS: tl.constexpr = (N + BN - 1) // BN
    part, lane = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % LANES
    b, k = tl.program_id(0) // (PARTS * LANES) * 16 + tl.arange(0, 16), tl.arange(0, K)
    n, u = part * BN + tl.arange(0, BN), part * (BN // G) + tl.arange(0, BN // G)
    rows, in_rows = b[:, None] * H + k[None, :], (b < B)[:, None] & (k < H)[None, :]
    own, in_own = b[:, None] * H + u[None, :], (b < B)[:, None] & (u < H)[None, :]
    weights = read_weights(hi, lo, scales, lane, n, N, K)
    if STACKED:
        upward = read_weights(hi, lo, scales, LANES - 1 + lane, n, N, K)
        down = -tl.cast(T, tl.int64) * B * H  # to the layer below, a step later
    bias = tl.load(biases + lane * N + n, n < N, 0.0)[None, :]
    carried = tl.load(starts + lane * B * H + own, in_own, 0.0)
    states += lane.to(tl.int64) * (T + 1) * B * H
    t, tries = tl.cast(0, tl.int32), tl.cast((T + 1024) * PATIENCE, tl.int32)
    sure = tl.full((16, BN), 1, tl.int1)
    while (t < T) & (tries >= 0):  # around a `for`, Triton would leave the weights in shared memory
        from_input = input_share(inputs, lane, t, b, n, T, B, N, LANES, STACKED)
        if STACKED:
            below, tries = await_state(states + down + rows, in_rows & (lane > 0), tries)
            from_below, sure = state_product(below, upward, sure)
            from_input = tl.where(lane > 0, from_below, from_input)
        state, tries = await_state(states + rows, in_rows, tries)
        from_state, sure = state_product(state, weights, sure)
        bits, carried = advance(from_input, from_state, bias, n, carried, CELL)
        states += B * H
        tl.store(states + own, bits, in_own & (tries >= 0))
        t += 1
    tl.store(ends + lane * B * H + own, carried, in_own)
    tl.store(again, 1, (tries < 0) | (tl.min(sure.to(tl.int32)) == 0))


@triton.jit
def steps_alone(
    matrices, inputs, biases, starts, states, ends, again, T, B, H: tl.constexpr,
    G: tl.constexpr, LANES: tl.constexpr, STACKED: tl.constexpr, CELL: tl.constexpr,
):  # fmt: skip
    """A program for 16 samples reads the float32 weights at every step."""
    N: tl.constexpr = H * G
    BN: tl.constexpr = 128 if N > 64 else 64
    top = tl.program_id(0) * 16
    b = top + tl.arange(0, 16)
    for turn in range(tl.load(again) * LANES * T):
        lane, t = tl.cast(turn // T, tl.int32), tl.cast(turn % T, tl.int32)
        now, back = states + (lane.to(tl.int64) * (T + 1) + t) * B * H, matrices + lane * (N * H)
        for first in range(0, N, BN):
            n, u = first + tl.arange(0, BN), first // G + tl.arange(0, BN // G)
            own, in_own = b[:, None] * H + u[None, :], (b < B)[:, None] & (u < H)[None, :]
            from_input = input_share(inputs, lane, t, b, n, T, B, N, LANES, STACKED)
            if STACKED and lane > 0:
                below, up = now - tl.cast(T, tl.int64) * B * H, back + (LANES - 1) * N * H
                from_input = exact_block((below, H, 1), (up, H, 1), top, first, B, N, 0, H, 16, BN, 32)
            from_state = exact_block((now, H, 1), (back, H, 1), top, first, B, N, 0, H, 16, BN, 32)
            bias = tl.load(biases + lane * N + n, n < N, 0.0)[None, :]
            start = tl.load(starts + lane * B * H + own, in_own, 0.0)
            carried = tl.where(t == 0, start, tl.load(ends + lane * B * H + own, in_own & (t > 0), 0.0))
            bits, carried = advance(from_input, from_state, bias, n, carried, CELL)
            tl.debug_barrier()
            tl.store(now + B * H + own, bits, in_own)
            tl.store(ends + lane * B * H + own, carried, in_own)
        tl.debug_barrier()


def pack_layers(weights, cell, layers, directions, stacked):
    """From torch's list: the states' weights as `weight_halves` gives them, biases, and each launch's input weights."""
    each = len(weights) // (layers * directions)
    ups, backs = ([by_unit(w, cell, 3 - i) for w in weights[i::each]] for i in (0, 1))
    biases = backs[0].new_zeros((layers * directions, len(backs[0])), dtype=torch.float32)
    for i in range(2, each):
        biases = biases + torch.stack([by_unit(w.float(), cell, 5 - i) for w in weights[i::each]])
    firsts = range(0, 1 if stacked else len(ups), directions)
    halves = weight_halves(backs + ups[1:] if stacked else backs)
    return *halves, biases, *(torch.cat(ups[i : i + directions]) for i in firsts)


def recur(x, h, c, packed, cell, directions, *, BN, WARPS, PATIENCE):
    """The outputs, and the last h and c. Where there is no c, h stands for it."""
    matrices, hi, lo, scales, biases, *ups = packed
    (steps, batch, _), width, columns, lanes = x.shape, h.shape[2], biases.shape[1], h.shape[0] // len(ups)
    starts, last_h, last_c = c.float().contiguous(), [], []
    for layer, up in enumerate(ups):
        first = layer * lanes
        states = x.new_full((lanes, steps + 1, batch, width), -1, dtype=torch.int32)
        states[:, 0] = h[first : first + lanes].float().view(torch.int32)
        ends, again = starts.new_empty((lanes, batch, width)), states.new_zeros(1)
        own, *halves = (w[first * columns :] for w in (matrices, hi, lo, scales))
        given = x.reshape(steps * batch, -1) @ up.T, biases[first:], starts[first:], states, ends, again
        sizes = steps, batch, width, columns // width, lanes, lanes > directions, cell
        grid = (triton.cdiv(batch, 16) * lanes * triton.cdiv(columns, BN),)
        persistent_steps[grid](*halves, *given, *sizes, hi.shape[1], BN, PATIENCE, num_warps=WARPS, num_stages=1)
        steps_alone[(triton.cdiv(batch, 16),)](own, *given, *sizes, num_warps=8)
        found = states.view(torch.float32).to(x.dtype)
        x = torch.cat([found[0, 1:], found[1, 1:].flip(0)], 2) if directions == 2 else found[-1, 1:].clone()
        last_h.append(found[:, -1])
        last_c.append(ends.to(x.dtype))
    return x, torch.cat(last_h), torch.cat(last_c)
