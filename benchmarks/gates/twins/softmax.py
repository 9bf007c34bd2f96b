"""y[M, N] = softmax(x[M, N]) along N, one row a program, in float32."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def softmax(x, y, N: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + columns
    row = tl.load(x + at, columns < N, float("-inf"))
    weights = tl.exp(row - tl.max(row))
    result = weights / tl.sum(weights)
    tl.store(y + at, result, columns < N)


def run(x):
    rows, width = x.shape
    y = x.new_empty(x.shape)
    softmax[(rows,)](x, y, width, triton.next_power_of_2(width), num_warps=16)
    return y
