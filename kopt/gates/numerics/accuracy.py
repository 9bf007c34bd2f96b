"""What gates 2 and 3 share: a draw's references, and the passage through all draws."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from kopt.bundle.schema import DrawResult, GateResult
from kopt.gates.numerics import planted, slices
from kopt.gates.numerics.draws import derive
from kopt.gates.numerics.float64 import Jitter, widen
from kopt.gates.numerics.measure import RHO, Verdict, finiteness, measure
from kopt.gates.numerics.planted import Excuse, Planted
from kopt.gates.numerics.yardstick import Reference, Ties, Yardstick
from kopt.graph import tensors

JITTERS = 4
# A ratio that rests on a few values is noisy, so a miss by less than NARROW times its bound is measured again.
MORE_JITTERS, NARROW = 16, 8.0
_CACHE_SHARE = 1 / 16
_FEW_ROWS = 16
_HOPELESS = 0.1  # a yardstick of this share of the largest value says that rounding decides the output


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


@dataclass(frozen=True)
class Answer:
    """A draw's references. An empty output has none."""

    types: list[tuple[tuple[int, ...], torch.dtype, str]]
    references: dict[int, Reference]
    rests: dict[int, slices.Rest]

    def _floats(self) -> list[Reference]:
        return [found for found in self.references.values() if found.exact.is_floating_point()]

    def says_little(self, real: "Answer") -> bool:
        """Whether overflow, NaN or rounding leaves too little to judge, compared with the real inputs."""
        return any(
            this.agreed < 0.5
            or this.count * that.exact.numel() < that.count * this.exact.numel() / 2
            or (this.peak > 0 < that.peak and this.worst / this.peak > max(_HOPELESS, 4 * that.worst / that.peak))
            for this, that in zip(self._floats(), real._floats(), strict=False)
        )

    def is_uneven(self, real: "Answer") -> bool:
        """Whether a few rows dwarf the others' yardsticks, as near ties do in a saturated softmax."""
        pairs = zip(self._floats(), real._floats(), strict=False)
        return any(this.carriers < min(_FEW_ROWS, that.carriers / 4) for this, that in pairs)


class Exam:
    """Judges outputs on one draw. If `partial`, some rules cannot apply to it, and a milder draw must follow."""

    def __init__(self, examiner: "Examiner", draw: Draw, answer: Answer, real: Answer | None) -> None:
        self.examiner, self.draw, self.answer = examiner, draw, answer
        self.finite_only, self.uneven = draw.finite_only, draw.uneven
        if real and not draw.last:
            self.finite_only, self.uneven = answer.says_little(real), draw.uneven or answer.is_uneven(real)
        self.partial = (self.finite_only, self.uneven) != (draw.finite_only, draw.uneven)

    def check(self, outputs: Sequence[Tensor]) -> Verdict:
        if fault := self._mismatch(outputs):
            return Verdict(fault)
        parts = self.examiner.parts(self.draw, outputs)
        verdict = self.compare(parts)
        if verdict.fault and self.draw.planted and not self.draw.has_nan:
            references, excuses = self.answer.references, self._excuses
            mended = {i: excuses[i].mend(parts[i], references[i].exact) for i in excuses.keys() & references.keys()}
            parts = [mended.get(i, part) for i, part in enumerate(parts)]
            verdict = self.compare(parts)
        if verdict.fault and verdict.excess < NARROW:
            verdict = self.compare(parts, self._thorough)
        for i, rest in () if self.finite_only else self.answer.rests.items():
            if not verdict.fault and (fault := rest.fault(self.answer.references[i], outputs[i], self.uneven)):
                verdict = verdict.then(Verdict(f"{self.draw.runs.label(i)} {fault}"))
        return verdict

    def compare(self, parts: Sequence[Tensor], answer: Answer | None = None) -> Verdict:
        verdict = Verdict()
        for i, reference in (answer or self.answer).references.items():
            if self.finite_only:
                found = Verdict(finiteness(reference, parts[i]))
            else:
                found = measure(reference, parts[i], self.uneven, self.examiner.tolerance)
            if found.fault:
                name = self.draw.runs.label(i) + (", in the slices checked," if self.examiner.slicing else "")
                return replace(found, fault=f"{name} {found.fault}").then(verdict)
            verdict = verdict.then(found)
        return verdict

    @functools.cached_property
    def _thorough(self) -> Answer:
        return self.examiner.work_out(self.draw, thorough=True)

    @functools.cached_property
    def _excuses(self) -> dict[int, Excuse]:
        """They cost three float64 runs for each infinity, so they are sought only once a value differs."""
        return planted.excuses(self.draw.planted, self.draw.inputs, functools.partial(self.examiner.exact, self.draw))

    def _mismatch(self, outputs: Sequence[Tensor]) -> str | None:
        if len(outputs) != len(self.answer.types):
            return f"there are {len(outputs)} outputs, and the reference has {len(self.answer.types)}"
        for i, (output, expected) in enumerate(zip(outputs, self.answer.types, strict=True)):
            if _type(output) != expected:
                found, wanted = ("{1} {0} on {2}".format(*x) for x in (_type(output), expected))
                return f"{self.draw.runs.label(i)} is {found}, and the reference is {wanted}"
        return None


