"""What gates 2 and 3 share: checking outputs on one draw, and the verdict over all draws."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import torch
from torch import Tensor

from kopt.bundle.schema import DrawResult, GateResult
from kopt.gates.numerics import planted, slices
from kopt.gates.numerics.measure import Verdict, finiteness, measure
from kopt.gates.numerics.references import Draw, Expected, expected_on, type_of
from kopt.workers.device import UntimedSteps

# A ratio that rests on a few values is noisy, so a miss by less than this many times its bound is measured again.
_NARROW = 8.0
_CACHE_SHARE = 1 / 16  # of the device's memory


class AccuracyJudge:
    """Takes a candidate through a gate's draws. It caches their references for later candidates while they fit."""

    def __init__(self, device: torch.device, tolerance: float | None, slicing: slices.Slicing | None) -> None:
        self.tolerance, self.slicing, self._steps = tolerance, slicing, UntimedSteps(device)
        self._room = slices.device_memory(device) * _CACHE_SHARE
        self._cache: dict[tuple[str, int], Expected] = {}

    def judge(
        self,
        gate: Literal["region", "model"],
        series: Iterable[Iterable[Draw]],
        run_and_check: Callable[["DrawChecker"], Verdict],
    ) -> GateResult:
        """Each of `series` holds ever milder forms of one draw, the real inputs first. The first fault ends it."""
        with self._steps.running() as after_step:
            return self._judge(gate, series, run_and_check, after_step)

    def _judge(
        self,
        gate: Literal["region", "model"],
        series: Iterable[Iterable[Draw]],
        run_and_check: Callable[["DrawChecker"], Verdict],
        after_step: Callable[[], None],
    ) -> GateResult:
        results: list[DrawResult] = []
        real: Expected | None = None
        zeros_pass = stale_passes = True
        sliced = self.slicing is not None
        for forms in series:
            verdict = None
            for draw in forms:
                checker = self.checker(draw, real)
                verdict = run_and_check(checker)
                if verdict.fault or not checker.partial:
                    break
            if verdict is None:
                continue
            ratios = verdict.rho, verdict.group_rho, verdict.rms_ratio
            results.append(DrawResult(draw.name, draw.seed, not verdict.fault, *ratios))
            if verdict.fault:
                detail = f'On the draw "{draw.name}", {verdict.fault}.'
                return GateResult(gate, "failed", detail, draws=tuple(results), sliced=sliced, cause=verdict.cause)
            if not draw.planted:
                zeros_pass = zeros_pass and checker.would_pass(None)
                stale_passes = stale_passes and (real is None or checker.would_pass(real))
            real = real or checker.expected
            del checker, draw  # before the next is made
            after_step()
        blind = zeros_pass or (stale_passes and len(results) > 1)
        return GateResult(gate, "passed", draws=tuple(results), blind=blind, sliced=sliced)

    def checker(self, draw: Draw, real: Expected | None = None) -> "DrawChecker":
        """`real` is what the real inputs give, beside which this draw may turn out to say little."""
        key = draw.name, draw.seed
        expected = self._cache.get(key) or expected_on(draw, self.slicing)
        nbytes = sum(reference.nbytes for reference in expected.references.values())
        if key not in self._cache and nbytes <= self._room:
            self._cache[key] = expected
            self._room -= nbytes
        return DrawChecker(draw, expected, real, self.tolerance, self.slicing)


class DrawChecker:
    """Checks outputs on one draw. If `partial`, some rules cannot apply to it, and a milder form must follow."""

    def __init__(
        self,
        draw: Draw,
        expected: Expected,
        real: Expected | None,
        tolerance: float | None,
        slicing: slices.Slicing | None,
    ) -> None:
        self.draw, self.expected, self._tolerance, self._slicing = draw, expected, tolerance, slicing
        self._finite_only, self._uneven = draw.finite_only, draw.uneven
        if real and not draw.last:
            self._finite_only, self._uneven = expected.says_little(real), draw.uneven or expected.is_uneven(real)
        self.partial = (self._finite_only, self._uneven) != (draw.finite_only, draw.uneven)

    def check(self, outputs: Sequence[Tensor]) -> Verdict:
        if fault := self._type_mismatch(outputs):
            return Verdict(fault)
        references, parts = self.expected.references, self.draw.covered_outputs(self._slicing, outputs)
        verdict = self._measure(parts, self.expected)
        if verdict.fault and self.draw.planted and not self.draw.has_nan:
            excuses = self._excuses
            mended = {i: excuses[i].mend(parts[i], references[i].exact) for i in excuses.keys() & references.keys()}
            parts = [mended.get(i, part) for i, part in enumerate(parts)]
            verdict = self._measure(parts, self.expected)
        if verdict.fault and verdict.excess < _NARROW:
            verdict = self._measure(parts, self._thorough)
        for i, rest in () if self._finite_only else self.expected.rests.items():
            if not verdict.fault and (fault := rest.fault(references[i], outputs[i], self._uneven)):
                verdict = verdict.then(Verdict(f"{self.draw.runs.label(i)} {fault}"))
        return verdict

    def would_pass(self, other: Expected | None) -> bool:
        """Whether another draw's outputs would pass, or for None, zeros."""
        outputs = [torch.empty(0)] * len(self.expected.types)
        for i, reference in self.expected.references.items():
            dtype = self.expected.types[i][1].to_real()
            if other is None:
                outputs[i] = reference.exact.new_zeros((), dtype=dtype).expand(reference.exact.shape)
            elif i in other.references and other.references[i].exact.shape == reference.exact.shape:
                outputs[i] = other.references[i].exact.to(dtype)
            else:
                return False
        return not self._measure(outputs, self.expected).fault

    def _type_mismatch(self, outputs: Sequence[Tensor]) -> str | None:
        if len(outputs) != len(self.expected.types):
            return f"there are {len(outputs)} outputs, and the reference has {len(self.expected.types)}"
        for i, (output, expected) in enumerate(zip(outputs, self.expected.types, strict=True)):
            if type_of(output) != expected:
                found, wanted = ("{1} {0} on {2}".format(*x) for x in (type_of(output), expected))
                return f"{self.draw.runs.label(i)} is {found}, and the reference is {wanted}"
        return None

    def _measure(self, parts: Sequence[Tensor], expected: Expected) -> Verdict:
        verdict = Verdict()
        for i, reference in expected.references.items():
            if self._finite_only:
                verdict = verdict.then(Verdict(finiteness(reference, parts[i])))
            else:
                verdict = verdict.then(measure(reference, parts[i], self._uneven, self._tolerance))
            if verdict.fault:
                name = self.draw.runs.label(i) + (", in the slices checked," if self._slicing else "")
                return dataclasses.replace(verdict, fault=f"{name} {verdict.fault}")
        return verdict

    @functools.cached_property
    def _thorough(self) -> Expected:
        return expected_on(self.draw, self._slicing, thorough=True)

    @functools.cached_property
    def _excuses(self) -> dict[int, planted.Excuse]:
        """They cost three float64 runs for each infinity, so they are sought only once a value differs."""
        return planted.excuses(self.draw.planted, self.draw.inputs, functools.partial(self.draw.exact, self._slicing))
