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


def _scaled_channel(x, w):
    x[:, 1], w[:, 1] = 1e18, w[:, 1] * 1e-18


def _ignored_channel(x, w):
    x[:, 1], w[:, 1] = -1e18, 0


def _huge_pixel(x, w):
    x[-1, 1, 2, 3] = 1e18


def _fill(x, w):
    x[-1, :, :, :2] = -1e30


def _lowest_fill(x, w):
    x[-1, :, :, :2] = torch.finfo(torch.float32).min
    w *= 2**-10


def _huge_weight(x, w):
    x[:, 1], w[2, 1, 0, 0] = 0, 1e18


def _huge_on_both_sides(x, w):
    x[:, 0], w[:, 0] = 1e30, 0
    x[:, 1], w[:, 1] = 0, 1e30


def _faint_rows(x, w):
    x[0, :, -3:] *= 1e-12


def _one_faint_value(x, w):
    x[0, 2, 3, 3], w[1] = 1e-15, 0
    w[1, 2, 1, 1] = 1


def _plant(in_x=(), in_w=()):
    def plant(x, w):
        x[-1, 2, 3, 2], w[1, 1, 1, 1] = 1e-30, 1e-30
        for i, value in enumerate(in_x):
            x[-1, 1, 3, 3 + i] = value
        for i, value in enumerate(in_w):
            w[1, 2 - i, 1, 1] = value

    return plant


# Each changes an input [N, C, H, W] and a weight [C_out, C, 3, 3] in place.
WIDE = {
    change.__name__[1:]: change
    for change in (
        *(_scaled_channel, _ignored_channel, _huge_pixel, _fill, _lowest_fill),
        *(_huge_weight, _huge_on_both_sides, _faint_rows, _one_faint_value),
    )
}
NOT_FINITE = {
    "inf": _plant([torch.inf]),
    "both_signs": _plant([-torch.inf, torch.inf]),
    "nan": _plant([torch.nan]),
    "inf_weight": _plant(in_w=[-torch.inf]),
    "weights_of_both_signs": _plant(in_w=[torch.inf, -torch.inf]),
    "nan_weight": _plant(in_w=[torch.nan]),
    "inf_times_inf": _plant([torch.inf], [1.0, -torch.inf]),
}


def assert_each_within(result, exact, allowed):
    """Each finite value has its own bound. Any other is the same infinity, or NaN."""
    finite = exact.isfinite()
    torch.testing.assert_close(result.double()[~finite], exact[~finite], equal_nan=True)
    assert ((result - exact).abs() <= allowed)[finite].all()
