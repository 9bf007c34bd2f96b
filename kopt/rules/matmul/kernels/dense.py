"""outs = epilogue(a[M, K] @ b[N, K].T + bias) in tiles, from 16-bit operands, added up in float32.

With a gated pair of weights, the epilogue gets both products. Other siblings share the launch, and each has an output.
Weights are read where they lie, with K or N innermost. The error is that of a 16-bit cuBLAS product that is rounded
only after the epilogue.

`narrow` makes such an operand of float32 rows. float16 has TF32's 11 bits, and a scale for each row gives it the range:
an element within 2**28 of its row's peak is rounded just as to TF32. A smaller one adds an error of up to 2**-25 of its
other factor, and results in which that could come to 2**-10 * sum(|a| * |b|) take the exact path.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.rules.kernels.exact import doubted_blocks, exact_block
from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.row_scales import any_lossy, in_doubt, load_scales, scaled_rows, unscaled
from kopt.rules.kernels.tiles import corner, fetch, pick, with_bias
from kopt.rules.matmul.kernels.packing import packed


@triton.jit
def dense_columns(b, left, k, N, K, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, TURNED: tl.constexpr):
    """A weight's block [BK, BN]. If TURNED, the weight is [K, N]."""
    if not TURNED:
        block = fetch(b, left, k, N, K, BN, BK, TMA, True).T
    elif TMA:
        block = b.load([k, left])
    else:
        row, column = (k + tl.arange(0, BK))[:, None], (left + tl.arange(0, BN))[None, :]
        block = tl.load(b + row.to(tl.int64) * N + column, (row < K) & (column < N), 0.0)
    return block


@triton.jit
def dense_finish(
    total, other, bias, other_bias, out, epilogue_args, top, left, M, N,
    FIRST: tl.constexpr, REST: tl.constexpr, GATED: tl.constexpr, TMA_OUT: tl.constexpr,
):  # fmt: skip
    m, n = (top + tl.arange(0, total.shape[0]))[:, None], (left + tl.arange(0, total.shape[1]))[None, :]
    total = with_bias(total, bias, n, N)
    if GATED:
        other = with_bias(other, other_bias, n, N)
        total = epilogue(total, other, epilogue_args, m, n, M, N)
    else:
        total = epilogue(total, epilogue_args, m, n, M, N)
    if TMA_OUT:
        out.store([top, FIRST + left], total.to(out.dtype))
    else:
        tl.store(out + m.to(tl.int64) * (N + REST) + FIRST + n, total, (m < M) & (n < N))


