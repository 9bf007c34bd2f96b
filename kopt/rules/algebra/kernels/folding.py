"""Linear steps after a product or convolution, applied to its weight [C_out, ...], its bias [C_out] and its input.

Weights are changed in float64 and rounded once. The input is summed in a wider type than its own.
"""

import torch


def channel_vector(x):
    """One value for each output channel, or one for all."""
    return x.to(torch.float64).reshape(-1)


def channel_scaled(weight, bias, factor):
    factor = factor * torch.ones_like(bias)
    return weight * factor.view(-1, *[1] * (weight.dim() - 1)), bias * factor


def channels_summed(weight, bias, groups):
    """One output channel that reads every input channel."""
    return weight.unflatten(0, (groups, -1)).sum(1).flatten(0, 1)[None], bias.sum(0, keepdim=True)


def mix_along(x, axis, table):
    """result[i] = sum(table[i, j] * x[j]) along one axis. Where the table holds 0, a NaN does not pass."""
    table = table.view(*table.shape, *[1] * (x.dim() - axis - 1))
    return torch.where(table != 0, x.unsqueeze(axis) * table, 0).sum(axis + 1)


def tap_sums(x, axis, start, stop, period, table):
    """For each row of the table, the sum of what one tap meets along an axis, in the table's type.

    The columns are the positions before `start`, the places in the period up to `stop`, and the positions after it.
    """
    inner = x.narrow(axis, start, stop - start).unflatten(axis, (-1, period)).sum(axis, dtype=table.dtype)
    sums = mix_along(inner, axis, table[:, start : start + period])
    for first, columns in ((0, table[:, :start]), (stop, table[:, start + period :])):
        if columns.shape[1]:
            sums = sums + mix_along(x.narrow(axis, first, columns.shape[1]), axis, columns)
    return sums


def axes_to_channels(x, axes):
    """Moves these spatial axes into the channels, behind them, so that groups stay whole."""
    return x.movedim(axes, tuple(range(2, 2 + len(axes)))).flatten(1, 1 + len(axes))


def by_group(x, groups):
    """x[N, groups * K] as [groups, N, K]."""
    return x.unflatten(1, (groups, -1)).transpose(0, 1)
