"""What the tests of the convolution rules share."""

import torch
import torch.nn.functional as F
from msgspec import structs

from tests.proposals import environment

TF32 = environment("x86_64")
IEEE = structs.replace(TF32, precision={"matmul": "ieee", "conv": "ieee"})


def normal(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def meta(*shapes, dtype=torch.float32):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def error(case, result):
    exact = case.exact()
    return ((result - exact).abs().max() / exact.abs().max()).item()


# Each has a stride at which the convolution is transposed, or 0.
TAILS = {
    "residual": (2, lambda y, s: F.gelu(y + s) * y),
    "softmax": (3, lambda y, s: (y.softmax(1) + s).sigmoid()),
    "softmax_then_pools": (0, lambda y, s: F.max_pool2d(F.max_pool2d((y + s).log_softmax(1), (2, 1)), (1, 2))),
    "every_stage": (2, lambda y, s: (F.avg_pool2d(y.tanh(), 2).relu().softmax(1) * s[..., :1, :1]).max(1)[0]),
    "least_channel": (0, lambda y, s: y.min(1, keepdim=True)[0]),
    "logsumexp": (2, lambda y, s: y.logsumexp(1)),
    "channel_mean": (0, lambda y, s: y.relu().mean(1)),
    "one_axis": (1, lambda y, s: y.amin(-2) + s[:, :, 0]),
    "pixel_mean": (2, lambda y, s: F.adaptive_avg_pool2d(y.exp(), 1)),
    "sample_sum": (0, lambda y, s: F.max_pool2d(y, 2).sigmoid().sum((1, 2, 3))),
}
