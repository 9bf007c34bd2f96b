"""What all the keys k[..., N, D] of a head have in common. A softmax over the keys is the same without it.

In each channel it is the value nearest to 0 if all have one sign, and otherwise 0. So taking it away makes no key
larger, and spares the scores the rounding of a large offset. The first few keys usually show both signs, and the rest
are then not read.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def find_centres(
    k, centres, N, B1, B2, k0, k1, k2, row_step, column_step, D: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    across: tl.constexpr = (D + 15) // 16
    batch, d = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * 16 + tl.arange(0, 16)
    k += batch // B2 // B1 * k0 + batch // B2 % B1 * k1 + batch % B2 * k2 + d.to(tl.int64)[None, :] * column_step
    # Past the end, the last key is read again.
    keys = tl.load(k + tl.minimum(tl.arange(0, 32), N - 1).to(tl.int64)[:, None] * row_step, (d < D)[None, :], 0.0)
    low, high = tl.min(keys.to(tl.float32), 0), tl.max(keys.to(tl.float32), 0)
    if tl.min(((low <= 0) & (high >= 0)).to(tl.int32)) == 0:
        for start in range(32, N, ROWS):
            n = tl.minimum(start + tl.arange(0, ROWS), N - 1).to(tl.int64)
            more = tl.load(k + n[:, None] * row_step, (d < D)[None, :], 0.0).to(tl.float32)
            low, high = tl.minimum(low, tl.min(more, 0)), tl.maximum(high, tl.max(more, 0))
    centre = tl.maximum(low, 0.0) + tl.minimum(high, 0.0)
    # A key that is not finite may be masked, so it must not reach the others.
    tl.store(centres + batch * D + d, tl.where(tl.abs(centre) < float("inf"), centre, 0.0), d < D)


def centre_of(k):
    """[..., 1, D], for up to three batch dimensions."""
    (b0, b1, b2, n, d), steps = (1, 1, 1, *k.shape)[-5:], (0, 0, 0, *k.stride())[-5:]
    centres = k.new_empty((*k.shape[:-2], 1, d), dtype=torch.float32)
    rows = min(512, triton.next_power_of_2(max(n - 32, 32))) if isinstance(n, int) else 512
    find_centres[(b0 * b1 * b2 * triton.cdiv(d, 16),)](k, centres, n, b1, b2, *steps, d, rows)
    return centres
