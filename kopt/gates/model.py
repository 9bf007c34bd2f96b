"""Gate 3: the stitched model is as accurate as the model, on the user's inputs, fresh ones and calls in a row."""

import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from msgspec import structs
from torch import Tensor

from kopt._torch.serving.tensors import storage_id
from kopt.bundle.schema import GateResult
from kopt.capture.writes import probe
from kopt.errors import InternalError, SpecError
from kopt.gates.calls import Calls, completed, rehearse
from kopt.gates.leaves import Leaves, leaves
from kopt.gates.numerics import slices
from kopt.gates.numerics.accuracy import Draw, Exam, Examiner
from kopt.gates.numerics.draws import derive
from kopt.gates.numerics.float64 import widen
from kopt.gates.numerics.float64_model import Float64Model
from kopt.gates.numerics.measure import Verdict
from kopt.graph import tensors
from kopt.runtime.snapshot import Reachable, Snapshot
from kopt.spec import Call

_FRESH_DRAWS = 3  # so four calls in a row, of which the last sees what the third wrote
_RUN_SECONDS = 0.1  # for one float64 run, of which the gate makes twenty
_USERS, _MOVED = "the user's inputs", "moved weights"


class _Runs:
    """Runs of one call or of several in a row, with any values for their tensors. Each starts from one state and seed.

    A run's results are the tensors of its outputs, then the inputs and buffers that are `written`, as it leaves them.
    """

    def __init__(self, gate: "ModelGate", calls: Calls, written: Collection[str]) -> None:
        self._gate, self.calls, self.inputs, self.written = gate, calls, calls.inputs, written
        found = self.run(gate.model, self.inputs, Tensor.detach)
        self.names = [name for name, leaf in found.items() if isinstance(leaf, Tensor)]
        self.expected = {name: _describe(leaf) for name, leaf in found.items()}

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Tensor], keep: Callable[[Tensor], Tensor] = torch.clone
    ) -> Leaves:
        def kept(found: Mapping[str, Tensor | str], suffix: str = "") -> Leaves:
            # CUDA graphs reuse an output's memory, and the state is about to be written or restored.
            return {name + suffix: keep(x.detach()) if isinstance(x, Tensor) else x for name, x in found.items()}

        calls = self.calls.made_with(inputs)
        found: Leaves = {}
        snapshot = self.calls.snapshot(self._gate.model, calls[0], inputs, self.written)
        try:
            with _seeded(self._gate.seed, snapshot):
                for number, call in enumerate(calls, 1):
                    found |= kept(leaves(fn(*call.args, **call.kwargs)), f" of call {number}" if calls[1:] else "")
            return found | kept(snapshot.changed())
        finally:
            snapshot.restore()

    def difference(self, found: Leaves, names: Sequence[str]) -> str | None:
        """How a run's results differ in form from the model's, among these."""
        for name in names:
            actual, expected = _describe(found.get(name, "absent")), self.expected.get(name, "absent")
            if expected == "absent" and not name.startswith("output"):
                return f"`{name}` was written, and the model leaves it alone"
            if actual != expected:
                return f"`{name}` is {actual}, and the model's is {expected}"
        return None

    def results(self, found: Leaves) -> list[Tensor]:
        if fault := self.difference(found, self.names):
            raise SpecError(f"Two runs of the model from the same state differ in form: {fault}. Make them alike.")
        return [leaf for name in self.names if isinstance(leaf := found[name], Tensor)]

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.results(self.run(self._gate.model, inputs))

    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.results(self.run(self._gate.baseline, inputs))

    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]:
        wide = self._gate.wide
        wide.start(promote)
        try:
            found = self.run(wide.run, inputs, wide.twin)
        finally:
            wide.start()
        if fault := self.difference(found, self.names):
            self.eager(inputs)  # which raises if the model itself gives another form
            raise InternalError(
                f"kopt's float64 run of the model differs in form from the model's own: {fault}. "
                "This is a bug in kopt, so please report it."
            )
        return self.results(found)

    def label(self, output: int) -> str:
        return f"`{self.names[output]}`"


