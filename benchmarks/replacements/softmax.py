"""y[M, N] = softmax(x[M, N]) along N, one contiguous row a program."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_row(x: tl.tensor, y: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * N + columns
    row = tl.load(x + offsets, columns < N, float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0), columns < N)


def run(x: torch.Tensor) -> torch.Tensor:
    rows, columns = x.shape
    y = torch.empty_like(x)
    softmax_row[(rows,)](x, y, columns, triton.next_power_of_2(columns), num_warps=2)
    return y
