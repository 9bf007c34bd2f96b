"""Matrix products with their neighbours, and the checks that the tests of their rules share."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from proposals import Case, environment, proposed_by, scattered

from kopt.graph.printing import op_names
from kopt.graph.trace import trace_function

TF32 = environment("sm_90", "tf32")
HALF = torch.float16


def normal(*shapes, dtype=HALF, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(s, generator=generator) / s[-1] ** (0.5 * (i > 0))).to(device, dtype) for i, s in enumerate(shapes)
    ]


def found(fn, shapes, weights, dtype=HALF, where=TF32):
    """Each proposal's rule and ops, for stand-ins on a GPU."""
    graph = trace_function(fn, [partial(torch.empty, s, dtype=dtype, device="cuda") for s in shapes], weights)
    proposals = proposed_by(["library_activation", "fused_matmul", "fused_mlp", "thin_matmul"], graph, where)
    return [(p.rule, " ".join(op_names(graph, p.site.nodes))) for p in proposals]


def assert_close(case, config=None, roundings=3):
    """Every output, to a few 11-bit roundings of the largest."""
    replacement = case.replacement(config)
    results, exact = replacement.run(case.data, replacement.prepare(case.weights)), case.exact()
    for result, wanted in zip(results, exact if isinstance(exact, tuple) else [exact], strict=True):
        assert result.dtype == case.tensors[0].dtype
        assert (result.reshape(wanted.shape) - wanted).abs().max() <= roundings * 2**-11 * wanted.abs().max()


def rms(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelt_gelu(x, cubic=0.044715, scale=(2 / math.pi) ** 0.5):
    return 0.5 * x * (1.0 + torch.tanh(scale * (x + cubic * torch.pow(x, 3.0))))


def residual(x, r, w, b):
    return F.gelu(F.linear(x, w, b)) + r


def gated(x, gate, up, b):
    return F.silu(F.linear(x, gate)) * F.linear(x, up, b)


def halved(x, w, b):
    up, gate = F.linear(x, w, b).chunk(2, -1)
    return F.gelu(gate) * up


def normed_halved(x, gain, w):
    gate, up = F.linear(rms(x, gain), w).unflatten(-1, (2, -1)).unbind(-2)
    return F.silu(gate) * up


def joined(x, before, after, w, b):
    return torch.cat([before, F.gelu(F.linear(x, w, b)), after], -1)


def siblings(x, q, k, v, b):
    return F.linear(x, q), F.linear(x, k, b), F.linear(x, v)


def normed_gated(x, gain, gate, up):
    return F.silu(F.linear(h := rms(x, gain), gate)) * F.linear(h, up)


def layer_normed(x, gain, shift, q, k):
    return F.linear(h := F.layer_norm(x, gain.shape, gain, shift), q), F.linear(h, k)


def block(x, up, up_bias, down, down_bias, scale):
    """A channels-last block of a convolutional network."""
    y = F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)
    return y.permute(0, 3, 1, 2) * scale[:, None, None] + x.permute(0, 3, 1, 2)


def problems(m, n, k):
    """Functions with their shapes and their number of weights."""
    return {
        "residual": (residual, [(m, k), (m, n), (n, k), (n,)], 2),
        "gated": (gated, [(m, k), (n, k), (n, k), (n,)], 3),
        "halved": (halved, [(m, k), (2 * n, k), (2 * n,)], 2),
        "normed_halved": (normed_halved, [(m, k), (k,), (2 * n, k)], 2),
        "joined": (joined, [(m, k), (m, n // 4), (m, n // 8), (n, k), (n,)], 2),
        "siblings": (siblings, [(m, k), (n, k), (n // 3 + 1, k), (n // 2, k), (n // 3 + 1,)], 4),
        "normed_gated": (normed_gated, [(m, k), (k,), (n, k), (n, k)], 3),
        "layer_normed": (layer_normed, [(m, k), (k,), (k,), (n, k), (n + 3, k)], 4),
        "block": (block, [(2, m // 8, 4, k), (n, k), (n,), (k, n), (k,), (k,)], 5),
    }


def odd_case(rule, name, rng, m, n, k, dtype=HALF, where=TF32):
    fn, shapes, weights = problems(m, n, k)[name]
    return Case(rule, fn, [scattered(rng, *shape, dtype=dtype) for shape in shapes], weights, where)
