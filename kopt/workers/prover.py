"""Running gates 3 and 4 on staged bundles, through the real `kopt.load`."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from kopt.bundle.archive import write_bundle
from kopt.bundle.calls import describe_call
from kopt.bundle.schema import Bundle, GateResult
from kopt.errors import FallbackWarning, IncompatibleBundle, ResourceError, SpecError
from kopt.gates.errors import explain_error
from kopt.gates.model import ModelGate
from kopt.gates.speed import Contender, time_models
from kopt.gates.state import Snapshot, preserved
from kopt.graph import internals
from kopt.runtime.load import Loaded, last_miss, load, prepared_bytes, status, unknown_graphs
from kopt.runtime.signature import arguments_of
from kopt.spec import Call, Spec, as_calls
from kopt.workers.device import using
from kopt.workers.job import retire, stage
from kopt.workers.jobs import Settings


class Prover:
    """For one example call. It keeps the baseline, the references and the last few stitched models."""

    _state: Snapshot  # while a job runs

    def __init__(self, spec: Spec, call: Call, settings: Settings, device: torch.device) -> None:
        self._spec, self._call, self._settings, self._device = spec, call, settings, device
        self._stitched: dict[str, tuple[Loaded, Contender]] = {}

    def warm(self) -> None:
        with self._running():
            _ = self._baseline

    def accuracy(self, staged: Bundle) -> GateResult:
        def judge() -> GateResult:
            fast, _ = self._load(staged)
            applied, wanted = set(status(fast).applied), set(staged.sources)
            if applied != wanted:
                return GateResult("model", "failed", f"The model never ran {', '.join(sorted(wanted - applied))}.")
            verdict = self._gate.judge(fast)
            # One more graph is a branch not taken, which falls back. With more, live traffic would seldom be covered.
            if verdict.status == "passed" and (others := unknown_graphs(fast)) > 1:
                detail = (
                    f"Fresh inputs gave {others} graphs that the example does not, so a bundle would seldom apply. "
                    "The model's graphs depend on values, as after .item() or a boolean mask."
                )
                return structs.replace(verdict, status="failed", detail=detail)
            return verdict

        return self._guarded(GateResult("model", "failed"), judge)

    def speed(self, staged: Bundle, against: Bundle | None) -> GateResult:
        def measure() -> GateResult:
            other = self._load(against)[1] if against else self._baseline
            fast, ours = self._load(staged)
            gate = self._gate
            result = time_models(other, ours, self._state, self._device, gate.check_output)
            timing = result.timing and structs.replace(result.timing, prepared_bytes=prepared_bytes(fast))
            return structs.replace(result, timing=timing)

        return self._guarded(GateResult("speed", "failed"), measure)

    @functools.cached_property
    def _baseline(self) -> Contender:
        """Compiled for this call's shapes alone, as the stitched model is."""
        arguments = self._settings.compile
        backend = functools.partial(internals.inductor, config=internals.inductor_config(arguments))
        compiled = internals.compile_apart(self._spec.model, backend, False, bool(arguments.get("fullgraph")))
        return Contender.warmed(compiled, self._state, self._device)

    @functools.cached_property
    def _gate(self) -> ModelGate:
        draw = self._spec.draw
        fresh = (lambda: _matching(draw(), self._call)) if draw else None
        settings = self._settings
        return ModelGate(self._spec.model, self._call, self._baseline.fn, settings.seed, settings.tolerance, fresh)

    def _load(self, staged: Bundle) -> tuple[Loaded, Contender]:
        with tempfile.TemporaryDirectory(prefix="kopt-") as folder:
            path = Path(folder, "staged.kopt")
            digest = write_bundle(staged, path)
            entry = self._stitched.pop(digest, None)
            if entry is None:
                fast = load(self._spec.model, path, strict=True, on_miss="eager")
                entry = fast, Contender.warmed(fast, self._state, self._device)
                if miss := last_miss(fast):  # only fresh inputs may take a branch that the bundle lacks
                    raise IncompatibleBundle(miss)
        self._stitched = dict(list(self._stitched.items())[-1:]) | {digest: entry}
        return entry

    def _guarded(self, failed: GateResult, gate: Callable[[], GateResult]) -> GateResult:
        stage(failed.gate)
        try:
            with self._running():
                return gate()
        except (ResourceError, SpecError):
            raise
        except Exception as error:  # noqa: BLE001 - a gate that throws has failed
            retire()
            return structs.replace(failed, detail=explain_error(error))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        context = self._spec.context or contextlib.nullcontext
        quiet = warnings.catch_warnings(action="ignore", category=FallbackWarning)
        with using(self._device), quiet, context(), preserved(self._spec.model, self._call) as self._state:
            yield


def _matching(drawn: Any, example: Call) -> Call:
    """Of the calls that `draw` made, the one with the example's shapes."""
    wanted = arguments_of(example.args, example.kwargs)
    for call in as_calls(drawn):
        if arguments_of(call.args, call.kwargs) == wanted:
            return call
    raise SpecError(f"`draw` made no call like {describe_call(wanted)}. Have it return inputs shaped as the examples.")
