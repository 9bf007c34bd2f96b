"""16-bit attention over q[B, H, M, D], k[B, H, N, D] and v[B, H, N, E], for heads too wide to keep in registers.

cuBLAS takes both products, and gives them in float32. Only the weights are rounded, before they are divided by their
sum, so the error is that of a fused kernel. A row with no keys gives zeros.
"""

import torch

from kopt.rules.attention.kernels.wide_masks import with_masks


def product_in_float32(a, b):
    left, right = a.flatten(0, 1), b.flatten(0, 1)
    made = torch.bmm(left, right, out_dtype=torch.float32) if a.is_cuda else left.float() @ right.float()
    return made.unflatten(0, a.shape[:2])


def attend_by_products(q, k, v, bias=None, *, SCALE, CAUSAL, HEADS_INSIDE):
    """With HEADS_INSIDE, the result lies in memory as [B, M, H, E], as that of the fused calls does."""
    scores = with_masks(product_in_float32(q, k.mT) * SCALE, bias, CAUSAL)
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top == float("-inf"), 0.0)
    # Fused with the scale, the subtraction would not cancel a huge maximum.
    weights = torch.where(scores == top, top - top, scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    out = (product_in_float32(weights.to(v.dtype), v) / total.masked_fill(total == 0, 1.0)).to(v.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if HEADS_INSIDE else out
