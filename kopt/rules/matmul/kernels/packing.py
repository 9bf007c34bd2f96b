"""The layout in which a product reads an operand."""

import torch


def packed(x):
    """Rows one after another, each starting on 16 bytes. No copy, if they already do."""
    if x.shape[1] % 8:
        x = torch.nn.functional.pad(x, (0, -x.shape[1] % 8))
    return x.contiguous().view(-1).view(x.shape)
