"""Powers of two that bring float32 values into float16's range. Infinities and NaNs do not count towards a peak."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch


def finite_peaks(x, dims=-1):
    return torch.where(x.abs() < float("inf"), x.abs(), 0.0).amax(dims).contiguous()


def scaled_rows(x):
    """x = rows * root**2, with each row's peak in [2**13, 2**15). Inductor can fuse this into what makes `x`."""
    exponent = (((finite_peaks(x).view(torch.int32) >> 23) - 140) >> 1).clamp(min=-63)
    rows = x * ((127 - 2 * exponent) << 23).view(torch.float32)[..., None]
    return rows, ((127 + exponent) << 23).view(torch.float32)
