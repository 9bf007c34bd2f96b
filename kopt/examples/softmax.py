"""A Triton softmax that walks each row twice, in small steps."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, y, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * width
    peak, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, mask=at < width, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, mask=at < width)
        tl.store(y + row + at, tl.exp(values - peak) / total, mask=at < width)


def softmax(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1], BLOCK=64)
    return y


def factory():
    return softmax, (torch.randn((4096, 8192) if torch.get_default_device().type == "cuda" else (2, 70)),)
