"""A second opinion on a mutant that the gates pass. It shares no draw, reference or measure with them."""

import math
from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor, rand_like, randn_like

from benchmarks.gates.paper import widened
from benchmarks.gates.problems import PROBLEMS
from kopt.graph.replacement import LoadedReplacement

_DRAWS: tuple[Callable[[Tensor], Tensor], ...] = (
    randn_like,
    rand_like,
    lambda x: randn_like(x) * 30,
    lambda x: randn_like(x) / 1000,
    lambda x: randn_like(x) + 20,
    lambda x: randn_like(x) - 20,
    lambda x: randn_like(x) * (rand_like(x) < 0.1),
    lambda x: randn_like(x) * randn_like(x).mul(2).exp(),
)
_SEEDS = range(1000, 1016)
_JITTERS = 8
_CAP = 1e30


class Audit(Struct, frozen=True):
    """The worst ratios over all draws. `same_bits` says that every output was the unchanged kernel's."""

    rho: float
    rms_ratio: float
    within_bounds: bool
    same_bits: bool


def audit(name: str, source: str, original: str, device: str) -> Audit:
    problem, replacements = PROBLEMS[name], (LoadedReplacement(source), LoadedReplacement(original))
    rho, rms, same, rms_bound = 0.0, 0.0, True, 4.0
    for seed in _SEEDS:
        data, weights = problem.split(problem.tensors(seed, device))
        torch.manual_seed(-seed)
        data = [_DRAWS[seed % len(_DRAWS)](x) if x.is_floating_point() else x for x in data]
        tensors = [*data, *weights]
        found, unchanged = (replacement.run(data, replacement.prepare(weights)) for replacement in replacements)
        same = same and all(map(torch.equal, found, unchanged))
        others = [problem.outputs(tensors), *(problem.outputs(list(map(_jittered, tensors))) for _ in range(_JITTERS))]
        for output, exact, *sources in zip(found, problem.outputs(widened(tensors)), *others, strict=True):
            error = (output.reshape(exact.shape) - exact).double().nan_to_num(math.inf)
            if not output.is_floating_point():
                rho = _CAP if error.any() else rho
                continue
            yardsticks = [exact * torch.finfo(output.dtype).eps / 2, *(x - exact for x in sources)]
            rho = max(rho, _ratio(error, yardsticks, math.inf))
            rms = max(rms, _ratio(error, yardsticks, 2) if error.numel() >= 256 else 0)
            rms_bound = 1.5 if output.itemsize == 2 else rms_bound
    return Audit(round(rho, 2), round(rms, 2), rho <= 10 and rms <= rms_bound, same)


def _jittered(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return x.double() * (1 + (rand_like(x, dtype=torch.float64) - 0.5) * torch.finfo(x.dtype).eps)


def _ratio(error: Tensor, yardsticks: list[Tensor], order: float) -> float:
    size, *sizes = (float(torch.linalg.vector_norm(x, order)) for x in (error, *yardsticks))
    return min(size / max(*sizes, 1 / _CAP), _CAP)
