"""The end of gates 3 and 4: the user's workload runs on the loaded model, and is timed as a whole."""

import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kopt._torch.building.parallel_tuning import tune
from kopt.bundle.schema import Bundle, GateResult
from kopt.bundle.writer import write_bundle
from kopt.capture.model import CapturedModel
from kopt.capture.runs import own_kernels, seeded, user_context
from kopt.errors import FallbackWarning, IncompatibleBundle, ResourceError
from kopt.gates.errors import failed_by
from kopt.gates.speed_verdict import MARGIN
from kopt.profile.timing import Clock, compare, interleave
from kopt.runtime.compiler import Compiler
from kopt.runtime.load import bundle_server, load, status
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.loaded import Loaded, wrap
from kopt.runtime.server import BundleServer
from kopt.runtime.snapshot import Snapshot
from kopt.spec import Call
from kopt.workers.device import require_usable, using
from kopt.workers.job import retire, stage

_SECONDS, _LEAST_ROUNDS = 2.0, 3


def gate_workload(model: CapturedModel, bundle: Bundle, timed: bool) -> tuple[GateResult, ...]:
    """Gate 3 fails if a call misses. Gate 4 only reports: each call's own timing has decided what is kept."""
    stage("model")
    require_usable(model.device)
    quiet = warnings.catch_warnings(action="ignore", category=FallbackWarning)
    try:
        with (
            using(model.device),
            own_kernels(model.device),
            quiet,
            tempfile.TemporaryDirectory(prefix="kopt-") as folder,
        ):
            path = Path(folder, "staged.kopt")
            options: dict[str, Any] = {"sha256": write_bundle(bundle, path), "frozen": model.settings.frozen}
            runs, fast = _Runs(model), load(model.spec.model, path, strict=True, on_miss="raise", **options)
            coverage = _coverage(runs, fast)
            if coverage.status == "failed" or not timed:
                return (coverage,)
            is_plain = not (bundle.sources or model.settings.frozen or bundle_server(fast).replays)
            return coverage, _speed(runs, fast, fast if is_plain else _baseline(model, bundle, fast))
    except ResourceError:
        raise
    except Exception as error:  # noqa: BLE001 - a gate that throws has failed
        retire()
        return (failed_by(error, "model"),)


class _Runs:
    """Each starts from the same state and seed."""

    def __init__(self, model: CapturedModel) -> None:
        assert model.recording
        self.model, self._clock = model, Clock(model.device)
        self._state = Snapshot(model.spec.model, Call(), model.recording.written)

    def ms(self, served: Any) -> float:
        spec = self.model.spec
        try:
            with user_context(spec), seeded(self.model.settings.seed, self.model.device):
                return self._clock.call_ms(lambda: spec.inputs(served))
        finally:
            self._state.restore()

    def sampler(self, served: Any) -> Callable[[], float]:
        return functools.partial(self.ms, served)


def _coverage(runs: _Runs, fast: Any) -> GateResult:
    # The workload's own threads, or its own `except`, may swallow the error of a miss.
    with bundle_server(fast).fallbacks.collecting() as misses:
        try:
            tune(runs.sampler(fast))
        except IncompatibleBundle:
            if not misses:
                raise
    if misses:
        return GateResult("model", "failed", f"A call of the workload is not covered. {misses[0]}")
    calls = sum(status(fast).calls.values())
    if not calls:
        return GateResult("model", "failed", "The workload made no call of the loaded model.")
    return GateResult("model", "passed", "No call of the workload missed.")


def _baseline(model: CapturedModel, bundle: Bundle, fast: Loaded) -> Loaded:
    """It has torch.compile's own code and CUDA graphs, for the same ranges."""
    options = LoadOptions(fast._kopt_options.bundles, exclude=tuple(bundle.sources))
    server = BundleServer(model.spec.model, Compiler(model.owner, bundle, options), may_replay=False)
    vars(baseline := wrap(model.spec.model, options))["_kopt_server"] = server
    return baseline


def _speed(runs: _Runs, fast: Any, baseline: Any) -> GateResult:
    """The baseline is `fast` itself, if nothing in that is replaced or replayed."""
    served = [runs.model.spec.model, fast] + [baseline] * (baseline is not fast)
    samplers = list(map(runs.sampler, served))
    for sampler in samplers:
        tune(sampler)
    # Tuning bypasses CUDA graphs, which then warm up and record. On a GPU, a library may use them by itself.
    for sampler in samplers * (2 if bundle_server(fast).uses_cuda_graphs else runs.model.device.type == "cuda"):
        sampler()
    unloaded, ours, *theirs = interleave(samplers, _SECONDS, _LEAST_ROUNDS)
    detail = f"The model as it was given takes {statistics.median(unloaded):,.1f} ms."
    if compare(ours, unloaded).low > MARGIN:  # as where a library compiles its own steps, and the host sets the pace
        frozen = "" if runs.model.settings.frozen else ", or try frozen weights with CUDA graphs"
        detail += f" That is faster than with this bundle, so serve it as it is{frozen}."
    return GateResult("speed", "passed", detail, timing=compare(theirs[0] if theirs else ours, ours))
