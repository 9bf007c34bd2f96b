"""Running gates 3 and 4 on staged bundles, through the real `kopt.load`."""

import contextlib
import functools
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from msgspec import structs

from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.static_caches import with_static_caches
from kopt.bundle.calls import describe_call
from kopt.bundle.compat import uses_cuda_graphs
from kopt.bundle.schema import Bundle, GateResult
from kopt.bundle.sizes import sizes_of
from kopt.bundle.writer import write_bundle
from kopt.capture.groups import Group
from kopt.capture.model import CapturedModel
from kopt.capture.runs import own_kernels, user_context
from kopt.capture.writes import preserved
from kopt.errors import FallbackWarning, IncompatibleBundle, ResourceError, SpecError
from kopt.gates.errors import failed_by
from kopt.gates.model import ModelGate, judge_loaded
from kopt.gates.numerics.float64_model import Float64Model
from kopt.gates.speed import WarmModel, time_models
from kopt.graph.weights import owned_tensors
from kopt.runtime.load import bundle_server, load
from kopt.runtime.loaded import Loaded
from kopt.runtime.resizing import resized
from kopt.runtime.signature import arguments_of
from kopt.runtime.snapshot import Reachable, Snapshot
from kopt.spec import Call, as_calls
from kopt.workers.device import require_usable, using
from kopt.workers.job import retire, stage

_RECORDED_DRAWS = 4


