"""out[M, first : first + N] = x[M, N], which is exact. Inductor would copy all of `out` for such an assignment."""

import triton
import triton.language as tl


@triton.jit
def copy_columns(out, x, M, N: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr):
    BN: tl.constexpr = 4096 // BM
    blocks = (N + BN - 1) // BN
    m = (tl.program_id(0) // blocks * BM + tl.arange(0, BM))[:, None].to(tl.int64)
    n = (tl.program_id(0) % blocks * BN + tl.arange(0, BN))[None, :]
    inside = (m < M) & (n < N)
    tl.store(out + m * WIDTH + FIRST + n, tl.load(x + m * N + n, inside), inside)


def fill_columns(out, x, first):
    (m, width), n = out.shape, x.shape[-1]
    rows = 4096 // min(256, triton.next_power_of_2(n))
    copy_columns[(triton.cdiv(m, rows) * triton.cdiv(n, 4096 // rows),)](out, x.contiguous(), m, n, first, width, rows)
