"""Gate 2: a replacement is as accurate as its region, on real inputs and on hostile ones."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from kopt.bundle.schema import GateResult
from kopt.errors import Cause
from kopt.gates.harness.guard_bands import BandedReplacement
from kopt.gates.harness.region_runs import Compiled, RegionRuns
from kopt.gates.numerics import draws, huge_lines, slices
from kopt.gates.numerics.accuracy import AccuracyJudge, DrawChecker
from kopt.gates.numerics.huge_lines import Attempt, HugeLines
from kopt.gates.numerics.measure import Verdict, where
from kopt.gates.numerics.references import Draw
from kopt.gates.numerics.slots import Slots
from kopt.graph import tensors
from kopt.graph.ir import Graph
from kopt.graph.replacement import LoadedReplacement

_SECOND = "on a second run, which suggests a race or a read of unwritten memory"
_COMPILED = "once compiled by Inductor, though right when run directly"
_RUN_SECONDS = 0.02  # for one float64 run, of which the gate makes about ninety


class RegionGate:
    """Judges candidates for one region. `inputs` are its real data and weights, and `compiled` is Inductor's version.

    What a candidate raises passes through, since the caller must decide whether the device survived.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], compiled: Compiled, seed: int, tolerance: float | None
    ) -> None:
        self._seed, self._tolerance = seed, tolerance
        self._device = next((x.device for x in inputs if x.is_cuda), inputs[0].device)
        self._slots, self._written = Slots(graph, inputs), graph.written
        self._draws = draws.Draws(graph.without_writes(), inputs, self._slots.positions(seed))
        self._runs = RegionRuns(graph, compiled)
        self._huge_lines: dict[int, list[HugeLines]] = {}  # by the seed of each form of their draw

    def judge(self, replacement: LoadedReplacement, stitched: Compiled) -> GateResult:
        """Takes `replacement`, and `stitched`, which is the same through Inductor, through every draw."""
        accuracy = self._accuracy
        banded = BandedReplacement(replacement, self._draws.real, self._draws.data, self._written)
        series = map(self._forms, self._draws.names())
        return accuracy.judge("region", series, lambda checker: self._on_draw(checker, banded, stitched))

    def screen(self, replacement: LoadedReplacement) -> GateResult | None:
        """What is wrong on the real inputs, if anything. It is for choosing among configs, and proves nothing."""
        verdict = self._on_real_inputs(replacement)
        detail = f'On the draw "{draws.REAL}", {verdict.fault}.'
        return GateResult("region", "failed", detail, cause=verdict.cause) if verdict.fault else None

    def error(self, replacement: LoadedReplacement) -> float:
        """Its rho on the real inputs, by which configs differ in precision. Infinite if it is wrong there."""
        verdict = self._on_real_inputs(replacement)
        return math.inf if verdict.fault else verdict.rho or 0.0

    def _on_real_inputs(self, replacement: LoadedReplacement) -> Verdict:
        checker = self._accuracy.checker(next(self._forms(draws.REAL)))
        banded = BandedReplacement(replacement, checker.draw.inputs, self._draws.data, self._written)
        outputs, fault = self._keeping_slots(banded.run)(checker.draw.inputs)
        return Verdict(fault) if fault else checker.check(outputs)

    def _on_draw(self, checker: DrawChecker, banded: BandedReplacement, stitched: Compiled) -> Verdict:
        """Runs it directly, then on other poison, and then as Inductor compiled it."""
        attempts: dict[str, Attempt] = {
            "": banded.run,
            _SECOND: functools.partial(banded.run, large=True),
            _COMPILED: _attempt(functools.partial(self._runs.through, stitched)),
        }
        attempts = {occasion: self._keeping_slots(attempt) for occasion, attempt in attempts.items()}
        if checker.draw.name in (draws.INFINITY, draws.INFINITIES, draws.HUGE_LINE):
            del attempts[_SECOND]  # to keep the gate short: the compiled run is a second one too
        if checker.draw.name != draws.HUGE_LINE:
            return _check_attempts(checker, attempts)
        right, verdict = self._runs.eager(checker.draw.inputs), Verdict()
        for huge in self._huge_lines[checker.draw.seed]:
            if (verdict := verdict.then(self._with_huge_lines(huge, checker, attempts, right))).fault:
                break
        return verdict

    def _keeping_slots(self, attempt: Attempt) -> Attempt:
        """No yardstick applies to the slots that the region leaves alone: a small change there would add up."""

        def run(inputs: Sequence[Tensor]) -> tuple[list[Tensor], str | None]:
            outputs, fault = attempt(inputs)
            if not fault and (stray := self._slots.stray_write(inputs, outputs)):
                fault = f"it changed slots of input {stray[0]} that the region leaves alone, in {where(stray[1])}"
            return outputs, fault

        return run

    def _with_huge_lines(
        self, huge: HugeLines, checker: DrawChecker, attempts: dict[str, Attempt], right: Sequence[Tensor]
    ) -> Verdict:
        inflated = {occasion: huge.beside(attempt, right) for occasion, attempt in attempts.items()}
        verdict = _check_attempts(checker, inflated)
        if not verdict.fault:
            return verdict
        # Eager was tried with one line at a time, and Inductor, whose library calls may differ, not at all.
        baselines = (huge.beside(_attempt(run), right) for run in (self._runs.eager, self._runs.compiled))
        if not any(_check_attempts(checker, {"": baseline}).fault for baseline in baselines):
            return dataclasses.replace(verdict, fault=f"{huge}, {verdict.fault}")
        first = dataclasses.replace(huge, lines=huge.lines[:1])
        return self._with_huge_lines(first, checker, attempts, right) if huge.lines[1:] else Verdict()

    @functools.cached_property
    def _accuracy(self) -> AccuracyJudge:
        """It covers slices of the rows where float64 would take too long over all of them."""
        data = self._draws.data
        with slices.Meter(self._draws.real[:data]) as meter:
            self._runs.eager(self._draws.real)
        share, slicing = meter.share(self._device, _RUN_SECONDS), None
        if share < 1 and (axis := slices.axis_of(self._draws.graph, meter.memory(self._device))) is not None:
            # Real rows may all be alike, and would then seem independent.
            inputs = self._draws.make("random 1", self._seed)
            slicing = slices.find(inputs, data, self._runs.eager(inputs), self._runs.exact, share, axis)
        return AccuracyJudge(self._device, self._tolerance, slicing)

    def _forms(self, name: str) -> Iterator[Draw]:
        """A draw at each of its strengths, the harshest first."""
        strengths = draws.strengths(name)
        for strength in strengths:
            seed = draws.derive(self._seed, name, strength)
            if name == draws.HUGE_LINE and not self._find_huge_lines(seed, strength):
                continue
            inputs = self._draws.make(name, seed, strength)
            slicing = self._accuracy.slicing
            planted = self._draws.plant(name, inputs, seed, slicing.axis if slicing else 0)
            last = bool(planted) or strength == strengths[-1]
            # What an infinity saturates has no error, so it can leave as few rows to measure as uneven scales do.
            uneven = name in (draws.UNEVEN, draws.INFINITY, draws.INFINITIES) and strength > 0
            yield Draw(name, seed, inputs, self._runs, last, uneven, planted, finite_only=name == draws.PAST_FLOAT16)

    def _find_huge_lines(self, seed: int, strength: float) -> list[HugeLines]:
        if seed not in self._huge_lines:
            inputs, domains = self._draws.make(draws.HUGE_LINE, seed, strength), self._draws.domains
            self._huge_lines[seed] = huge_lines.find(inputs, domains, self._draws.data, seed, self._runs.eager)
        return self._huge_lines[seed]


def _attempt(run: huge_lines.Eager) -> Attempt:
    return lambda inputs: (run(inputs), None)


def _check_attempts(checker: DrawChecker, attempts: dict[str, Attempt]) -> Verdict:
    """`attempts` are keyed by the words for their occasion. The first needs none."""
    (_, direct), *reruns = attempts.items()
    first, fault = direct(checker.draw.inputs)
    verdict = Verdict(fault) if fault else checker.check(first)
    for occasion, rerun in reruns:
        if verdict.fault:
            break
        outputs, fault = rerun(checker.draw.inputs)
        # Atomics may reorder a sum, so other bits are judged and not refused.
        if fault or len(outputs) != len(first) or not all(map(tensors.same_bits, outputs, first)):
            again = Verdict(fault) if fault else checker.check(outputs)
            if again.fault:  # the first run was precise enough, so precision is not the cause
                cause = Cause.RACE if occasion == _SECOND else None
                again = dataclasses.replace(again, fault=f"{occasion}, {again.fault}", cause=cause)
            verdict = verdict.then(again)
        del outputs
    return verdict
