"""Rounds float32 to TF32, as cuDNN does. Tensor cores would truncate it."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl


@triton.jit
def to_tf32(x):
    return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


def rounded_weight(w):
    """A contiguous copy where needed, in TF32 if it is float32."""
    w = w.contiguous()
    if w.dtype == torch.float32:
        w = torch.where(w == w, ((w.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), w)
    return w
