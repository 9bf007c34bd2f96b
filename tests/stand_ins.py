"""Plain functions in the place of replacements and of Inductor, so that the accuracy gates run without compiling."""

import torch

from kopt.gates.region import RegionGate
from kopt.graph.trace import trace_function


class Plain:
    """A function with the methods of a `LoadedReplacement`."""

    def __init__(self, run, prepare=None):
        self._run, self._prepare = run, prepare
        self.prepares = prepare is not None

    def prepare(self, weights):
        return as_tuple(self._prepare(*weights)) if self._prepare else tuple(weights)

    def run(self, data, prepared):
        return as_tuple(self._run(*data, *prepared))


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def rand(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def region_gate(region, inputs, weights=0, seed=0, tolerance=None):
    """Eager stands in for Inductor, which gives the yardstick one source fewer and so is the harder case to pass."""
    graph = trace_function(region, inputs, weights)
    return RegionGate(graph, inputs, lambda *args: as_tuple(region(*args)), seed, tolerance)


def judge_with(gate, replacement, weights=0):
    def stitched(*args):
        data = len(args) - weights
        return replacement.run(args[:data], replacement.prepare(args[data:]))

    with torch.no_grad():
        return gate.judge(replacement, stitched)


def judge(region, candidate, inputs, weights=0, prepare=None, **options):
    return judge_with(region_gate(region, inputs, weights, **options), Plain(candidate, prepare), weights)


def halves(x, dim):
    """Two float16 parts and a power-of-two scale for each line along `dim`."""
    peak = x.abs().nan_to_num(0, 0).amax(dim, keepdim=True).clamp(min=1e-30)
    scale = torch.exp2(peak.log2().ceil() - 14)
    high = (x / scale).half().float()
    return high, (x / scale - high).half().float(), scale


def is_wide(x, dim):
    """For each line along `dim`, whether float16 halves under one scale would lose some of it."""
    size = x.abs()
    return ((size > 0) & (size < size.amax(dim, keepdim=True) * 2.0**-20) | size.isinf()).any(dim, keepdim=True)


def split_matmul(a, b):
    return torch.where(is_wide(a, -1) | is_wide(b, -2), a @ b, halved_matmul(a, b))


def halved_matmul(a, b):
    (a_high, a_low, a_scale), (b_high, b_low, b_scale) = halves(a, -1), halves(b, -2)
    total = 0
    for k in range(0, a.shape[-1], 64):
        part = slice(k, k + 64)
        small = a_low[..., part] @ b_high[..., part, :] + a_high[..., part] @ b_low[..., part, :]
        total = total + (small + a_high[..., part] @ b_high[..., part, :])
    return total * a_scale * b_scale


def tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