class ModelGate:
    """Judges stitched versions of a model on one example call. `baseline` is the model under torch.compile.

    Make it and call it inside the user's autocast context, if any: making it runs the model. With `whole`, the
    model is never run on a slice of the rows. With `recurrent`, such layers are traced, and so run in float64 too.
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
        recurrent: bool = False,
    ) -> None:
        self.model, self.baseline, self.seed = model, baseline, seed
        self.wide = Float64Model(model, recurrent)
        self._call, self._tolerance, self._draw, self._whole = call, tolerance, draw, whole
        first = Calls.single(call)
        self._own, written = first.inputs, probe(Snapshot(model, call))
        self._entangled, self._drawn = _entangled(model, call, self._own, written), self._user_draws()
        held = Reachable(model, call).tensors
        carried = self._entangled | {id(held[name]) for name in written & held.keys()}
        later = [
            [old if id(old) in carried else new for old, new in zip(self._own, self._fresh(number), strict=True)]
            for number in range(_FRESH_DRAWS)
        ]
        calls, written_later = rehearse(model, Calls(call, [self._own, *later]))
        self._calls = calls if written or written_later else first  # without state, its fresh inputs need not be kept
        self._runs = _Runs(self, first, written | written_later)
        self._start = Snapshot(model, call, self._runs.written)

    def judge(self, fast: Callable[..., Any]) -> GateResult:
        def sit(exam: Exam) -> Verdict:
            runs = exam.draw.runs
            assert isinstance(runs, _Runs)
            found = runs.run(fast, exam.draw.inputs)
            fault = runs.difference(found, [*runs.expected, *found])
            return Verdict(fault) if fault else exam.check(runs.results(found))

        result = self._examiner.judge("model", self._series(), sit)
        if result.status == "passed" and (runs := self._in_a_row):
            draw = Draw(f"{len(runs.calls)} calls in a row", self.seed, runs.inputs, runs)
            result = _then(result, self._row_examiner.judge("model", [[draw]], sit))
        weights = self._written_weights()
        if result.status == "passed" and (movable := list(filter(_may_move, weights.values()))):
            # A few calls may move a weight too little to show that a copy of it is stale, as a running mean's do.
            try:
                _move(movable, derive(self.seed, _MOVED))
                draw = Draw(_MOVED, self.seed, self._own, self._runs)
                result = _then(result, self._examiner.judge("model", [[draw]], sit))
            finally:
                self._start.restore()
        if result.status == "passed" or not weights:
            return result
        names = ", ".join(f"`{name}`" for name in list(weights)[:3]) + " and others" * (len(weights) > 3)
        return structs.replace(
            result,
            detail=f"{result.detail} The model writes {names} as it runs, and frozen weights do not follow that. "
            "If this build is frozen, build without --frozen (frozen=False).",
        )

    def check_output(self, output: Any) -> str | None:
        """What is wrong with the output of a run on the user's inputs. What that run wrote is restored."""
        found = {name: leaf.clone() if isinstance(leaf, Tensor) else leaf for name, leaf in leaves(output).items()}
        self._start.restore()
        runs = self._runs
        fault = runs.difference(found, [*found, *(name for name in runs.expected if name not in runs.written)])
        if not fault:
            state = runs.run(self.model, runs.inputs) if runs.written else {}
            fault = self._examiner.exam(self._users()).check(runs.results(state | found)).fault
        return f"{fault}." if fault else None

    def _written_weights(self) -> dict[str, Tensor]:
        """What the model owns and writes, though a graph that has run in float64 takes it for a weight."""
        held = Reachable(self.model, Call()).tensors if self._runs.written else {}
        names = sorted(held.keys() & self._runs.written)
        return {name: held[name] for name in names if storage_id(held[name]) in self.wide.read_only}

    @functools.cached_property
    def _in_a_row(self) -> _Runs | None:
        """For a model with state, the calls that keep to the first one's graphs, and that torch.compile can take.

        A bundle does not serve a call with other graphs, so that would cost a compilation and prove nothing.
        """
        first: set[str] = set()

        def same_graphs(*args: Any, **kwargs: Any) -> None:
            with self.wide.listing() as taken:
                self.wide.run(*args, **kwargs)
            if first and not taken <= first:
                raise ValueError("This call has other graphs.")
            first.update(taken)

        calls, written = self._calls, self._runs.written
        for fn in (same_graphs, self.baseline):
            if len(calls) > 1:
                snapshot = calls.snapshot(self.model, self._call, calls.inputs, written)
                try:
                    with _seeded(self.seed, snapshot):
                        calls = calls.first(completed(fn, calls))
                finally:
                    snapshot.restore()
        return _Runs(self, calls, written) if len(calls) > 1 else None

    @functools.cached_property
    def _examiner(self) -> Examiner:
        return self._examiner_for(self._runs, self._whole)

    @functools.cached_property
    def _row_examiner(self) -> Examiner:
        assert self._in_a_row
        return self._examiner_for(self._in_a_row, whole=self._examiner.slicing is None)

    def _examiner_for(self, runs: _Runs, whole: bool) -> Examiner:
        meter = slices.Meter(runs.inputs)

        def metered(*args: Any, **kwargs: Any) -> Any:
            with meter:
                return self.model(*args, **kwargs)

        outputs = runs.results(runs.run(metered, runs.inputs))
        device = next((x.device for x in (*runs.inputs, *outputs) if x.is_cuda), torch.device("cpu"))
        share = 1 if whole else meter.share(device, _RUN_SECONDS)
        slicing = slices.find(runs.inputs, len(runs.inputs), outputs, runs.exact, share) if share < 1 else None
        return Examiner(device, self._tolerance, slicing)

    def _user_draws(self) -> list[Calls]:
        """They are kept, since a data loader would not repeat them for a seed."""
        made = []
        for number in range(_FRESH_DRAWS if self._draw else 0):
            with _seeded(derive(self.seed, number), Snapshot(None, self._call)):
                made.append(Calls.single(self._draw() if self._draw else self._call))
            found, expected = ([(x.shape, x.dtype) for x in inputs] for inputs in (made[-1].inputs, self._own))
            if found != expected:
                raise SpecError(f"`draw` returned tensors {found}, and the example has {expected}. Make them alike.")
        return made

    @functools.cached_property
    def _given(self) -> list[_Runs]:
        written = ({*probe(Snapshot(self.model, calls.example)), *self._runs.written} for calls in self._drawn)
        return [_Runs(self, *pair) for pair in zip(self._drawn, written, strict=True)]

    def _fresh(self, number: int) -> list[Tensor]:
        if self._drawn:
            return self._drawn[number].inputs
        seed = derive(self.seed, number)
        return [x if id(x) in self._entangled else _blend(x, derive(seed, i)) for i, x in enumerate(self._own)]

    def _users(self) -> Draw:
        return Draw(_USERS, self.seed, self._own, self._runs)

    def _series(self) -> Iterator[list[Draw]]:
        yield [self._users()]
        for number in range(_FRESH_DRAWS):
            inputs, runs = self._fresh(number), self._given[number] if self._given else self._runs
            if self._given or any(new is not old for new, old in zip(inputs, self._own, strict=True)):
                yield [Draw(f"fresh inputs {number + 1}", derive(self.seed, number), inputs, runs)]


