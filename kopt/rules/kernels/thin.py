"""outs = epilogue(norm(x[M, K]) @ w[N, K].T + bias) for few rows and up to three 16-bit weights, read where they lie.

A program streams BN rows of a weight, once. They are the tensor core's tall operand, and each warp takes its own part
of K. With `gated`, it streams two weights and the epilogue gets both products.

Every program works out the norm for itself. bfloat16 has float32's range, so there an RMS norm scales the sums instead
of `x`, and needs no pass before the product. Sums are float32, and the normalised `x` and the result are rounded once.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl

from kopt.rules.kernels.hooks import epilogue


@triton.jit
def thin_moment(x, centre, M, K: tl.constexpr, BM: tl.constexpr, SQUARED: tl.constexpr):
    """Each row's mean of x - centre, or of its square."""
    m, total = tl.arange(0, BM)[:, None], tl.zeros((BM, 8192 // BM), tl.float32)
    for start in range(0, K, 8192 // BM):
        k = (start + tl.arange(0, 8192 // BM))[None, :]
        value = tl.load(x + m.to(tl.int64) * K + k, (m < M) & (k < K), 0.0).to(tl.float32)
        value = tl.where(k < K, value - centre[:, None], 0.0)
        total += value * value if SQUARED else value
    return tl.sum(total, 1) / K


@triton.jit
def thin_sums(total, scale, bias, at, inside):
    total = tl.sum(total, 0) * scale[None, :]
    if bias is not None:
        total += tl.load(bias + at, inside, 0.0)
    return total


@triton.jit
def thin_product(
    x, w0, w1, w2, bias, gain, shift, out0, out1, out2, epilogue_args, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, CENTRED: tl.constexpr,
    EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    second: tl.constexpr = (N0 + BN - 1) // BN
    third: tl.constexpr = second + (N1 + BN - 1) // BN
    block = tl.program_id(0)
    w, n = w0, (block * BN + tl.arange(0, BN))[:, None]
    inside, column = n < N0, n
    if N1 > 0:
        which = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
        w = tl.where(which == 0, w0, w1)
        if N2 > 0:
            w = tl.where(which == 2, w2, w)
        n -= tl.where(which == 0, 0, tl.where(which == 1, second, third)) * BN
        inside = n < tl.where(which == 0, N0, tl.where(which == 1, N1, N2))
        column = n + tl.where(which == 0, 0, tl.where(which == 1, N0, N0 + N1))
    late: tl.constexpr = not CENTRED and x.dtype.element_ty == tl.bfloat16
    mean, scale = tl.zeros((BM,), tl.float32), tl.full((BM,), 1.0, tl.float32)
    if gain is not None and not late:
        if CENTRED:
            mean = thin_moment(x, mean, M, K, BM, False)
        early = tl.rsqrt(thin_moment(x, mean, M, K, BM, True) + EPS)
    m = tl.arange(0, BM)[None, :]
    part, step = tl.arange(0, PARTS)[:, None, None] * (BK // PARTS), tl.arange(0, BK // PARTS)
    total, other = tl.zeros((PARTS, BN, BM), tl.float32), tl.zeros((PARTS, BN, BM), tl.float32)
    squares = tl.zeros((PARTS, BK // PARTS, BM), tl.float32)
    for start in range(0, K, BK):
        down, across = start + part + step[None, :, None], start + part + step[None, None, :]
        rows = tl.load(x + m[None].to(tl.int64) * K + down, (m < M)[None] & (down < K), 0.0)
        if gain is not None:
            value = rows.to(tl.float32)
            if late:
                squares += value * value
            else:
                value = (value - mean[None, None, :]) * early[None, None, :]
            value *= tl.load(gain + down, down < K, 0.0)
            if shift is not None:
                value += tl.load(shift + down, down < K, 0.0)
            rows = value.to(rows.dtype)
        at, wanted = n[None].to(tl.int64) * K + across, inside[None] & (across < K)
        total = tl.dot(tl.load(w + at, wanted, 0.0), rows, total)
        if GATED:
            other = tl.dot(tl.load(w1 + at, wanted, 0.0), rows, other)
    if gain is not None and late:
        scale = tl.rsqrt(tl.sum(tl.sum(squares, 1), 0) / K + EPS)
    result = thin_sums(total, scale, bias, column, inside)
    if GATED:
        result = epilogue(result, thin_sums(other, scale, bias, N0 + n, inside), epilogue_args, m, n, M, N0)
    else:
        result = epilogue(result, epilogue_args, m, n, M, N0)
    m, inside = m.to(tl.int64), inside & (m < M)
    tl.store(out0 + m * N0 + n, result, inside & (block < second))
    if N1 > 0:
        tl.store(out1 + m * N1 + n, result, inside & (which == 1))
    if N2 > 0:
        tl.store(out2 + m * N2 + n, result, inside & (which == 2))


def thin(
    x, weights, gated, dtype, epilogue_args, bias=None, gain=None, shift=None, centred=False, eps=0.0,
    *, BM, BN, BK, WARPS, STAGES,
):  # fmt: skip
    """`weights` are contiguous, and `bias` runs over all their rows. `x` is normalised if there is a `gain`."""
    m, k = x.shape
    widths = [len(w) for w in (weights[:1] if gated else weights)]
    outs = [x.new_empty((m, n), dtype=dtype) for n in widths]
    thin_product[(sum(triton.cdiv(n, BN) for n in widths),)](
        x.contiguous(), *[*weights, None, None][:3], bias, gain, shift, *[*outs, None, None][:3], *epilogue_args, m,
        *[*widths, 0, 0][:3], k, gated, centred, eps, BM, BN, BK, WARPS, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return outs
