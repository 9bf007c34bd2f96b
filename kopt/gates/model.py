"""Gate 3: the stitched model is as accurate as the model, on the user's inputs and on fresh ones."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from kopt.bundle.schema import GateResult
from kopt.errors import SpecError
from kopt.gates import slices, tensors
from kopt.gates.accuracy import Draw, Exam, Examiner
from kopt.gates.draws import derive
from kopt.gates.float64 import widen
from kopt.gates.leaves import Leaves, leaves
from kopt.gates.measure import Verdict
from kopt.gates.state import Reachable, Snapshot
from kopt.gates.twins import Float64Model
from kopt.graph import internals
from kopt.spec import Call

_FRESH_DRAWS = 3
_RUN_SECONDS = 0.1  # for one float64 run, of which the gate makes twenty
_USERS = "the user's inputs"


class _Runs:
    """Runs of one call, with any values for its tensor arguments. Each starts from the same state and seed.

    A run's results are the tensors of its output, then the inputs and buffers that the model writes.
    """

    def __init__(self, gate: "ModelGate", call: Call) -> None:
        self._gate, self._call = gate, call
        arguments = internals.tree_leaves((call.args, call.kwargs))
        plain = (x for x in arguments if isinstance(x, Tensor) and not tensors.is_opaque(x))
        self.inputs = list({id(x): x for x in plain}.values())
        self.written = sorted(Snapshot(gate.model, call).probe())
        found = self.run(gate.model, self.inputs, Tensor.detach)
        self.names = [name for name, leaf in found.items() if isinstance(leaf, Tensor)]
        self.expected = {name: _describe(leaf) for name, leaf in found.items()}

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Tensor], keep: Callable[[Tensor], Tensor] = torch.clone
    ) -> Leaves:
        swaps = {id(old): new for old, new in zip(self.inputs, inputs, strict=True) if old is not new}
        call = self._call
        if swaps:
            args, kwargs = internals.tree_map_only(Tensor, lambda x: swaps.get(id(x), x), (call.args, call.kwargs))
            call = Call(*args, **kwargs)
        snapshot = Snapshot(self._gate.model, call, self.written)
        try:
            with _seeded(self._gate.seed, snapshot):
                found = leaves(fn(*call.args, **call.kwargs))
            found |= snapshot.changed()
            # CUDA graphs reuse an output's memory, and the state is about to be restored.
            return {name: keep(leaf.detach()) if isinstance(leaf, Tensor) else leaf for name, leaf in found.items()}
        finally:
            snapshot.restore()

    def entangled(self) -> set[int]:
        """The inputs that share memory with a written tensor. Compiled code takes that for granted, unguarded."""
        held = Reachable(self._gate.model, self._call).tensors
        written = [held[name] for name in self.written if name in held]
        shared = {
            internals.storage_id(x)
            for x in written
            if any(y is not x and internals.storage_id(y) == internals.storage_id(x) for y in held.values())
        }
        known = {id(x) for x in held.values()}
        return {i for i, x in enumerate(self.inputs) if id(x) in known and internals.storage_id(x) in shared}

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
            return self.results(self.run(wide.run, inputs, wide.twin))
        finally:
            wide.start()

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
        self._runs = _Runs(self, call)
        self._start = Snapshot(model, call, self._runs.written)

    def judge(self, fast: Callable[..., Any]) -> GateResult:
        def sit(exam: Exam) -> Verdict:
            runs = exam.draw.runs
            assert isinstance(runs, _Runs)
            found = runs.run(fast, exam.draw.inputs)
            fault = runs.difference(found, [*runs.expected, *found])
            return Verdict(fault) if fault else exam.check(runs.results(found))

        return self._examiner.judge("model", self._series(), sit)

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

    @functools.cached_property
    def _examiner(self) -> Examiner:
        runs = self._runs
        meter = slices.Meter(runs.inputs)

        def metered(*args: Any, **kwargs: Any) -> Any:
            with meter:
                return self.model(*args, **kwargs)

        outputs = runs.results(runs.run(metered, runs.inputs))
        device = next((x.device for x in (*runs.inputs, *outputs) if x.is_cuda), torch.device("cpu"))
        share = 1 if self._whole else meter.share(device, _RUN_SECONDS)
        slicing = slices.find(runs.inputs, len(runs.inputs), outputs, runs.exact, share) if share < 1 else None
        return Examiner(device, self._tolerance, slicing)

    @functools.cached_property
    def _given(self) -> list[_Runs]:
        """The user's own draws are kept, since a data loader would not repeat them for a seed."""
        made = []
        for number in range(_FRESH_DRAWS if self._draw else 0):
            with _seeded(derive(self.seed, number), Snapshot(None, self._call)):
                call = self._draw() if self._draw else self._call
            made.append(_Runs(self, call))
            found, expected = ([(x.shape, x.dtype) for x in runs.inputs] for runs in (made[-1], self._runs))
            if found != expected:
                raise SpecError(f"`draw` returned tensors {found}, and the example has {expected}. Make them alike.")
        return made

    def _users(self) -> Draw:
        return Draw(_USERS, self.seed, self._runs.inputs, self._runs)

    def _series(self) -> Iterator[list[Draw]]:
        yield [self._users()]
        for number in range(_FRESH_DRAWS):
            name, seed = f"fresh inputs {number + 1}", derive(self.seed, number)
            if self._given:
                yield [Draw(name, seed, self._given[number].inputs, self._given[number])]
                continue
            fixed = self._runs.entangled()
            inputs = [x if i in fixed else _blend(x, derive(seed, i)) for i, x in enumerate(self._runs.inputs)]
            if any(new is not old for new, old in zip(inputs, self._runs.inputs, strict=True)):
                yield [Draw(name, seed, inputs, self._runs)]


def _blend(real: Tensor, seed: int) -> Tensor:
    """Rows in a new order, each mixed with another. That keeps every range, sum and order that all rows obey."""
    if not real.is_floating_point() or real.layout != torch.strided or real.itemsize == 1 or tensors.is_whole(real):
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
