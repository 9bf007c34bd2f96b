"""outs = epilogue(a[M, K] @ b[N, K].T + bias) in tiles, from 16-bit operands, added up in float32.

With a second weight, the epilogue gets both products. With several widths, `b` is as many weights one above the other,
and each has an output. The error is that of a 16-bit cuBLAS product that is rounded only after the epilogue.

`narrow` makes such an operand of float32 rows. float16 has TF32's 11 bits, and a scale for each row gives it the range:
an element within 2**27 of its row's largest finite magnitude is rounded just as to TF32, and a smaller one is kept to
2**-38 of that magnitude.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.rules.kernels.hooks import epilogue
from kopt.rules.kernels.scaling import scaled_rows
from kopt.rules.kernels.tiles import corner, fetch


@triton.jit
def dense_affine(total, a_roots, b_roots, bias, m, n, M, N):
    if a_roots is not None:
        # Two equal factors, each in range, overflow or underflow only where the result does.
        root = tl.load(a_roots + m, m < M, 0.0) * tl.load(b_roots + n, n < N, 0.0)
        total = total * root * root
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0)
    return total


@triton.jit
def dense_store(out, value, m, left, M, START: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr):
    if (left + BN > START) & (left < START + WIDTH):
        n = (left - START + tl.arange(0, BN))[None, :]
        tl.store(out + m.to(tl.int64) * WIDTH + n, value, (m < M) & (n >= 0) & (n < WIDTH))


@triton.jit
def dense_finish(
    total, other, a_roots, b_roots, bias, out0, out1, out2, epilogue_args, top, left, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    GATED: tl.constexpr, TMA_OUT: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = N0 + N1 + N2
    m, n = (top + tl.arange(0, BM))[:, None], (left + tl.arange(0, BN))[None, :]
    total = dense_affine(total, a_roots, b_roots, bias, m, n, M, N)
    if GATED:
        other = dense_affine(other, a_roots, b_roots, bias, m, N + n, M, 2 * N)
        total = epilogue(total, other, epilogue_args, m, n, M, N)
    else:
        total = epilogue(total, epilogue_args, m, n, M, N)
    if TMA_OUT:
        out0.store([top, left], total.to(out0.dtype))
    elif out1 is None:
        tl.store(out0 + m.to(tl.int64) * N + n, total, (m < M) & (n < N))
    else:
        total = total.to(out0.dtype.element_ty)
        dense_store(out0, total, m, left, M, 0, N0, BN)
        dense_store(out1, total, m, left, M, N0, N1, BN)
        if out2 is not None:
            dense_store(out2, total, m, left, M, N0 + N1, N2, BN)


@triton.jit
def dense_tile(
    tile, a, b, second, a_roots, b_roots, bias, out0, out1, out2, epilogue_args, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr, TMA_OUT: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = N0 + N1 + N2
    top, left = corner(tile, M, N, BM, BN)
    total, other = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        rows = fetch(a, top, k, M, K, BM, BK, TMA, True)
        total = tl.dot(rows, fetch(b, left, k, N, K, BN, BK, TMA, True).T, total)
        if second is not None:
            other = tl.dot(rows, fetch(second, left, k, N, K, BN, BK, TMA, True).T, other)
    # Half a tile at a time needs fewer registers and less shared memory, and one half's store hides behind the other.
    totals = tl.split(total.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    others = tl.split(other.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    for half in tl.static_range(2):
        dense_finish(
            totals[half], others[half], a_roots, b_roots, bias, out0, out1, out2, epilogue_args, top,
            left + half * (BN // 2), M, N0, N1, N2, BM, BN // 2, second is not None, TMA_OUT,
        )  # fmt: skip


@triton.jit
def dense_product(
    a, b, second, a_roots, b_roots, bias, out0, out1, out2, epilogue_args, M,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, TMA: tl.constexpr, TMA_OUT: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """One tile a program; or `PROGRAMS` that stay, and load their next tile's operands during an epilogue."""
    if PROGRAMS:
        for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N0 + N1 + N2, BN), PROGRAMS, flatten=True):
            dense_tile(
                tile, a, b, second, a_roots, b_roots, bias, out0, out1, out2, epilogue_args, M,
                N0, N1, N2, K, BM, BN, BK, TMA, TMA_OUT,
            )  # fmt: skip
    else:
        dense_tile(
            tl.program_id(0), a, b, second, a_roots, b_roots, bias, out0, out1, out2, epilogue_args, M,
            N0, N1, N2, K, BM, BN, BK, TMA, TMA_OUT,
        )  # fmt: skip


def packed(x):
    """Rows one after another, each starting on 16 bytes. No copy, if they already do."""
    if x.shape[1] % 8:
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % 8))
    return x.contiguous().view(-1).view(x.shape)


def narrow(x):
    """float16 rows and a root for each, with x = rows * root**2. Inductor can fuse this into what makes `x`."""
    rows, roots = scaled_rows(x)
    return packed(rows.to(torch.float16)), roots


def dense(
    a, b, widths, dtype, epilogue_args, second=None, roots=(None, None), bias=None,
    *, BM, BN, BK, TMA, PROGRAMS, WARPS, STAGES,
):  # fmt: skip
    """The operands are `packed`. `bias` and the weights' roots run over all columns, those of `second` last."""
    m, k = a.shape
    outs = [a.new_empty((m, n), dtype=dtype) for n in widths]
    targets, tiles = [*outs, None, None][:3], triton.cdiv(m, BM) * triton.cdiv(sum(widths), BN)
    tma_out = TMA and len(widths) == 1 and widths[0] % 8 == 0 and dtype != torch.float32
    if TMA:
        a, b = TensorDescriptor.from_tensor(a, [BM, BK]), TensorDescriptor.from_tensor(b, [BN, BK])
        second = None if second is None else TensorDescriptor.from_tensor(second, [BN, BK])
    if tma_out:
        targets[0] = TensorDescriptor.from_tensor(outs[0], [BM, BN // 2])
    dense_product[(PROGRAMS or tiles,)](
        a, b, second, *roots, bias, *targets, *epilogue_args, m, *[*widths, 0, 0][:3], k,
        BM, BN, BK, TMA, tma_out, PROGRAMS, num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return outs
