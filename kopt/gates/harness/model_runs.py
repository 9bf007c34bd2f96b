"""The runs of a model that gate 3 compares: the stitched model's, and those from which its references come."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kopt.capture.runs import seeded
from kopt.errors import InternalError, SpecError
from kopt.gates.harness.call_sequence import CallSequence, count_completed
from kopt.gates.harness.outputs import NamedOutputs, named_outputs
from kopt.gates.numerics.float64 import widen
from kopt.gates.numerics.float64_model import Float64Model


@dataclass(frozen=True)
class ModelVersions:
    """A model as the user gave it, under torch.compile, and in float64. Every run of them starts from `seed`."""

    eager: Callable[..., Any]
    compiled: Callable[..., Any]
    float64: Float64Model
    seed: int


class ModelRuns:
    """Runs of one call or of several in a row, with any values for their tensors. Each starts from one state and seed.

    A run's results are the tensors of its outputs, then the inputs and buffers that are `written`, as it leaves them.
    """

    def __init__(self, versions: ModelVersions, calls: CallSequence, written: Collection[str]) -> None:
        self._versions, self.calls, self.inputs, self.written = versions, calls, calls.inputs, written
        found = self.run(versions.eager, self.inputs, Tensor.detach)
        self.names = [name for name, leaf in found.items() if isinstance(leaf, Tensor)]
        self.expected = {name: _describe(leaf) for name, leaf in found.items()}

    def run(
        self, fn: Callable[..., Any], inputs: Sequence[Tensor], keep: Callable[[Tensor], Tensor] = torch.clone
    ) -> NamedOutputs:
        def kept(found: Mapping[str, Tensor | str], suffix: str = "") -> NamedOutputs:
            # CUDA graphs reuse an output's memory, and the state is about to be written or restored.
            return {name + suffix: keep(x.detach()) if isinstance(x, Tensor) else x for name, x in found.items()}

        calls = self.calls.made_with(inputs)
        found: NamedOutputs = {}
        snapshot = self.calls.snapshot(self._versions.eager, calls[0], inputs, self.written)
        try:
            with seeded(self._versions.seed, *snapshot.gpus):
                for number, call in enumerate(calls, 1):
                    suffix = f" of call {number}" if len(calls) > 1 else ""
                    found |= kept(named_outputs(fn(*call.args, **call.kwargs)), suffix)
            return found | kept(snapshot.changed())
        finally:
            snapshot.restore()

    def difference(self, found: NamedOutputs, names: Sequence[str]) -> str | None:
        """How a run's results differ in form from the model's, among these."""
        for name in names:
            actual, expected = _describe(found.get(name, "absent")), self.expected.get(name, "absent")
            if expected == "absent" and not name.startswith("output"):
                return f"`{name}` was written, and the model leaves it alone"
            if actual != expected:
                return f"`{name}` is {actual}, and the model's is {expected}"
        return None

    def results(self, found: NamedOutputs) -> list[Tensor]:
        if fault := self.difference(found, self.names):
            raise SpecError(f"Two runs of the model from the same state differ in form: {fault}. Make them alike.")
        return [leaf for name in self.names if isinstance(leaf := found[name], Tensor)]

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.results(self.run(self._versions.eager, inputs))

    def compiled(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.results(self.run(self._versions.compiled, inputs))

    def exact(
        self, inputs: Sequence[Tensor], promote: Callable[[Tensor], Tensor] = widen, leaky: bool = False
    ) -> list[Tensor]:
        wide = self._versions.float64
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


def _describe(leaf: Tensor | str) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else leaf


def calls_with_same_graphs(versions: ModelVersions, calls: CallSequence, written: Collection[str]) -> CallSequence:
    """Those of the calls that keep to the first one's graphs, and that torch.compile can take.

    A bundle does not serve a call with other graphs, so that would cost a compilation and prove nothing.
    """
    first: set[str] = set()

    def same_graphs(*args: Any, **kwargs: Any) -> None:
        with versions.float64.listing() as taken:
            versions.float64.run(*args, **kwargs)
        if first and not taken <= first:
            raise ValueError("This call has other graphs.")
        first.update(taken)

    for fn in (same_graphs, versions.compiled):
        if len(calls) > 1:
            snapshot = calls.snapshot(versions.eager, calls.example, calls.inputs, written)
            try:
                with seeded(versions.seed, *snapshot.gpus):
                    calls = calls.first(count_completed(fn, calls))
            finally:
                snapshot.restore()
    return calls
