"""Triton kernels and their launchers, in the styles that people write them."""

import torch
import triton
import triton.language as tl
from triton import language

SLOPE = tl.constexpr(0.25)


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def add(x, y):
    out = torch.empty_like(x)
    add_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), BLOCK=32)
    return out


def add_in_place(x, y):
    add_kernel[(triton.cdiv(x.numel(), 32),)](x, y, x, x.numel(), 32)
    return x * 2


@torch.library.triton_op("kopt_tests::add", mutates_args=())
def add_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(add_kernel)[(triton.cdiv(x.numel(), 32),)](x, y, out, x.numel(), 32)
    return out


class Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return add(x, y)


@triton.jit
def leak(value):
    return tl.where(value > 0, value, value * SLOPE)


@triton.autotune([triton.Config({"BLOCK": 16}, num_warps=2), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def leaky_kernel(x, bias, out, n, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(axis=0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    if bias is not None:
        value += tl.load(bias + at, mask=at < n)
    tl.store(out + at, leak(value.to(DTYPE)), mask=at < n)


def autotuned(x):
    out = torch.empty_like(x)
    leaky_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, None, out, x.numel(), tl.float32)
    return out


@triton.jit
def unmasked_kernel(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    language.store(out + at, -tl.load(x + at))


def unmasked(x):
    out = torch.empty_like(x)
    unmasked_kernel[(x.numel() // 8,)](x, out, 8)
    return out


@triton.jit
def total_kernel(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, mask=at < n, other=0.0)))


def atomic_total(x):
    total = x.new_zeros(1)
    total_kernel[(triton.cdiv(x.numel(), 16),)](x, total, x.numel(), 16)
    return total


@triton.jit
def centre_kernel(x, out, means, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + at, mask=at < width, other=0.0)
    mean = tl.sum(values) / width
    tl.store(means + row, mean)
    tl.store(out + row * width + at, values - mean, mask=at < width)


def whole_rows(x):
    out, means = torch.empty_like(x), x.new_empty(len(x))
    centre_kernel[(len(x),)](x, out, means, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out, means


@triton.jit
def transpose_kernel(x, out, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    across = tl.cdiv(N, BLOCK_N)
    row, column = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    source = tl.make_block_ptr(x, (M, N), (N, 1), (row, column), (BLOCK_M, BLOCK_N), (1, 0))
    target = tl.make_block_ptr(out, (N, M), (M, 1), (column, row), (BLOCK_N, BLOCK_M), (1, 0))
    tl.store(target, tl.trans(tl.load(source, boundary_check=(0, 1))), boundary_check=(0, 1))


def flat_grid(x):
    m, n = x.shape
    out = x.new_empty(n, m)
    transpose_kernel[(triton.cdiv(m, 4) * triton.cdiv(n, 8),)](x, out, m, n, 4, 8)
    return out


@triton.jit
def product_kernel(a, b, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision="ieee"))


def product(a, b):
    out = torch.empty_like(a)
    product_kernel[(1,)](a, b, out)
    return out


@triton.jit
def printing_kernel(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.static_print(BLOCK)
    tl.store(out + at, tl.load(x + at))


def outside_the_allow_list(x):
    out = x.new_empty(8)
    printing_kernel[(1,)](x, out, 8)
    return out


class Residual(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.eval()

    def forward(self, x):
        return add(self.linear(x), x).relu()
