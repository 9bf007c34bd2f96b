"""A fused attention call's masks, on scores [B, H, M, N] that are in memory."""

import torch


def with_masks(scores, bias, causal):
    if bias is not None:
        scores = scores + bias
    if causal:
        m, n = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
        scores = scores.masked_fill(n > m[:, None], float("-inf"))
    return scores