class Examiner:
    """Works out references, and keeps them for later candidates while they fit."""

    def __init__(self, device: torch.device, tolerance: float | None, slicing: slices.Slicing | None) -> None:
        self.tolerance, self.slicing = tolerance, slicing
        self._room = slices.device_memory(device) * _CACHE_SHARE
        self._kept: dict[tuple[str, int], Answer] = {}

    def exam(self, draw: Draw, real: Answer | None = None) -> Exam:
        key = draw.name, draw.seed
        answer = self._kept.get(key) or self.work_out(draw)
        nbytes = sum(reference.nbytes for reference in answer.references.values())
        if key not in self._kept and nbytes <= self._room:
            self._kept[key] = answer
            self._room -= nbytes
        return Exam(self, draw, answer, real)

    def judge(
        self, gate: Literal["region", "model"], series: Iterable[Iterable[Draw]], sit: Callable[[Exam], Verdict]
    ) -> GateResult:
        """Has `sit` take each draw, the real inputs first. Each series holds ever milder forms of a draw, if any."""
        results: list[DrawResult] = []
        real: Answer | None = None
        zeros_pass = stale_passes = True
        for draws in series:
            verdict = None
            for draw in draws:
                exam = self.exam(draw, real)
                verdict = sit(exam)
                if verdict.fault or not exam.partial:
                    break
            if verdict is None:
                continue
            ratios = verdict.rho, verdict.group_rho, verdict.rms_ratio
            results.append(DrawResult(draw.name, draw.seed, not verdict.fault, *ratios))
            if verdict.fault:
                detail = f'On the draw "{draw.name}", {verdict.fault}.'
                sliced = self.slicing is not None
                return GateResult(gate, "failed", detail, draws=tuple(results), sliced=sliced, cause=verdict.cause)
            if not draw.planted:
                zeros_pass = zeros_pass and _passes(exam, None)
                stale_passes = stale_passes and (real is None or _passes(exam, real))
            real = real or exam.answer
            del exam, draw  # before the next is made
        blind = zeros_pass or (stale_passes and len(results) > 1)
        return GateResult(gate, "passed", draws=tuple(results), blind=blind, sliced=self.slicing is not None)

    def parts(self, draw: Draw, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.slicing.of_outputs(outputs, self.slicing.rows(draw.seed)) if self.slicing else outputs

    def exact(self, draw: Draw, leaky: bool) -> list[Tensor]:
        return draw.runs.exact(self._covered(draw), leaky=leaky)

    def _covered(self, draw: Draw) -> Sequence[Tensor]:
        return self.slicing.of_inputs(draw.inputs, self.slicing.rows(draw.seed)) if self.slicing else draw.inputs

    def work_out(self, draw: Draw, thorough: bool = False) -> Answer:
        eager: Sequence[Tensor] = draw.runs.eager(draw.inputs)
        compiled: Sequence[Tensor] = draw.runs.compiled(draw.inputs)
        types = [_type(output) for output in eager]
        judged = [i for i, output in enumerate(eager) if output.numel()]
        rests = {i: slices.Rest(eager[i], compiled[i]) for i in judged if self.slicing and not draw.planted}
        eager, compiled = self.parts(draw, eager), self.parts(draw, compiled)
        reached: Sequence[Tensor | None] = [None] * len(eager)
        if draw.has_nan:
            reached = planted.reached(draw.planted, draw.inputs, functools.partial(self.exact, draw))
        inputs = self._covered(draw)
        exact = draw.runs.exact(inputs, leaky=draw.has_nan)
        floats = {
            i: Yardstick(exact[i], eager[i], compiled[i], reached[i]) for i in judged if tensors.is_real(eager[i])
        }
        others = {i: Ties(exact[i], eager[i], compiled[i]) for i in judged if i not in floats}
        del eager, compiled, exact, reached

        def add(gatherers: dict[int, Yardstick] | dict[int, Ties], jitter: Jitter) -> None:
            moved = draw.runs.exact(inputs, jitter) if gatherers else []
            for i, gatherer in gatherers.items():
                gatherer.add(moved[i])

        for run in range(0 if draw.finite_only else MORE_JITTERS if thorough else JITTERS):
            add(floats, Jitter(derive(draw.seed, "jitter", run)))
            if thorough:  # each way in turn, so that one of the two crosses a near tie
                add(others, Jitter(derive(draw.seed, "tie", run // 2), RHO * (-1) ** run, by_value=True))
        return Answer(types, {i: (floats[i] if i in floats else others[i]).finish() for i in judged}, rests)


def _type(tensor: Tensor) -> tuple[tuple[int, ...], torch.dtype, str]:
    return tuple(tensor.shape), tensor.dtype, tensor.device.type


def _passes(exam: Exam, other: Answer | None) -> bool:
    """Whether another draw's answer would pass, or zeros."""
    outputs = {}
    for i, reference in exam.answer.references.items():
        dtype = exam.answer.types[i][1].to_real()
        if other is None:
            outputs[i] = reference.exact.new_zeros((), dtype=dtype).expand(reference.exact.shape)
        elif i in other.references and other.references[i].exact.shape == reference.exact.shape:
            outputs[i] = other.references[i].exact.to(dtype)
        else:
            return False
    return not exam.compare([outputs.get(i, torch.empty(0)) for i in range(len(exam.answer.types))]).fault