class ModelGates:
    """For one example call, or the samples of one graph of a range.

    It keeps the baseline, the last few stitched models, and the references of the last sample.
    """

    _state: Snapshot  # while a job runs

    def __init__(self, model: CapturedModel, call: int) -> None:
        self.captured = model.calls[call]
        self._model, self._group = model, self.captured.group
        self._spec, self._settings, self._device = self._group.spec, model.settings, model.device
        self._sample = 0
        self._stitched: dict[str, tuple[Loaded, dict[int, WarmModel]]] = {}
        self._baselines: dict[int, WarmModel] = {}

    @property
    def has_stitched(self) -> bool:
        return bool(self._stitched)

    def compile_ahead(self, staged: Bundle | None) -> None:
        with self._running(0):
            _ = self._baseline
            with self._float64.listing():
                self._float64.run(*self._call.args, **self._call.kwargs)
            self._state.restore()
            if staged:
                self._load(staged)

    def accuracy(self, staged: Bundle, sample: int = 0) -> GateResult:
        def judge() -> GateResult:
            fast, warmed = self._load(staged)
            return judge_loaded(self._gate, fast, warmed.fn, staged.sources)

        return self._guarded("model", judge, sample)

    def speed(self, staged: Bundle, against: Bundle | None, sample: int = 0) -> GateResult:
        def measure() -> GateResult:
            other = self._load(against)[1] if against else self._baseline
            fast, ours = self._load(staged)
            gate = self._gate
            on_device = not against and self._device.type == "cuda" and uses_cuda_graphs(self._settings.compile)
            result = time_models(other, ours, self._state, self._device, gate.check_output, on_device)
            store = bundle_server(fast).store
            memory = {"prepared_bytes": store.nbytes, "temporary_bytes": store.temporary_bytes}
            timing = result.timing and structs.replace(result.timing, **memory)
            return structs.replace(result, timing=timing)

        return self._guarded("speed", measure, sample)

    @property
    def _call(self) -> Call:
        return self.captured.runs[self._sample].call

    @property
    def _baseline(self) -> WarmModel:
        if self._sample not in self._baselines:
            self._baselines[self._sample] = WarmModel.warmed(self._compiled, self._state, self._device)
        return self._baselines[self._sample]

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """With the open dimensions and the static caches that the stitched model has."""
        arguments, config = self._settings.compile, self._model.config
        backend: Callable[..., Any] = functools.partial(inductor.compile_graph, config=config)
        if self._model.recording and config.get("triton.cudagraphs"):
            backend = with_static_caches(backend)
        fullgraph = bool(arguments.get("fullgraph"))
        return compile_isolated(self._spec.model, backend, False, fullgraph, self._group.call_range)

    @functools.cached_property
    def _float64(self) -> Float64Model:
        return Float64Model(self._spec.model, self.captured.recurrent, self._group.call_range)

    @functools.cached_property
    def _gate(self) -> ModelGate:
        draw = self._spec.draw
        fresh = (lambda: _matching(draw(), self._call, self._group)) if draw else self._recorded_draws()
        model, settings = self._spec.model, self._settings
        # A launcher may have its sizes written in, and would then reach past the end of fewer rows.
        whole = not owned_tensors(model) and any(seen.source.graph.launches for seen in self.captured.runs[0].graphs)
        baseline, float64 = self._baseline.fn, self._float64
        return ModelGate(model, self._call, baseline, settings.seed, settings.tolerance, fresh, whole, float64)

    def _recorded_draws(self) -> Callable[[], Call] | None:
        """A workload's other calls, brought to this sample's sizes."""
        calls = self._group.calls_at(self.captured.runs[self._sample].sizes, self._model.grouper.runs)
        others = [call for call in itertools.islice(calls, _RECORDED_DRAWS) if call is not self._call]
        return itertools.cycle(reversed(others)).__next__ if others else None

    def _load(self, staged: Bundle) -> tuple[Loaded, WarmModel]:
        with tempfile.TemporaryDirectory(prefix="kopt-") as folder:
            path = Path(folder, "staged.kopt")
            digest = write_bundle(staged, path)
            known = self._stitched.pop(digest, None)
            options: dict[str, Any] = {"frozen": self._settings.frozen, "strict": True, "on_miss": "eager"}
            fast, warmed = known or (load(self._model.spec.model, path, sha256=digest, **options), {})
        if self._sample not in warmed:
            server, entry = bundle_server(fast), self._group.range.entry
            served = server.routers[entry] if entry else fast
            with server.fallbacks.collecting() as misses:
                warmed[self._sample] = WarmModel.warmed(served, self._state, self._device)
            if misses:  # only fresh inputs may take a branch that the bundle lacks
                raise IncompatibleBundle(misses[0])
        self._stitched = dict(list(self._stitched.items())[-1:]) | {digest: (fast, warmed)}
        return fast, warmed[self._sample]

    def _guarded(self, name: Literal["model", "speed"], gate: Callable[[], GateResult], sample: int) -> GateResult:
        stage(name)
        require_usable(self._device)
        try:
            with self._running(sample):
                return gate()
        except (ResourceError, SpecError):
            raise
        except Exception as error:  # noqa: BLE001 - a gate that throws has failed
            retire()
            return failed_by(error, name)

    @contextlib.contextmanager
    def _running(self, sample: int) -> Iterator[None]:
        if sample != self._sample:
            self._sample = sample
            vars(self).pop("_gate", None)
        quiet = warnings.catch_warnings(action="ignore", category=FallbackWarning)
        device, spec, call = self._device, self._spec, self._call
        with using(device), own_kernels(device), quiet, user_context(spec), preserved(spec.model, call) as self._state:
            warnings.filterwarnings("ignore", "RNN module weights")  # in float64, they are not in cuDNN's one buffer
            yield


def _matching(drawn: Any, example: Call, group: Group) -> Call:
    """Of the calls that `draw` made, the one with the example's shapes, or one that can be given them."""
    pattern, wanted = group.range.arguments, arguments_of(example.args, example.kwargs)
    # An empty cache lists no tensors, so a filled one fits its pattern too.
    for call in sorted(as_calls(drawn), key=lambda call: _contents(call) != _contents(example)):
        if sizes_of(pattern, arguments_of(call.args, call.kwargs)) is not None:
            return resized(call, pattern, sizes_of(pattern, wanted) or {}) if group.range.bounds else call
    raise SpecError(f"`draw` made no call like {describe_call(wanted)}. Have it return inputs shaped as the examples.")


def _contents(call: Call) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in Reachable(None, call).tensors.items()}
