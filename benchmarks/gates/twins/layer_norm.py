"""y[M, N] = layer_norm(x[M, N]), with the variance taken about the mean. ROWS divides M."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import triton
import triton.language as tl


@triton.jit
def layer_norm(x, gain, bias, y, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + columns, columns < N
    value = tl.load(x + at, inside, 0.0)
    mean = tl.sum(value, 1, keep_dims=True) / N
    centred = tl.where(inside, value - mean, 0.0)
    variance = tl.sum(centred * centred, 1, keep_dims=True) / N
    result = centred * tl.rsqrt(variance + 1e-5)
    result *= tl.load(gain + columns, inside)
    result += tl.load(bias + columns, inside)
    tl.store(y + at, result, inside)


def run(x, gain, bias):
    rows, width = x.shape
    y = x.new_empty(x.shape)
    layer_norm[(rows // 8,)](x, gain, bias, y, width, 8, triton.next_power_of_2(width))
    return y
