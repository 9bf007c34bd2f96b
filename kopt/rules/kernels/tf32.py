"""Rounds float32 to TF32, as cuDNN does. Tensor cores would truncate it."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def to_tf32(x):
    return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)
