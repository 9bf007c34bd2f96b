"""The largest of each row of x[M, N], and its index. A NaN wins, and the first of equals. ROWS divides M."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl


@triton.jit
def row_max(x, values, indices, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    value = tl.load(x + rows[:, None] * N + columns, columns < N, float("-inf"))
    is_nan = value != value
    peak = tl.max(tl.where(is_nan, float("-inf"), value), 1) + tl.sum(tl.where(is_nan, value, 0.0), 1)
    found = tl.min(tl.where((value == peak[:, None]) | is_nan, columns, N), 1)
    tl.store(values + rows, peak)
    tl.store(indices + rows, found)


def run(x):
    rows, width = x.shape
    values, indices = x.new_empty(rows), x.new_empty(rows, dtype=torch.int64)
    row_max[(rows // 16,)](x, values, indices, width, 16, triton.next_power_of_2(width))
    return values, indices
