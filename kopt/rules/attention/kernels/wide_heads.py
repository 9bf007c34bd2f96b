"""float32 attention over q[B, H, M, D], k[B, H, N, D] and v[B, H, N, E], for heads too wide to keep in registers.

Each product is a split product, and has its error. The scores go through memory, and Inductor makes the mask, the
softmax and the split of its result one pass over them. A row with no keys gives zeros.
"""

import torch

from kopt.rules.attention.kernels.centres import centre_of
from kopt.rules.attention.kernels.wide_masks import with_masks
from kopt.rules.kernels.halves import split, split_fused
from kopt.rules.kernels.split_tiles import multiply


def attend_in_steps(q, k, v, bias=None, *, SCALE, CAUSAL, HEADS_INSIDE, **tiling):
    """With HEADS_INSIDE, the result lies in memory as [B, M, H, E], as that of the fused calls does."""
    (batch, heads, m, _), (n, e) = q.shape, v.shape[2:]
    k = k - centre_of(k) * (1 - 2**-20)  # no key becomes 0, which an infinite query would turn into a NaN
    scores = multiply((q, *split(q)), (k, *split(k)), (batch * heads, m, n), (), alpha=SCALE, **tiling).view(
        batch, heads, m, n
    )
    weights = torch.ops.aten._safe_softmax.default(with_masks(scores, bias, CAUSAL), -1)
    left = weights, *(split_fused(weights) if n % 32 == 0 else split(weights))
    right = v.mT, *split(v.mT)
    out = multiply(left, right, (batch * heads, m, e), (), heads=heads if HEADS_INSIDE else 1, **tiling)
    return out.view(batch, m, heads, e).transpose(1, 2) if HEADS_INSIDE else out.view(batch, heads, m, e)
