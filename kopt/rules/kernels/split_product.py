"""One tile of a[B, M, K] @ b[B, N, K].T, from split operands, on float16 tensor cores.

Of the four products of halves, lo * lo is dropped: it is at most 2**-22 of its term. Tensor cores truncate as they add,
so hi * hi is added up outside them every BK steps of K; the two cross products are 2**11 times smaller and stay inside.
The error is that of a float32 sum of K / BK terms, plus about 2**-20 * sum(|a| * |b|) at worst. An element that lost
bits to its row's scale adds up to 2**-35 of its other factor, which `in_doubt` holds under 2**-20 * sum(|a| * |b|).
"""

import triton
import triton.language as tl

from kopt.rules.kernels.tiles import fetch


@triton.jit
def three_products(
    a_hi, a_lo, a_first, a_rows, b_hi, b_lo, b_first, b_rows, start, stop, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The tile's sum from `start` to `stop` of K, before its roots are applied; and its size, for `in_doubt`.

    The cross products add up to at most 2 * sum(|a| * |b|), and all but never cancel where the sum does.
    """
    total, cross = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for k in range(start, stop, BK):
        ah = fetch(a_hi, a_first, k, a_rows, K, BM, BK, TMA)
        bh = fetch(b_hi, b_first, k, b_rows, K, BN, BK, TMA)
        al = fetch(a_lo, a_first, k, a_rows, K, BM, BK, TMA)
        bl = fetch(b_lo, b_first, k, b_rows, K, BN, BK, TMA)
        # In this order the cross products hide the addition. Triton would fold a plain `+` back into the dot.
        main = tl.dot(ah, bh.T)
        cross = tl.dot(ah, bl.T, tl.dot(al, bh.T, cross))
        total = tl.fma(main, 1.0, total)
    total += cross * (1.0 / 2048.0)
    return total, tl.abs(total) + 0.5 * tl.abs(cross)
