"""out[B, M, N] = alpha * a[B, M, K] @ b[B, N, K].T + beta * bias, from split operands, on float16 tensor cores.

Of the four products of halves, lo * lo is dropped: it is at most 2**-22 of its term. Tensor cores truncate as they add,
so hi * hi is added up outside them every BK steps of K; the two cross products are 2**11 times smaller and stay inside.
The error is that of a float32 sum of K / BK terms, plus about 2**-20 * sum(|a| * |b|) at worst, while each row of `a`
and `b` spans less than 2**27.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def place(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's batch, first row and first column. Tiles run down bands of 8, to share operands through L2."""
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = tile // (down * across), tile % (down * across)
    top, tile = tile // (8 * across) * 8, tile % (8 * across)
    height = tl.minimum(down - top, 8)
    return batch, (top + tile % height) * BM, tile // height * BN


@triton.jit
def fetch(x, first, k, rows, K, ROWS: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    # Rows past a matrix's end need no mask: they reach only results that are never stored.
    if TMA:
        block = x.load([first, k])
    else:
        row = tl.minimum(first + tl.arange(0, ROWS), rows - 1).to(tl.int64)
        block = tl.load(x + row[:, None] * K + (k + tl.arange(0, BK))[None, :])
    return block


@triton.jit
def finish(
    total, a_root, b_roots, bias, out, batch, top, left, M, N, ALPHA: tl.constexpr, BETA: tl.constexpr,
    BIAS_M: tl.constexpr, BIAS_N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STRIP: tl.constexpr,
    TMA: tl.constexpr,
):  # fmt: skip
    """Scales and stores a tile, STRIP columns at a time: the loads in flight leave little shared memory."""
    if BN > STRIP:
        halves = tl.split(total.reshape(BM, 2, BN // 2).permute(0, 2, 1))
        for i in tl.static_range(2):
            finish(
                halves[i], a_root, b_roots, bias, out, batch, top, left + i * (BN // 2), M, N, ALPHA, BETA,
                BIAS_M, BIAS_N, BM, BN // 2, STRIP, TMA,
            )  # fmt: skip
    else:
        m, n = top + tl.arange(0, BM), left + tl.arange(0, BN)
        inside = (m < M)[:, None] & (n < N)[None, :]
        # Two equal factors, each in range, overflow or underflow only where the result does.
        root = a_root[:, None] * tl.load(b_roots + n, n < N)[None, :]
        total = total * root * root
        if ALPHA != 1:
            total *= ALPHA
        if BETA != 0 and BIAS_M == 0:
            total += BETA * tl.load(bias + n.to(tl.int64) * BIAS_N, n < N)[None, :]
        elif BETA != 0:
            total += BETA * tl.load(bias + m.to(tl.int64)[:, None] * BIAS_M + n.to(tl.int64)[None, :] * BIAS_N, inside)
        if TMA:
            out.store([batch, top, left], total.reshape(1, BM, BN))
        else:
            tl.store(out + (batch * M + m).to(tl.int64)[:, None] * N + n[None, :], total, inside)


@triton.jit
def split_product(
    a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, bias, out, tiles, M, N, K, a_rows, b_rows,
    ALPHA: tl.constexpr, BETA: tl.constexpr, BIAS_M: tl.constexpr, BIAS_N: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STRIP: tl.constexpr,
    TMA_IN: tl.constexpr, TMA_OUT: tl.constexpr,
):  # fmt: skip
    """One flat loop over a program's tiles and their steps, so that the next tile loads while this one is stored."""
    programs, steps = tl.num_programs(0), tl.cdiv(K, BK)
    a_step, b_step = tl.where(a_rows > M, M, 0), tl.where(b_rows > N, N, 0)
    # Loads run ahead of stores, so each has its own count of tiles.
    loading, storing = tl.program_id(0) - programs, tl.program_id(0)
    step, a_first, b_first = steps - 1, 0, 0
    total, cross = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for _ in range(tl.cdiv(tiles - storing, programs) * steps):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            loading += programs
            batch, top, left = place(loading, M, N, BM, BN)
            a_first, b_first = batch * a_step + top, batch * b_step + left
        ah = fetch(a_hi, a_first, step * BK, a_rows, K, BM, BK, TMA_IN)
        bh = fetch(b_hi, b_first, step * BK, b_rows, K, BN, BK, TMA_IN)
        al = fetch(a_lo, a_first, step * BK, a_rows, K, BM, BK, TMA_IN)
        bl = fetch(b_lo, b_first, step * BK, b_rows, K, BN, BK, TMA_IN)
        # In this order the cross products hide the addition. Triton would fold a plain `+` back into the dot.
        main = tl.dot(ah, bh.T)
        cross = tl.dot(ah, bl.T, tl.dot(al, bh.T, cross))
        total = tl.fma(main, 1.0, total)
        if step == steps - 1:
            batch, top, left = place(storing, M, N, BM, BN)
            m = top + tl.arange(0, BM)
            a_root = tl.load(a_roots + batch * a_step + m, m < M)
            # The empty dot waits for `cross`, and the opaque zeros below stay inside this branch. Without either,
            # ptxas sees an accumulator touched in flight and makes every wgmma in the loop synchronous.
            cross = tl.dot(tl.zeros((BM, 16), tl.float16), tl.zeros((16, BN), tl.float16), cross)
            total += cross * (1.0 / 2048.0)
            finish(
                total, a_root, b_roots + batch * b_step, bias, out, batch, top, left, M, N, ALPHA, BETA,
                BIAS_M, BIAS_N, BM, BN, STRIP, TMA_OUT,
            )  # fmt: skip
            storing += programs
            total, cross = tl.where(storing < 0, total, 0.0), tl.where(storing < 0, cross, 0.0)


def multiply(a, b, shape, bias=None, alpha=1.0, beta=0.0, *, BM, BN, BK, STRIP, TMA, PROGRAMS, WARPS, STAGES):
    """`a` and `b` are (hi, lo, roots), of one matrix or of B. PROGRAMS = 0 gives each tile its own program.

    Without TMA, which reads zeros past a row's end, BK must divide the padded K.
    """
    (a_hi, a_lo, a_roots), (b_hi, b_lo, b_roots), (batch, m, n) = a, b, shape
    k, tiles = a_hi.shape[1], batch * triton.cdiv(m, BM) * triton.cdiv(n, BN)
    out = a_roots.new_empty(shape)
    if TMA:
        a_hi, a_lo = (TensorDescriptor.from_tensor(x, [BM, BK]) for x in (a_hi, a_lo))
        b_hi, b_lo = (TensorDescriptor.from_tensor(x, [BN, BK]) for x in (b_hi, b_lo))
    tma_out = TMA and n % 4 == 0
    target = TensorDescriptor.from_tensor(out, [1, BM, STRIP]) if tma_out else out
    bias_steps = (0, 0) if bias is None else bias.expand(m, n).stride()
    split_product[(min(PROGRAMS or tiles, tiles),)](
        a_hi, a_lo, a_roots, b_hi, b_lo, b_roots, b_roots if bias is None else bias, target,
        tiles, m, n, k, len(a_roots), len(b_roots), alpha, beta, *bias_steps, BM, BN, BK, STRIP, TMA, tma_out,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return out
