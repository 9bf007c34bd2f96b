"""outs = epilogue(norm(x[M, K]) @ w[N, K].T + bias) for few rows and up to three 16-bit weights, read where they lie.

A program streams BN rows of a weight, once. They are the tensor core's tall operand, and each warp takes its own part
of K. With `gated`, it streams two weights and the epilogue gets both products.

Every program works out the norm for itself. bfloat16 has float32's range, so there an RMS norm scales the sums instead
of `x`, and needs no pass before the product. A program whose sums overflow that way starts again, and scales `x`. Sums
are float32, and the normalised `x` and the result are rounded once.

With BM = 1, for a single row, a program instead loads its few rows of the weight whole, and multiplies in float32.
"""

import triton
import triton.language as tl

from kopt.rules.kernels.chained import prefetch, wait_for_inputs
from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.tiles import pick, with_bias


@triton.jit
def lifted(gain, LIFT: tl.constexpr):
    return gain.to(tl.float32) if LIFT == 0 else gain.to(tl.float32) + LIFT


@triton.jit
def thin_moment(x, centre, M, K: tl.constexpr, BM: tl.constexpr, SQUARED: tl.constexpr):
    """Each row's mean of x - centre, or of its square."""
    m, total = tl.arange(0, BM)[:, None], tl.zeros((BM, 8192 // BM), tl.float32)
    for start in range(0, K, 8192 // BM):
        k = (start + tl.arange(0, 8192 // BM))[None, :]
        value = tl.load(x + m.to(tl.int64) * K + k, (m < M) & (k < K), 0.0).to(tl.float32)
        value = tl.where(k < K, value - centre[:, None], 0.0)
        total += value * value if SQUARED else value * (1.0 / K)  # a mean of huge values must not overflow
    return tl.sum(total, 1) / K if SQUARED else tl.sum(total, 1)


@triton.jit
def thin_sums(
    x, w, second, gain, shift, mean, early, n, N, M, K: tl.constexpr, GATED: tl.constexpr, TURNED: tl.constexpr,
    NORM: tl.constexpr, LIFT: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """The products [BN, BM] with the weights' rows `n`, and x's sums of squares. Without `early`, x is not scaled."""
    m = tl.arange(0, BM)[None, :]
    part, step = tl.arange(0, PARTS)[:, None, None] * (BK // PARTS), tl.arange(0, BK // PARTS)
    total = tl.zeros((PARTS, n.shape[0], BM), tl.float32)
    other, squares = total, tl.zeros((PARTS, BK // PARTS, BM), tl.float32)
    for start in range(0, K, BK):
        down, across = start + part + step[None, :, None], start + part + step[None, None, :]
        rows = tl.load(x + m[None].to(tl.int64) * K + down, (m < M)[None] & (down < K), 0.0)
        if NORM != "":
            value = rows.to(tl.float32)
            squares += value * value
            if early is not None:
                value = (value - mean[None, None, :]) * early[None, None, :]
                if K % BK != 0:
                    value = tl.where(down < K, value, 0.0)
            # Triton prefetches only loads of 4 bytes a thread, so in a short step each row of x loads its own.
            each = down if BK >= 64 * PARTS else tl.broadcast_to(down, rows.shape)
            if gain is not None:
                value *= lifted(tl.load(gain + each, each < K, 0.0), LIFT)
            if shift is not None:
                value += tl.load(shift + each, each < K, 0.0).to(tl.float32)
            rows = value.to(rows.dtype)
        at = across.to(tl.int64) * N + n[None] if TURNED else n[None].to(tl.int64) * K + across
        wanted = (n < N)[None] & (across < K)
        total = tl.dot(tl.load(w + at, wanted, 0.0), rows, total)
        if GATED:
            other = tl.dot(tl.load(second + at, wanted, 0.0), rows, other)
    total = tl.sum(total, 0)
    return total, tl.sum(other, 0) if GATED else total, tl.sum(tl.sum(squares, 1), 0)


@triton.jit
def row_parts(rows, K: tl.constexpr, BK: tl.constexpr, EVICT: tl.constexpr):
    """K values from each of these pointers, as blocks of BK with zeros past the end."""
    parts = ()
    for start in tl.static_range(0, K, BK):
        k = start + tl.arange(0, BK)[None, :]
        if start + BK > K:
            parts = parts + (tl.load(rows + k, k < K, 0.0, eviction_policy=EVICT),)
        else:
            parts = parts + (tl.load(rows + k, eviction_policy=EVICT),)
    return parts


@triton.jit
def row_moment(values, centre, K: tl.constexpr, BK: tl.constexpr, SQUARED: tl.constexpr):
    """As `thin_moment`, of a row that is loaded already."""
    total = tl.zeros((1, BK), tl.float32)
    for i in tl.static_range(len(values)):
        value = values[i].to(tl.float32) - centre
        if (i + 1) * BK > K:
            value = tl.where(i * BK + tl.arange(0, BK)[None, :] < K, value, 0.0)
        total += value * value if SQUARED else value * (1.0 / K)
    return tl.sum(total) / K if SQUARED else tl.sum(total)


@triton.jit
def row_sums(
    x, w, second, gain, shift, rows, K: tl.constexpr, GATED: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr,
    LIFT: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The products [BN, 1] with the weights at the offsets `rows`. All loads come first, to be in flight together."""
    tiles = row_parts(w + rows, K, BK, "evict_first")
    others = row_parts(second + rows, K, BK, "evict_first") if GATED else tiles
    values = row_parts(x, K, BK, "")
    gains = values if gain is None else row_parts(gain, K, BK, "")
    shifts = values if shift is None else row_parts(shift, K, BK, "")
    mean = 0.0
    if NORM == "layer":
        first = tl.load(x).to(tl.float32)
        mean = first + row_moment(values, first, K, BK, False)
    if NORM != "":
        scale = tl.rsqrt(row_moment(values, mean, K, BK, True) + EPS)
    total = tl.zeros(tiles[0].shape, tl.float32)
    other = total
    for i in tl.static_range(len(values)):
        value = values[i].to(tl.float32)
        if NORM != "":
            value = (value - mean) * scale
        if gain is not None:
            value *= lifted(gains[i], LIFT)
        if shift is not None:
            value += shifts[i].to(tl.float32)
        if NORM == "layer" and (i + 1) * BK > K:
            value = tl.where(i * BK + tl.arange(0, BK)[None, :] < K, value, 0.0)
        total += tiles[i].to(tl.float32) * value
        if GATED:
            other += others[i].to(tl.float32) * value
    total = tl.sum(total, 1, keep_dims=True)
    return total, tl.sum(other, 1, keep_dims=True) if GATED else total


@triton.jit
def thin_product(
    x, w0, w1, w2, bias0, bias1, bias2, gain, shift, out0, out1, out2, epilogue_args, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, TURNED: tl.constexpr,
    NORM: tl.constexpr, EPS: tl.constexpr, LIFT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PARTS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    SECOND: tl.constexpr = (N0 + BN - 1) // BN
    THIRD: tl.constexpr = SECOND + (N1 + BN - 1) // BN
    block, w, out, N = tl.program_id(0), w0, out0, N0
    if N1 > 0:
        which = (block >= SECOND).to(tl.int32) + (block >= THIRD).to(tl.int32)
        block -= pick(which, 0, SECOND, THIRD)
        w, out, N = pick(which, w0, w1, w2), pick(which, out0, out1, out2), pick(which, N0, N1, N2)
        if bias0 is not None:
            bias0 = pick(which, bias0, bias1, bias2)
    m, n = tl.arange(0, BM), (block * BN + tl.arange(0, BN))[:, None]
    rows = tl.minimum(n, N - 1).to(tl.int64) * K
    if launch_pdl:
        # Up to 32 KB of a weight for a program, and 16 MB in all. Later programs start long after the wait.
        AHEAD: tl.constexpr = min(K, 2**14 // BN)
        if not TURNED and tl.program_id(0) < 2**23 // (BN * AHEAD * (2 if GATED else 1)):
            prefetch(w + rows, 1, AHEAD)
            if GATED:
                prefetch(w1 + rows, 1, AHEAD)
        wait_for_inputs()
    mean, early = tl.zeros((BM,), tl.float32), tl.full((BM,), 1.0, tl.float32)
    if BM == 1:
        total, other = row_sums(x, w, w1, gain, shift, rows, K, GATED, NORM, EPS, LIFT, BK)
    elif NORM == "rms" and x.dtype.element_ty == tl.bfloat16:
        total, other, squares = thin_sums(
            x, w, w1, gain, shift, mean, None, n, N, M, K, GATED, TURNED, NORM, LIFT, BM, BK, PARTS
        )
        late = tl.rsqrt(squares / K + EPS)
        total, other = total * late[None, :], other * late[None, :]
        if (
            tl.max(tl.max(tl.where((tl.abs(total) + tl.abs(other) < float("inf")) | (m >= M)[None, :], 0, 1), 1), 0)
            != 0
        ):
            # In short steps, which need no more registers than the first try.
            total, other, _ = thin_sums(
                x, w, w1, gain, shift, mean, late, n, N, M, K, GATED, TURNED, NORM, LIFT, BM, 16 * PARTS, PARTS
            )
    else:
        if NORM == "layer":
            # Taken about the first value, so that it is exact for a row of one fill value.
            first = tl.load(x + m.to(tl.int64) * K, m < M, 0.0).to(tl.float32)
            mean = first + thin_moment(x, first, M, K, BM, False)
        if NORM != "":
            early = tl.rsqrt(thin_moment(x, mean, M, K, BM, True) + EPS)
        total, other, _ = thin_sums(
            x, w, w1, gain, shift, mean, early, n, N, M, K, GATED, TURNED, NORM, LIFT, BM, BK, PARTS
        )
    total = with_bias(total, bias0, n, N)
    if GATED:
        total = epilogue(total, with_bias(other, bias1, n, N), epilogue_args, m[None, :], n, M, N)
    else:
        total = epilogue(total, epilogue_args, m[None, :], n, M, N)
    tl.store(out + m[None, :].to(tl.int64) * N + n, total, (n < N) & (m < M)[None, :])


def thin(
    x, weights, biases, gated, dtype, epilogue_args, turned=False, norm="", eps=0.0, gain=None, shift=None, lift=0.0,
    *, BM, BN, BK, WARPS, STAGES, PDL,
):  # fmt: skip
    """`weights` are contiguous: [N, K], or [K, N] if `turned`. `norm` is "rms", "layer" or none.

    The norm multiplies by `lift + gain`, for models that store a gain's difference from 1.
    """
    m, k = x.shape
    widths = [w.shape[int(turned)] for w in (weights[:1] if gated else weights)]
    outs = [x.new_empty((m, n), dtype=dtype) for n in widths]
    thin_product[(sum(triton.cdiv(n, BN) for n in widths),)](
        x.contiguous(), *[*weights, None, None][:3], *[*biases, None, None, None][:3], gain, shift,
        *[*outs, None, None][:3], *epilogue_args, m, *[*widths, 0, 0][:3], k, gated, turned, norm, eps, lift,
        BM, BN, BK, WARPS, launch_pdl=bool(PDL), num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return outs
