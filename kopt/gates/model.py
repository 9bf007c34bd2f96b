"""Gate 3: the stitched model is as accurate as the model, on the user's inputs, fresh ones and calls in a row."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from kopt._torch.serving.tensors import storage_id
from kopt.bundle.schema import GateResult
from kopt.capture.runs import seeded
from kopt.capture.writes import probe
from kopt.errors import SpecError
from kopt.gates.harness.call_sequence import CallSequence, usable_calls
from kopt.gates.harness.model_runs import ModelRuns, ModelVersions, calls_with_same_graphs
from kopt.gates.harness.outputs import named_outputs
from kopt.gates.numerics import model_draws, slices
from kopt.gates.numerics.accuracy import AccuracyJudge, DrawChecker
from kopt.gates.numerics.draws import derive
from kopt.gates.numerics.float64_model import Float64Model
from kopt.gates.numerics.measure import Verdict
from kopt.gates.numerics.references import Draw
from kopt.runtime.load import bundle_server, status
from kopt.runtime.loaded import Loaded
from kopt.runtime.snapshot import Reachable, Snapshot
from kopt.spec import Call

_FRESH_DRAWS = 3  # so four calls in a row, of which the last sees what the third wrote
_RUN_SECONDS = 0.1  # for one float64 run, of which the gate makes twenty
_USERS, _MOVED = "the user's inputs", "moved weights"


def judge_loaded(
    gate: "ModelGate", fast: Loaded, entry: Callable[..., Any], replacements: Collection[str]
) -> GateResult:
    """The gate's verdict on a loaded model: it is accurate, and the bundle is what served it.

    Its `entry` point has run the example call, and `replacements` are the ids that its bundle holds.
    """
    applied, wanted = set(status(fast).applied), set(replacements)
    if applied != wanted:
        return GateResult("model", "failed", f"The model never ran {', '.join(sorted(wanted - applied))}.")
    verdict = gate.judge(entry)
    # One more graph is a branch not taken, which falls back. With more, real traffic would seldom be covered.
    if verdict.status == "passed" and (others := len(bundle_server(fast).unknown_graphs)) > 1:
        detail = (
            f"Fresh inputs gave {others} graphs that the example does not, so a bundle would seldom apply. "
            "The model's graphs depend on values, as after .item() or a boolean mask."
        )
        return structs.replace(verdict, status="failed", detail=detail)
    return verdict


class ModelGate:
    """Judges stitched versions of a model on one example call. `baseline` is the model under torch.compile.

    Make it and call it inside the user's autocast context, if any: making it runs the model. With `whole`, the
    model is never run on a slice of the rows. The gates of a range share their `float64` model.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        call: Call,
        baseline: Callable[..., Any],
        seed: int,
        tolerance: float | None,
        draw: Callable[[], Call] | None,
        whole: bool = False,
        float64: Float64Model | None = None,
    ) -> None:
        self._model, self._seed, self._tolerance, self._whole = model, seed, tolerance, whole
        self._versions = ModelVersions(model, baseline, float64 or Float64Model(model), seed)
        first = CallSequence.single(call)
        self._inputs, written = first.inputs, probe(Snapshot(model, call))
        self._aliased = _aliased(Reachable(model, call).tensors, self._inputs, written)
        self._user_draws = _user_draws(draw, first, seed) if draw else []

        # In a row, each later call takes fresh inputs, except those that carry state from the call before.
        held = Reachable(model, call).tensors
        carried = self._aliased | {id(held[name]) for name in written & held.keys()}
        later = [
            [old if id(old) in carried else new for old, new in zip(self._inputs, self._fresh(number), strict=True)]
            for number in range(_FRESH_DRAWS)
        ]
        calls, written_later = usable_calls(model, CallSequence(call, [self._inputs, *later]))
        self._calls = calls if written or written_later else first  # without state, its fresh inputs need not be kept
        self._runs = ModelRuns(self._versions, first, written | written_later)
        self._start = Snapshot(model, call, self._runs.written)

    def judge(self, fast: Callable[..., Any]) -> GateResult:
        """Single calls first. A model with state then takes calls in a row, and one with its written weights moved."""
        run_and_check = functools.partial(_run_and_check, fast)
        result = self._single_judge.judge("model", self._single_draws(), run_and_check)
        if result.status == "passed" and (runs := self._sequence_runs):
            draw = Draw(f"{len(runs.calls)} calls in a row", self._seed, runs.inputs, runs)
            result = _then(result, self._sequence_judge.judge("model", [[draw]], run_and_check))
        weights = self._written_weights()
        if result.status == "passed" and (movable := list(filter(model_draws.may_move, weights.values()))):
            # A few calls may move a weight too little to show that a copy of it is stale, as a running mean's do.
            try:
                model_draws.move_weights(movable, derive(self._seed, _MOVED))
                result = _then(result, self._single_judge.judge("model", [[self._example(_MOVED)]], run_and_check))
            finally:
                self._start.restore()
        return _blame_frozen(result, list(weights)) if result.status == "failed" and weights else result

    def check_output(self, output: Any) -> str | None:
        """For gate 4: what is wrong with the output of a run on the user's inputs. What it wrote is restored."""
        found = {name: x.clone() if isinstance(x, Tensor) else x for name, x in named_outputs(output).items()}
        self._start.restore()
        runs = self._runs
        fault = runs.difference(found, [*found, *(name for name in runs.expected if name not in runs.written)])
        if not fault:
            state = runs.run(self._model, runs.inputs) if runs.written else {}
            fault = self._single_judge.checker(self._example(_USERS)).check(runs.results(state | found)).fault
        return f"{fault}." if fault else None

    def _single_draws(self) -> Iterator[list[Draw]]:
        yield [self._example(_USERS)]
        for number in range(_FRESH_DRAWS):
            inputs, runs = self._fresh(number), self._user_runs[number] if self._user_draws else self._runs
            if self._user_draws or any(new is not old for new, old in zip(inputs, self._inputs, strict=True)):
                yield [Draw(f"fresh inputs {number + 1}", derive(self._seed, number), inputs, runs)]

    def _example(self, name: str) -> Draw:
        return Draw(name, self._seed, self._inputs, self._runs)

    def _fresh(self, number: int) -> list[Tensor]:
        if self._user_draws:
            return self._user_draws[number].inputs
        seed = derive(self._seed, number)
        inputs = enumerate(self._inputs)
        return [x if id(x) in self._aliased else model_draws.blend(x, derive(seed, i)) for i, x in inputs]

    def _written_weights(self) -> dict[str, Tensor]:
        """What the model owns and writes, though a graph that has run in float64 takes it for a weight."""
        held = Reachable(self._model, Call()).tensors if self._runs.written else {}
        names = sorted(held.keys() & self._runs.written)
        return {name: held[name] for name in names if storage_id(held[name]) in self._versions.float64.read_only}

    @functools.cached_property
    def _user_runs(self) -> list[ModelRuns]:
        return [
            ModelRuns(self._versions, call, {*probe(Snapshot(self._model, call.example)), *self._runs.written})
            for call in self._user_draws
        ]

    @functools.cached_property
    def _sequence_runs(self) -> ModelRuns | None:
        calls = calls_with_same_graphs(self._versions, self._calls, self._runs.written)
        return ModelRuns(self._versions, calls, self._runs.written) if len(calls) > 1 else None

    @functools.cached_property
    def _single_judge(self) -> AccuracyJudge:
        return self._judge_for(self._runs, self._whole)

    @functools.cached_property
    def _sequence_judge(self) -> AccuracyJudge:
        assert self._sequence_runs
        return self._judge_for(self._sequence_runs, whole=self._single_judge.slicing is None)

    def _judge_for(self, runs: ModelRuns, whole: bool) -> AccuracyJudge:
        """Unless `whole`, it covers slices of the rows where float64 would take too long over all of them."""
        meter = slices.Meter(runs.inputs)

        def metered(*args: Any, **kwargs: Any) -> Any:
            with meter:
                return self._model(*args, **kwargs)

        def exact(inputs: Sequence[Tensor]) -> list[Tensor]:
            runs.eager(inputs)  # a model refuses slices at once, where Dynamo would trace for long and log its failure
            return runs.exact(inputs)

        outputs = runs.results(runs.run(metered, runs.inputs))
        device = next((x.device for x in (*runs.inputs, *outputs) if x.is_cuda), torch.device("cpu"))
        share = 1 if whole else meter.share(device, _RUN_SECONDS)
        slicing = slices.find(runs.inputs, len(runs.inputs), outputs, exact, share) if share < 1 else None
        return AccuracyJudge(device, self._tolerance, slicing)


