"""y = relu(x), for a contiguous x. It is exact, and keeps NaN."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def relu(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(y + at, tl.where(value < 0, 0.0, value), at < n)


def run(x):
    y = x.new_empty(x.shape)
    relu[(triton.cdiv(x.numel(), 512),)](x, y, x.numel(), BLOCK=512)
    return y