def _entangled(model: Any, call: Call, inputs: Sequence[Tensor], written: Collection[str]) -> set[int]:
    """By id, the inputs that share memory with a written tensor. Compiled code takes that for granted, unguarded."""
    held = Reachable(model, call).tensors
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


def _is_rounded(tensor: Tensor) -> bool:
    """Whether it holds measured numbers, as opposed to a mask, labels, counts or quantised values."""
    plain = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.itemsize > 1
    return plain and not tensors.is_whole(tensor)


def _may_move(weight: Tensor) -> bool:
    return _is_rounded(weight) or (weight.is_floating_point() and weight.itemsize > 1 and not weight.any())


def _move(weights: Sequence[Tensor], seed: int) -> None:
    """Shrinks each value by a tenth to a half, or fills zeros with fractions. No index made of them grows."""
    for weight in weights:
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            values = tensors.distinct(weight.detach())
            factors = torch.empty_like(values).uniform_(0.5, 0.9, generator=tensors.generator(seed, weight.device))
            values.copy_(values * factors if values.any() else factors)


def _blend(real: Tensor, seed: int) -> Tensor:
    """Rows in a new order, each mixed with another. That keeps every range, sum and order that all rows obey."""
    if not _is_rounded(real):
        return real
    old = tensors.distinct(real.detach())
    dim = next((dim for dim, size in enumerate(old.shape) if size > 1), None)
    if dim is None or not old.numel():
        return real
    low, high = torch.aminmax(old)
    if not torch.isfinite(high - low):  # an additive mask
        return real
    made, source = tensors.blank(real), tensors.generator(seed, real.device)
    order = torch.randperm(old.shape[dim], generator=source, device=real.device)
    values = tensors.distinct(made).copy_(old.index_select(dim, order))
    values.lerp_(old.index_select(dim, order.roll(1)), 0.1 + seed % 1000 / 4000).clamp_(low, high)
    return made.requires_grad_(real.requires_grad)


def _describe(leaf: Tensor | str) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else leaf


@contextlib.contextmanager
def _seeded(seed: int, snapshot: Snapshot) -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        with snapshot.same_randomness():
            random.seed(seed)
            numpy.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for index in snapshot.gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
