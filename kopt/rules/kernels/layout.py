"""x[N, C, *size] with its channels innermost. Nothing is copied if they already are."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch


def channels_last(x):
    if x.dim() == 3:
        return x.mT.contiguous().mT
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)
