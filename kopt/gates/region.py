"""Gate 2: a replacement is as accurate as its region, on real inputs and on hostile ones."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from torch import Tensor

from kopt._torch.serving.tracing import autocast_off
from kopt.bundle.schema import GateResult
from kopt.errors import Cause
from kopt.gates.guards import Guarded
from kopt.gates.numerics import draws, outlier, slices
from kopt.gates.numerics.accuracy import Draw, Exam, Examiner
from kopt.gates.numerics.float64 import Float64, widen
from kopt.gates.numerics.measure import Verdict
from kopt.graph import tensors
from kopt.graph.convert import allocate
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement

Compiled = Callable[..., Sequence[Tensor]]

_SECOND = "on a second run, which suggests a race or a read of unwritten memory"
_COMPILED = "once compiled by Inductor, though right when run directly"
_RUN_SECONDS = 0.02  # for one float64 run, of which the gate makes about ninety


class _Runs:
    """The region in eager mode, through Inductor, and in float64."""

    def __init__(self, graph: Graph, compiled: Compiled) -> None:
        self._graph, self._compiled = graph, compiled
        self._module = to_module(graph)
        for made, node in zip(self._module.graph.nodes, graph.nodes, strict=False):
            if node.tensor:
                made.meta["val"] = allocate(node.tensor, "meta")

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with autocast_off():
            return list(self._module(*inputs))

    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self._compiled(*inputs))

    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]:
        traced = (self._graph.tensor(i).shape for i in self._graph.inputs)
        pairs = zip(inputs, traced, strict=True)
        shares = (Fraction(x.numel(), math.prod(shape)) for x, shape in pairs if x.shape != shape)
        return Float64(self._module, promote, next(shares, Fraction(1)), leaky)(*inputs)

    def label(self, output: int) -> str:
        return f"output {output}"


class RegionGate:
    """Judges candidates for one region. `inputs` are its real data and weights, and `compiled` is Inductor's version.

    What a candidate raises passes through, since the caller must decide whether the device survived.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Tensor], compiled: Compiled, seed: int, tolerance: float | None
    ) -> None:
        self._seed, self._tolerance = seed, tolerance
        self._device = next((x.device for x in inputs if x.is_cuda), inputs[0].device)
        self._draws = draws.Draws(graph, inputs)
        self._runs = _Runs(graph, compiled)
        self._outliers: dict[int, list[outlier.Outlier]] = {}  # by the seed of each form of their draw

    def screen(self, program: LoadedReplacement) -> GateResult | None:
        """What is wrong on the real inputs, if anything. It is for choosing among configs, and proves nothing."""
        verdict = self._on_real_inputs(program)
        detail = f'On the draw "{draws.REAL}", {verdict.fault}.'
        return GateResult("region", "failed", detail, cause=verdict.cause) if verdict.fault else None

    def error(self, program: LoadedReplacement) -> float:
        """Its rho on the real inputs, by which configs differ in precision. Infinite if it is wrong there."""
        verdict = self._on_real_inputs(program)
        return math.inf if verdict.fault else verdict.rho or 0.0

    def judge(self, program: LoadedReplacement, stitched: Compiled) -> GateResult:
        """Takes `program`, and `stitched`, which is the same through Inductor, through every draw."""
        examiner = self._examiner
        guarded = Guarded(program, self._draws.real, self._draws.data)
        series = map(self._series, self._draws.names())
        return examiner.judge("region", series, lambda exam: self._sit(exam, guarded, stitched))

    def _on_real_inputs(self, program: LoadedReplacement) -> Verdict:
        exam = self._examiner.exam(next(self._series(draws.REAL)))
        outputs, fault = Guarded(program, exam.draw.inputs, self._draws.data).run(exam.draw.inputs)
        return Verdict(fault) if fault else exam.check(outputs)

    def _sit(self, exam: Exam, guarded: Guarded, stitched: Compiled) -> Verdict:
        attempts: dict[str, outlier.Attempt] = {
            "": guarded.run,
            _SECOND: functools.partial(guarded.run, large=True),
            _COMPILED: _attempt(lambda inputs: list(stitched(*inputs))),
        }
        if exam.draw.name in (draws.INFINITY, draws.INFINITIES, draws.OUTLIER):
            del attempts[_SECOND]  # to keep the gate short: the compiled run is a second one too
        if exam.draw.name != draws.OUTLIER:
            return _verdict(exam, attempts)
        right, verdict = self._runs.eager(exam.draw.inputs), Verdict()
        for huge in self._outliers[exam.draw.seed]:
            if (verdict := verdict.then(self._beside(huge, exam, attempts, right))).fault:
                break
        return verdict

    def _beside(
        self, huge: outlier.Outlier, exam: Exam, attempts: dict[str, outlier.Attempt], right: Sequence[Tensor]
    ) -> Verdict:
        verdict = _verdict(exam, {occasion: huge.beside(attempt, right) for occasion, attempt in attempts.items()})
        if not verdict.fault:
            return verdict
        # Eager was tried with one line at a time, and Inductor, whose library calls may differ, not at all.
        baselines = (huge.beside(_attempt(run), right) for run in (self._runs.eager, self._runs.compiled))
        if not any(_verdict(exam, {"": baseline}).fault for baseline in baselines):
            return dataclasses.replace(verdict, fault=f"{huge}, {verdict.fault}")
        first = dataclasses.replace(huge, lines=huge.lines[:1])
        return self._beside(first, exam, attempts, right) if huge.lines[1:] else Verdict()

    @functools.cached_property
    def _examiner(self) -> Examiner:
        data = self._draws.data
        with slices.Meter(self._draws.real[:data]) as meter:
            self._runs.eager(self._draws.real)
        share, slicing = meter.share(self._device, _RUN_SECONDS), None
        if share < 1 and (axis := slices.axis_of(self._draws.graph, meter.memory(self._device))) is not None:
            # Real rows may all be alike, and would then seem independent.
            inputs = self._draws.make("random 1", self._seed)
            slicing = slices.find(inputs, data, self._runs.eager(inputs), self._runs.exact, share, axis)
        return Examiner(self._device, self._tolerance, slicing)

    def _series(self, name: str) -> Iterator[Draw]:
        strengths = draws.strengths(name)
        for strength in strengths:
            seed = draws.derive(self._seed, name, strength)
            if name == draws.OUTLIER and not self._find_outliers(seed, strength):
                continue
            inputs = self._draws.make(name, seed, strength)
            slicing = self._examiner.slicing
            planted = self._draws.plant(name, inputs, seed, slicing.axis if slicing else 0)
            last = bool(planted) or strength == strengths[-1]
            # What an infinity saturates has no error, so it can leave as few rows to measure as uneven scales do.
            uneven = name in (draws.UNEVEN, draws.INFINITY, draws.INFINITIES) and strength > 0
            yield Draw(name, seed, inputs, self._runs, last, uneven, planted, finite_only=name == draws.HUGE)

    def _find_outliers(self, seed: int, strength: float) -> list[outlier.Outlier]:
        if seed not in self._outliers:
            inputs = self._draws.make(draws.OUTLIER, seed, strength)
            self._outliers[seed] = outlier.find(inputs, self._draws.domains, self._draws.data, seed, self._runs.eager)
        return self._outliers[seed]


def _attempt(run: outlier.Eager) -> outlier.Attempt:
    return lambda inputs: (run(inputs), None)


def _verdict(exam: Exam, attempts: dict[str, outlier.Attempt]) -> Verdict:
    """`attempts` are keyed by the words for their occasion. The first needs none."""
    (_, direct), *reruns = attempts.items()
    first, fault = direct(exam.draw.inputs)
    verdict = Verdict(fault) if fault else exam.check(first)
    for occasion, rerun in reruns:
        if verdict.fault:
            break
        outputs, fault = rerun(exam.draw.inputs)
        # Atomics may reorder a sum, so other bits are judged and not refused.
        if fault or len(outputs) != len(first) or not all(map(tensors.same_bits, outputs, first)):
            again = Verdict(fault) if fault else exam.check(outputs)
            if again.fault:  # the first run was precise enough, so precision is not the cause
                cause = Cause.RACE if occasion == _SECOND else None
                again = dataclasses.replace(again, fault=f"{occasion}, {again.fault}", cause=cause)
            verdict = verdict.then(again)
        del outputs
    return verdict
