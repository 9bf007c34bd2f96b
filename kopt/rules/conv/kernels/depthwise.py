"""A depthwise convolution of x[N, C / M, D, H, W], at any strides, with M filters for each channel.

A thread computes ROWS outputs down one column, which share most of their loads. Neighbouring threads take neighbouring
columns, or with LAST neighbouring channels. Products and sums are float32, so the error is that of a float32 sum.
"""

import math

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, spatial


@triton.jit
def depthwise_columns(
    x, weight, bias, y, epilogue_args, N, N_STEP, C_STEP: spatial,
    D_STEP: spatial, H_STEP: spatial, W_STEP: spatial, D: spatial, H: spatial, W: spatial,
    KERNEL_D: tl.constexpr, STRIDE_D: tl.constexpr, LOW_D: tl.constexpr, GAP_D: tl.constexpr, OUT_D: spatial,
    KERNEL_H: tl.constexpr, STRIDE_H: tl.constexpr, LOW_H: tl.constexpr, GAP_H: tl.constexpr, OUT_H: spatial,
    KERNEL_W: tl.constexpr, STRIDE_W: tl.constexpr, LOW_W: tl.constexpr, GAP_W: tl.constexpr, OUT_W: spatial,
    F_STEP: tl.constexpr, TAP_STEP: tl.constexpr, C: tl.constexpr, M: tl.constexpr, LAST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    STRIPS: spatial = (OUT_H + ROWS - 1) // ROWS
    COLUMNS: spatial = OUT_D * STRIPS * OUT_W
    BLOCKS: spatial = (C * COLUMNS + BLOCK - 1) // BLOCK
    OUT: spatial = OUT_D * OUT_H * OUT_W
    n = tl.program_id(0) // BLOCKS
    j = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = j < C * COLUMNS
    c = j % C if LAST else j // COLUMNS % C
    column = j // C if LAST else j % COLUMNS
    od, oh, ow = column // (STRIPS * OUT_W), column // OUT_W % STRIPS * ROWS, column % OUT_W
    x += n.to(tl.int64) * N_STEP
    top = oh * STRIDE_H - LOW_H
    # A sum that starts from the bias rounds at its size with each product. That suits a short one, and saves registers.
    SHORT: tl.constexpr = KERNEL_D * KERNEL_H * KERNEL_W <= 9
    shift = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + c).to(tl.float32)
    totals = (shift if SHORT else tl.zeros((BLOCK,), tl.float32),)
    for _ in tl.static_range(ROWS - 1):
        totals += (totals[0],)
    for tap in range(KERNEL_D * KERNEL_W):
        d = od * STRIDE_D - LOW_D + tap // KERNEL_W * GAP_D
        w = ow * STRIDE_W - LOW_W + tap % KERNEL_W * GAP_W
        inside = live & (d >= 0) & (d < D) & (w >= 0) & (w < W)
        at = x + ((c // M if M > 1 else c) * C_STEP + d * D_STEP + top * H_STEP + w * W_STEP)
        taps = weight + (tap // KERNEL_W * (KERNEL_H * KERNEL_W) + tap % KERNEL_W) * TAP_STEP + c * F_STEP
        updated = ()
        for row in tl.static_range(ROWS):
            total = totals[row]
            for k in tl.static_range(KERNEL_H):  # the compiler merges the loads that repeat
                h = row * STRIDE_H + k * GAP_H
                value = tl.load(at + h * H_STEP, inside & (top >= -h) & (top < H - h), 0.0)
                total += value.to(tl.float32) * tl.load(taps + k * (KERNEL_W * TAP_STEP)).to(tl.float32)
            updated += (total,)
        totals = updated
    results, p = (), (od * OUT_H + oh) * OUT_W + ow
    for row in tl.static_range(ROWS):  # before any store, so that the rows share what they load for a channel
        total = totals[row] if SHORT or bias is None else totals[row] + shift
        results += (epilogue(total, epilogue_args, n, c, p + row * OUT_W, N, C, OUT),)
    y += n.to(tl.int64) * (C * OUT)
    for row in tl.static_range(ROWS):
        to = (p + row * OUT_W) * C + c if LAST else c * OUT + (p + row * OUT_W)
        tl.store(y + to, results[row], live & (oh + row < OUT_H))


def depthwise_weight(weight, last):
    """[C, taps]. It is read where it lies, unless neighbouring threads take neighbouring channels."""
    weight = weight.flatten(1)
    return weight.T.float().contiguous().T if last else weight


def depthwise(x, weight, bias, hooked, axes, dtype, last, *, ROWS, BLOCK, WARPS):
    """Gives [N, C, pixels]. An axis is (KERNEL, STRIDE, LOW, GAP, OUT)."""
    batch, channels, outs = x.shape[0], weight.shape[0], [axis[4] for axis in axes]
    shape = (math.prod(outs), channels)
    y = x.new_empty((batch, *(shape if last else shape[::-1])), dtype=dtype)
    blocks = triton.cdiv(channels * outs[0] * triton.cdiv(outs[1], ROWS) * outs[2], BLOCK)
    depthwise_columns[(batch * blocks,)](
        x, weight, bias, y, *hooked, batch, *x.stride(), *x.shape[2:], *axes[0], *axes[1], *axes[2],
        *weight.stride(), channels, channels // x.shape[1], last, ROWS, BLOCK, num_warps=WARPS, num_stages=1,
    )  # fmt: skip
    return y.mT if last else y
