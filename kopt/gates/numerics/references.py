"""A draw, and the references against which outputs on it are measured."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kopt.gates.numerics import planted, slices
from kopt.gates.numerics.draws import derive
from kopt.gates.numerics.float64 import Jitter, widen
from kopt.gates.numerics.measure import RHO
from kopt.gates.numerics.planted import Planted
from kopt.gates.numerics.yardstick import Reference, Ties, Yardstick
from kopt.graph import tensors

_JITTERS, _THOROUGH_JITTERS = 4, 16
_FEW_ROWS = 16
_HOPELESS = 0.1  # a yardstick of this share of the largest value says that rounding decides the output

OutputType = tuple[tuple[int, ...], torch.dtype, str]


class Runs(Protocol):
    """The three ways to compute what a candidate stands in for."""

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...
    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...
    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]: ...
    def label(self, output: int) -> str: ...


@dataclass(frozen=True)
class Draw:
    """One set of inputs. `last` says that there is no milder one. NaNs or infinities may be `planted` in them."""

    name: str
    seed: int
    inputs: Sequence[Tensor]
    runs: Runs
    last: bool = True
    uneven: bool = False
    planted: tuple[Planted, ...] = ()
    finite_only: bool = False

    @property
    def has_nan(self) -> bool:
        return any(math.isnan(one.value) for one in self.planted)

    def covered_inputs(self, slicing: slices.Slicing | None) -> Sequence[Tensor]:
        """The rows that float64 covers on this draw."""
        return slicing.of_inputs(self.inputs, slicing.rows(self.seed)) if slicing else self.inputs

    def covered_outputs(self, slicing: slices.Slicing | None, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return slicing.of_outputs(outputs, slicing.rows(self.seed)) if slicing else outputs

    def exact(self, slicing: slices.Slicing | None, leaky: bool) -> list[Tensor]:
        return self.runs.exact(self.covered_inputs(slicing), leaky=leaky)


@dataclass(frozen=True)
class Expected:
    """What a draw's outputs should be. An empty output has no reference. `rests` cover what slices leave out."""

    types: list[OutputType]
    references: dict[int, Reference]
    rests: dict[int, slices.Rest]

    def _floats(self) -> list[Reference]:
        return [found for found in self.references.values() if found.exact.is_floating_point()]

    def says_little(self, real: "Expected") -> bool:
        """Whether overflow, NaN or rounding leaves too little to judge, compared with the real inputs."""
        return any(
            this.agreed < 0.5
            or this.count * that.exact.numel() < that.count * this.exact.numel() / 2
            or (this.peak > 0 < that.peak and this.worst / this.peak > max(_HOPELESS, 4 * that.worst / that.peak))
            for this, that in zip(self._floats(), real._floats(), strict=False)
        )

    def is_uneven(self, real: "Expected") -> bool:
        """Whether a few rows dwarf the others' yardsticks, as near ties do in a saturated softmax."""
        pairs = zip(self._floats(), real._floats(), strict=False)
        return any(this.carriers < min(_FEW_ROWS, that.carriers / 4) for this, that in pairs)


def expected_on(draw: Draw, slicing: slices.Slicing | None, thorough: bool = False) -> Expected:
    """Runs eager, torch.compile and float64, and then float64 on jittered inputs: more often if `thorough`."""
    eager: Sequence[Tensor] = draw.runs.eager(draw.inputs)
    compiled: Sequence[Tensor] = draw.runs.compiled(draw.inputs)
    types = [type_of(output) for output in eager]
    judged = [i for i, output in enumerate(eager) if output.numel()]
    rests = {i: slices.Rest(eager[i], compiled[i]) for i in judged if slicing and not draw.planted}
    eager, compiled = draw.covered_outputs(slicing, eager), draw.covered_outputs(slicing, compiled)
    reached: Sequence[Tensor | None] = [None] * len(eager)
    if draw.has_nan:
        reached = planted.reached(draw.planted, draw.inputs, functools.partial(draw.exact, slicing))
    inputs = draw.covered_inputs(slicing)
    exact = draw.runs.exact(inputs, leaky=draw.has_nan)
    floats = {i: Yardstick(exact[i], eager[i], compiled[i], reached[i]) for i in judged if tensors.is_real(eager[i])}
    others = {i: Ties(exact[i], eager[i], compiled[i]) for i in judged if i not in floats}
    del eager, compiled, exact, reached

    def add(gatherers: dict[int, Yardstick] | dict[int, Ties], jitter: Jitter) -> None:
        moved = draw.runs.exact(inputs, jitter) if gatherers else []
        for i, gatherer in gatherers.items():
            gatherer.add(moved[i])

    for run in range(0 if draw.finite_only else _THOROUGH_JITTERS if thorough else _JITTERS):
        add(floats, Jitter(derive(draw.seed, "jitter", run)))
        if thorough:  # each way in turn, so that one of the two crosses a near tie
            add(others, Jitter(derive(draw.seed, "tie", run // 2), RHO * (-1) ** run, by_value=True))
    return Expected(types, {i: (floats[i] if i in floats else others[i]).finish() for i in judged}, rests)


def type_of(output: Tensor) -> OutputType:
    return tuple(output.shape), output.dtype, output.device.type