@triton.jit
def dense_tile(
    a, a_scales, a_wide, a_m, a_k, b, bias, b_scales, b_wide, b_n, b_k,
    second, second_bias, second_scales, second_wide, second_n, second_k, out, epilogue_args, top, left, M,
    N, K: tl.constexpr, WIDE_K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    FIRST: tl.constexpr, REST: tl.constexpr, GATED: tl.constexpr, TURNED: tl.constexpr, TMA: tl.constexpr,
    TMA_OUT: tl.constexpr,
):  # fmt: skip
    total, other = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        rows = fetch(a, top, k, M, K, BM, BK, TMA, True)
        total = tl.dot(rows, dense_columns(b, left, k, N, K, BN, BK, TMA, TURNED), total)
        if GATED:
            other = tl.dot(rows, dense_columns(second, left, k, N, K, BN, BK, TMA, TURNED), other)
    # Half a tile at a time needs fewer registers and less shared memory, and one half's store hides behind the other.
    totals = tl.split(total.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    others = tl.split(other.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    ROWS: tl.constexpr = min(BM, max(32, BM // 4))
    COLUMNS: tl.constexpr = min(BN // 2, max(32, BN // 8))
    if a_scales is not None:
        a_scale = load_scales(a_scales + top, M - top, BM)
        doubts, lossy = 0, any_lossy(a_scales + top, M - top, b_scales + left, N - left, BM, BN)
        if GATED:
            lossy |= any_lossy(a_scales + top, 0, second_scales + left, N - left, BM, BN)
    for half in tl.static_range(2):
        value, gate, first = totals[half], others[half], left + half * (BN // 2)
        if a_scales is not None:
            b_scale = load_scales(b_scales + first, N - first, BN // 2)
            if GATED:
                second_scale = load_scales(second_scales + first, N - first, BN // 2)
            if lossy:
                doubt = in_doubt(4.0 * tl.abs(value), a_scale, b_scale)
                if GATED:
                    doubt |= in_doubt(4.0 * tl.abs(gate), a_scale, second_scale)
                doubts |= doubted_blocks(doubt, ROWS, COLUMNS) << half * (BM // ROWS) * (BN // 2 // COLUMNS)
            value = unscaled(value, a_scale, b_scale)
            if GATED:
                gate = unscaled(gate, a_scale, second_scale)
        dense_finish(value, gate, bias, second_bias, out, epilogue_args, top, first, M, N, FIRST, REST, GATED, TMA_OUT)
    if a_scales is not None:
        block, x, y = 0, (a_wide, a_m, a_k), (b_wide, b_n, b_k)
        while doubts != 0:
            tl.debug_barrier()  # other threads stored the first answer
            if doubts & 1 != 0:
                row, column = top + block % (BM // ROWS) * ROWS, left + block // (BM // ROWS) * COLUMNS
                exact = exact_block(x, y, row, column, M, N, 0, WIDE_K, ROWS, COLUMNS, 32)
                paired = exact
                if GATED:
                    z = second_wide, second_n, second_k
                    paired = exact_block(x, z, row, column, M, N, 0, WIDE_K, ROWS, COLUMNS, 32)
                dense_finish(
                    exact, paired, bias, second_bias, out, epilogue_args, row, column, M, N, FIRST, REST, GATED, False
                )
            doubts, block = (doubts >> 1) & 0x7FFFFFFF, block + 1


@triton.jit
def dense_product(
    a, a_scales, a_wide, a_m, a_k, b0, bias0, scales0, wide0, n0, k0, b1, bias1, scales1, wide1, n1, k1,
    b2, bias2, scales2, wide2, n2, k2, out0, out1, out2, epilogue_args, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, WIDE_K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr,
    GATED: tl.constexpr, TURNED: tl.constexpr, TMA: tl.constexpr, TMA_OUT: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """One tile a program; or `PROGRAMS` that stay, and load their next tile's operands during an epilogue.

    A narrowed operand comes with its scales, and with the `wide` float32 one and its steps. The output has REST
    further columns, of which FIRST come before the result.
    """
    SECOND: tl.constexpr = (N0 + BN - 1) // BN * BN
    THIRD: tl.constexpr = SECOND + (N1 + BN - 1) // BN * BN
    if PROGRAMS:
        for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N0, BN), PROGRAMS, flatten=True):
            top, left = corner(tile, M, N0, BM, BN)
            dense_tile(
                a, a_scales, a_wide, a_m, a_k, b0, bias0, scales0, wide0, n0, k0, b1, bias1, scales1, wide1, n1, k1,
                out0, epilogue_args, top, left, M, N0, K, WIDE_K, BM, BN, BK, FIRST, REST, GATED, TURNED, TMA, TMA_OUT,
            )  # fmt: skip
    else:
        top, left = corner(tl.program_id(0), M, THIRD + N2, BM, BN)
        b, out, N = b0, out0, N0
        if N1 > 0:
            which = (left >= SECOND).to(tl.int32) + (left >= THIRD).to(tl.int32)
            left -= pick(which, 0, SECOND, THIRD)
            b, out, N = pick(which, b0, b1, b2), pick(which, out0, out1, out2), pick(which, N0, N1, N2)
            if bias0 is not None:
                bias0 = pick(which, bias0, bias1, bias2)
            if a_scales is not None:
                scales0, wide0 = pick(which, scales0, scales1, scales2), pick(which, wide0, wide1, wide2)
                n0, k0 = pick(which, n0, n1, n2), pick(which, k0, k1, k2)
        dense_tile(
            a, a_scales, a_wide, a_m, a_k, b, bias0, scales0, wide0, n0, k0, b1, bias1, scales1, wide1, n1, k1,
            out, epilogue_args, top, left, M, N, K, WIDE_K, BM, BN, BK, FIRST, REST, GATED, TURNED, TMA, TMA_OUT,
        )  # fmt: skip


def narrow(x):
    """Packed float16 rows, and a scale for each. Inductor can fuse this into what makes `x`."""
    rows, scales = scaled_rows(x)
    return packed(rows.to(torch.float16)), scales


def dense_arguments(block, rows, scales=None, wide=None):
    """An operand's, for the kernel. With a `block`, it is read through TMA."""
    steps = (0, 0) if wide is None else wide.stride()
    return TensorDescriptor.from_tensor(rows, block) if block else rows, scales, wide, *steps


def dense(
    a, weights, biases, widths, dtype, epilogue_args, turned=False, within=None,
    *, BM, BN, BK, TMA, PROGRAMS, WARPS, STAGES,
):  # fmt: skip
    """An operand is (rows,), which are `packed`; or (rows, scales, x), from `narrow(x)`. A gated pair has one width.

    `within` is the result's first column in a wider output, and that one's width. A tile may spill into the columns
    that follow, so they must be filled afterwards.
    """
    (m, k), gated, narrowed = a[0].shape, len(widths) < len(weights), len(a) > 1
    first, rest = (within[0], within[1] - widths[0]) if within else (0, 0)
    outs = [a[0].new_empty((m, n + rest), dtype=dtype) for n in widths]
    targets, tiles = [*outs, None, None][:3], triton.cdiv(m, BM) * sum(triton.cdiv(n, BN) for n in widths)
    aligned = all(n % 8 == 0 for n in (widths[0], first, rest))
    tma_out = TMA and len(widths) == 1 and aligned and not narrowed and dtype != torch.float32
    if tma_out:
        targets[0] = TensorDescriptor.from_tensor(outs[0], [BM, BN // 2])
    operands = [*dense_arguments(TMA and [BM, BK], *a)]
    for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
        rows, *others = dense_arguments(TMA and ([BK, BN] if turned else [BN, BK]), *weight)
        operands += [rows, bias, *others]
    operands += [None] * 6 * (3 - len(weights))
    dense_product[(PROGRAMS or tiles,)](
        *operands, *targets, *epilogue_args, m, *[*widths, 0, 0][:3], k, a[-1].shape[1],
        BM, BN, BK, first, rest, gated, turned, TMA, tma_out, PROGRAMS, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return outs
