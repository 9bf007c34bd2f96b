"""The layouts of a convolution's operands."""

import torch


def channels_last(x):
    """x[N, C, *size] with its channels innermost. Nothing is copied if they already are."""
    if x.dim() == 3:
        return x.mT.contiguous().mT
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


def swapped(weight, groups):
    """Between a transposed convolution's [C_in, C_out / groups, ...] and [C_out, C_in / groups, ...], either way."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def untransposed(weight, groups):
    """A transposed convolution's weight as that of the plain one which does its work."""
    return swapped(weight, groups).flip(list(range(2, weight.dim())))
