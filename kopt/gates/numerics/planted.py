"""NaNs and infinities that are planted in a draw, and the outputs that depend on them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kopt.gates.numerics.yardstick import flat

# Below float16's smallest normal number, a factor such as a softmax's weight may round to 0 in one order of work and
# not in another. Times an infinity, that is the difference between NaN and an infinity.
_FAINT = 2.0**-14

Exact = Callable[[bool], list[Tensor]]  # a float64 run on the inputs as they then are; True lets NaN through masks


@dataclass(frozen=True)
class Planted:
    input: int
    position: tuple[int, ...]
    value: float


@dataclass(frozen=True)
class Excuse:
    """The values of one output that are `free`, and those so `faint`ly reached that NaN may stand for an infinity."""

    free: Tensor
    faint: Tensor

    def mend(self, output: Tensor, exact: Tensor) -> Tensor:
        """The output, with the reference's value wherever it is excused."""
        output = flat(output)
        excused = self.free | (self.faint & exact.isinf() & output.isnan())
        return torch.where(excused, exact.to(output.dtype), output)


def reached(planted: Sequence[Planted], inputs: Sequence[Tensor], exact: Exact) -> list[Tensor]:
    """For each output, the values that change when what was planted is a large number of either sign."""
    return [high != low for high, low in _extremes(planted, inputs, exact)]


def excuses(planted: Sequence[Planted], inputs: Sequence[Tensor], exact: Exact) -> dict[int, Excuse]:
    """For each float output, the values on which right kernels may differ.

    A value is free if an infinity can turn it into NaN though it does not depend on it, as behind a mask. Each infinity
    is followed alone, since a value may depend on one and be masked from another.
    """
    found: dict[int, Excuse] = {}
    with _holding(planted, inputs, lambda _: 1.0):
        for one in planted:
            with _holding([one], inputs, lambda _: math.nan):
                spoiled = [flat(x).isnan() for x in exact(True)]
            for i, (high, low) in enumerate(_extremes([one], inputs, exact)):
                if high.is_floating_point():
                    same = high == low
                    free, faint = spoiled[i] & same, ~same & ((high - low).abs_() < _FAINT * _large(inputs[one.input]))
                    before = found.get(i, Excuse(free, faint))
                    found[i] = Excuse(before.free | free, before.faint | faint)
    return found


def _large(tensor: Tensor) -> float:
    return math.sqrt(torch.finfo(tensor.dtype).max)


def _extremes(planted: Sequence[Planted], inputs: Sequence[Tensor], exact: Exact) -> Iterator[tuple[Tensor, Tensor]]:
    with _holding(planted, inputs, _large):
        high = exact(False)
    with _holding(planted, inputs, lambda x: -_large(x) / 2):  # unequal, or a square would hide the change
        low = exact(False)
    return zip(map(flat, high), map(flat, low), strict=True)


@contextlib.contextmanager
def _holding(planted: Sequence[Planted], inputs: Sequence[Tensor], value: Callable[[Tensor], float]) -> Iterator[None]:
    """Other values in their places, for a while. A copy of a large input might not fit."""
    before = [inputs[one.input][one.position].clone() for one in planted]
    try:
        for one in planted:
            inputs[one.input][one.position] = value(inputs[one.input])
        yield
    finally:
        for one, old in zip(planted, before, strict=True):
            inputs[one.input][one.position] = old