def _run_and_check(fast: Callable[..., Any], checker: DrawChecker) -> Verdict:
    runs = checker.draw.runs
    assert isinstance(runs, ModelRuns)
    found = runs.run(fast, checker.draw.inputs)
    fault = runs.difference(found, [*runs.expected, *found])
    return Verdict(fault) if fault else checker.check(runs.results(found))


def _user_draws(draw: Callable[[], Call], example: CallSequence, seed: int) -> list[CallSequence]:
    """They are kept, since a data loader would not repeat them for a seed."""
    made = []
    for number in range(_FRESH_DRAWS):
        with seeded(derive(seed, number), *Snapshot(None, example.example).gpus):
            made.append(CallSequence.single(draw()))
        found, expected = ([(x.shape, x.dtype) for x in call.inputs] for call in (made[-1], example))
        if found != expected:
            raise SpecError(f"`draw` returned tensors {found}, and the example has {expected}. Make them alike.")
    return made


def _aliased(held: Mapping[str, Tensor], inputs: Sequence[Tensor], written: Collection[str]) -> set[int]:
    """By id, the inputs that share memory with a written tensor. Compiled code takes that for granted, unguarded."""
    shared = {
        storage_id(x)
        for x in (held[name] for name in written if name in held)
        if any(y is not x and storage_id(y) == storage_id(x) for y in held.values())
    }
    known = {id(x) for x in held.values()}
    return {id(x) for x in inputs if id(x) in known and storage_id(x) in shared}


def _then(first: GateResult, last: GateResult) -> GateResult:
    draws = first.draws + last.draws
    return structs.replace(first, status=last.status, detail=last.detail, cause=last.cause, draws=draws)


def _blame_frozen(failed: GateResult, weights: Sequence[str]) -> GateResult:
    names = ", ".join(f"`{name}`" for name in weights[:3]) + " and others" * (len(weights) > 3)
    return structs.replace(
        failed,
        detail=f"{failed.detail} The model writes {names} as it runs, and frozen weights do not follow that. "
        "If this build is frozen, build without --frozen (frozen=False).",
    )
