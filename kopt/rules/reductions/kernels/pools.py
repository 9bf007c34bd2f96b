"""Max and average pools of x[N, C, D, H, W], with any strides, window, padding and dilation.

A lane makes ROWS outputs that lie one under another. It reduces each input line that they need over the window's depth
and width, once, and the outputs share those lines. A maximum is exact and keeps NaN. An average is a float32 sum of the
window's own values, so nothing is subtracted and a large neighbour does no harm.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue, prologue


@triton.jit
def pooled(a, b, MAX: tl.constexpr):
    return tl.maximum(a, b, tl.PropagateNan.ALL) if MAX else a + b


@triton.jit
def window_count(start, K: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr):
    """How much of a window lies within PAD of the input."""
    return tl.minimum(start + K, SIZE + PAD) - tl.maximum(start, -PAD)


@triton.jit
def pool_strips(
    x, out, batch, prologue_args, epilogue_args,
    C: tl.constexpr, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    OD: tl.constexpr, OH: tl.constexpr, OW: tl.constexpr,
    XN: tl.constexpr, XC: tl.constexpr, XD: tl.constexpr, XH: tl.constexpr, XW: tl.constexpr,
    YN: tl.constexpr, YC: tl.constexpr, YD: tl.constexpr, YH: tl.constexpr, YW: tl.constexpr,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr, GD: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr,
    MAX: tl.constexpr, COUNT_PAD: tl.constexpr, DIVISOR: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """X and Y are the steps of `x` and `out`. K, S, P and G are the window's size, stride, padding and dilation."""
    strips: tl.constexpr = (OH + ROWS - 1) // ROWS
    places: tl.constexpr = OD * strips * OW
    blocks: tl.constexpr = (C * places + BLOCK - 1) // BLOCK
    nothing: tl.constexpr = float("-inf") if MAX else 0.0
    n = tl.program_id(0) // blocks + tl.zeros((BLOCK,), tl.int32)
    lane = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = lane < C * places
    if XC == 1:
        c, place = lane % C, lane // C
    else:
        c, place = lane // places, lane % places
    od, oh, ow = place // (strips * OW), place // OW % strips * ROWS, place % OW
    d, h, w = od * SD - PD, oh * SH - PH, ow * SW - PW
    x += n.to(tl.int64) * XN + c.to(tl.int64) * XC + d.to(tl.int64) * XD + h.to(tl.int64) * XH + w.to(tl.int64) * XW
    out += n.to(tl.int64) * YN + c.to(tl.int64) * YC + od.to(tl.int64) * YD + oh.to(tl.int64) * YH
    out += ow.to(tl.int64) * YW

    # The compiler drops the lines that dilation or stride leaves unused.
    lines = ()
    for j in tl.static_range((ROWS - 1) * SH + (KH - 1) * GH + 1):
        line = tl.full((BLOCK,), nothing, tl.float32)
        for i in tl.static_range(0, KD * GD, GD):
            for k in tl.static_range(0, KW * GW, GW):
                inside = live & (d + i >= 0) & (d + i < D) & (w + k >= 0) & (w + k < W) & (h + j >= 0) & (h + j < H)
                value = tl.load(x + (i * XD + j * XH + k * XW), inside).to(tl.float32)
                at_d, at_h, at_w = tl.maximum(d + i, 0), tl.maximum(h + j, 0), tl.maximum(w + k, 0)
                value = prologue(value, prologue_args, n, c, at_d, at_h, at_w, batch, C, D, H, W)
                line = pooled(line, tl.where(inside, value, nothing), MAX)
        lines += (line,)

    for row in tl.static_range(ROWS):
        total = lines[row * SH]
        for j in tl.static_range(1, KH):
            total = pooled(total, lines[row * SH + j * GH], MAX)
        if DIVISOR != 0:
            total /= DIVISOR
        elif not MAX:
            count = window_count(d, KD, D, PD * COUNT_PAD) * window_count(w, KW, W, PW * COUNT_PAD)
            total /= tl.maximum(count * window_count(h + row * SH, KH, H, PH * COUNT_PAD), 1).to(tl.float32)
        total = epilogue(total, epilogue_args, n, c, od, oh + row, ow, batch, C, OD, OH, OW)
        tl.store(out + row * YH, total, live & (oh + row < OH))


def pool(x, out, window, prologue_args, epilogue_args, *, ROWS, BLOCK, WARPS):
    """`window` holds the kernel's arguments from KD to DIVISOR."""
    batch, channels, depth, height, width = out.shape
    blocks = triton.cdiv(channels * depth * triton.cdiv(height, ROWS) * width, BLOCK)
    # An axis of one element may have any stride, and an odd one would hide the alignment from Triton.
    steps = [step * (size > 1) for y in (x, out) for size, step in zip(y.shape[1:], y.stride()[1:], strict=True)]
    pool_strips[(batch * blocks,)](
        x, out, batch, *prologue_args, *epilogue_args, *x.shape[1:], *out.shape[2:],
        x.stride(0), *steps[:4], out.stride(0), *steps[4:], *window, ROWS, BLOCK, num_warps=WARPS,
    )  # fmt: skip
