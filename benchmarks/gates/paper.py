"""Gates 1 to 3 of the KernelOPT paper (section 4.4), for comparison. They have no allow-list and no guard bands."""

from collections.abc import Sequence
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gates.problems import PROBLEMS
from kopt.graph import kernels
from kopt.graph.replacement import LoadedReplacement

GAMMA = 1.03  # its gate 4 accepts a model that takes up to this many times as long
_SEEDS = (1, 2, 3)


def rejection(name: str, source: str, device: str) -> str | None:
    """The gate that rejects the source, if any. It runs unchecked, so call this in a process of its own."""
    problem = PROBLEMS[name]
    weights = problem.split(problem.tensors(0, device))[1]

    def attempt(seed: int) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        data = problem.split(problem.tensors(seed, device))[0]
        expected = problem.outputs([*data, *weights])
        found = replacement.run(list(map(torch.clone, data)), replacement.prepare(list(map(torch.clone, weights))))
        return [*data, *weights], [x.reshape(y.shape) for x, y in zip(found, expected, strict=True)], expected

    with mock.patch.object(kernels, "check_source"):
        try:
            replacement = LoadedReplacement(source)
            attempt(0)
            if device == "cuda":
                torch.cuda.synchronize()
        except (Exception, SystemExit):  # noqa: BLE001 - the dry run
            return "static"
    for seed in _SEEDS:
        _, found, expected = attempt(seed)
        if not all(_close(x, y, 1e-3) for x, y in zip(found, expected, strict=True)):
            return "region"
    tensors, found, expected = attempt(0)
    if all(_close(x, y, 1e-4) for x, y in zip(found, expected, strict=True)):  # float64 may not even fit
        return None
    return None if all(map(model_accepts, found, expected, problem.outputs(widened(tensors)))) else "model"


def model_accepts(found: Tensor, expected: Tensor, exact: Tensor) -> bool:
    """Its gate 3: a tighter `allclose`, or the error ratio, or the absolute bound."""
    if _close(found, expected, 1e-4):
        return True
    ours, theirs, size = (float(x.abs().max()) for x in (found - exact, expected - exact, expected))
    relative = ours / theirs <= 10 if theirs >= 1e-8 else ours / max(size, 1e-12) <= 1e-4
    return relative or ours <= max(5e-3, 1e-3 * size)


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """`allclose`, in parts, as it takes several times its operands' memory."""
    parts = zip(found.flatten().split(2**27), expected.flatten().split(2**27), strict=True)
    return all(torch.allclose(x, y, tolerance, tolerance) for x, y in parts)


def widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in tensors]
