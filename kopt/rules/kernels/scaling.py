"""Powers of two that bring float32 values into float16's range. Infinities and NaNs do not count towards a peak."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch


def finite_peaks(x, dims=-1):
    return torch.where(x.abs() < float("inf"), x.abs(), 0.0).amax(dims).contiguous()
