"""y = gelu(x), for a contiguous x, by way of erf in float32."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def gelu(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    share = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    tl.store(y + at, value * share, at < n)


def run(x):
    y = x.new_empty(x.shape)
    gelu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y
