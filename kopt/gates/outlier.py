"""One huge sample in a batch. Where it changes nothing in eager's other samples, it must not spoil the candidate's.

Its own outputs are not judged, so it can be far larger than any draw that is judged whole.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kopt.gates import tensors
from kopt.gates.domains import Domain

Attempt = Callable[[], tuple[list[Tensor], str | None]]

_FACTOR = 2.0**40  # more than two float16 halves can span
_WIDE = (torch.float32, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class Outlier:
    """The first of the `samples` along the leading dimension of one input."""

    input: int
    samples: int

    @contextlib.contextmanager
    def inflated(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        sample = tensors.distinct(inputs[self.input])[:1]
        before = sample.clone()
        sample.copy_(before * _FACTOR)
        try:
            yield
        finally:
            sample.copy_(before)

    def own(self, output: Tensor) -> Tensor:
        return output[: len(output) // self.samples]

    def others(self, output: Tensor) -> Tensor:
        return output[len(output) // self.samples :]

    def beside(self, attempt: Attempt, inputs: Sequence[Tensor], right: Sequence[Tensor]) -> Attempt:
        """`attempt` with the huge sample, whose outputs give way to those that are `right` without it."""

        def run() -> tuple[list[Tensor], str | None]:
            with self.inflated(inputs):
                outputs, fault = attempt()
            return [torch.cat([own, self.others(x)]) for own, x in zip(right, outputs, strict=True)], fault

        return run


def find(
    inputs: Sequence[Tensor], data: Sequence[Domain], eager: Callable[[Sequence[Tensor]], list[Tensor]]
) -> Outlier | None:
    """In the largest data input, if eager keeps its samples apart. `inputs` are a draw's, and not the real ones."""
    wide = [i for i, found in enumerate(data) if found.kind == "numbers" and inputs[i].dtype in _WIDE]
    batched = [i for i in wide if inputs[i].dim() and len(tensors.distinct(inputs[i])) > 1]
    if not batched:
        return None
    largest = max(batched, key=lambda i: inputs[i].numel())
    outlier = Outlier(largest, len(inputs[largest]))
    plain = eager(inputs)
    if not all(x.dim() and len(x) % outlier.samples == 0 for x in plain):
        return None
    with outlier.inflated(inputs):
        pairs = zip(plain, eager(inputs), strict=True)
        return outlier if all(tensors.same_bits(outlier.others(a), outlier.others(b)) for a, b in pairs) else None
