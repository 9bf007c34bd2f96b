"""Trying one candidate on one region: its configs are screened, and the fastest right one is gated in full."""

import functools
import math
import re
import statistics
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import structs

from kopt._torch.building.parallel_tuning import tune
from kopt._torch.serving import inductor
from kopt.bundle.schema import GateResult, Timing
from kopt.capture import tensor_files
from kopt.errors import Cause, ResourceError
from kopt.gates.errors import failed_by
from kopt.gates.region import RegionGate
from kopt.gates.static import Types, check_static, compile_ahead, split_inputs, trace_ahead
from kopt.graph.environment import set_precision
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import FILE_PREFIX, LoadedReplacement
from kopt.graph.tensors import copy
from kopt.graph.trace import AtenGraph
from kopt.pipeline.device.jobs import RegionInputs, Trial, TryCandidate
from kopt.profile.timing import compare, device_times
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched
from kopt.workers.device import is_usable, lock_for, using
from kopt.workers.job import retire, stage

_STATIC = GateResult("static", "passed")
_MAX_CONFIGS = 16
_FEW_PAIRS, _ENOUGH_PAIRS = 7, 21
_MANY_NODES, _COMPILERS = 600, 4  # from there on, Inductor's pool of compilers repays its start
_FINER = 8  # times less error, which no reordering of a sum gives
# A tensor's repr, where it is no stand-in without values and no quoted call of `torch.tensor`.
_PRINTED_TENSOR = re.compile(r"(?<![\w.])tensor\((?!\.\.\.)[^)]*\)")
_DECIMAL = re.compile(r"(?<![\w.])-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)")


class Bench:
    """A region on its device, with Inductor's code for it and its references."""

    def __init__(self, region: RegionInputs, device: torch.device) -> None:
        self.region, self.graph, self.device = region, region.graph, device
        self.frozen = region.settings.frozen
        with lock_for(device).released():
            contents = [tensor_files.read(path) for path in region.files]
        self.inputs = [tensor_files.restore(raw, self.graph.tensor(i), device) for i, raw in enumerate(contents)]
        # A region is timed on the device alone, which CUDA graphs would not change.
        self._config = inductor.config_for(region.settings.compile) | {"triton.cudagraphs": False}
        if device.type == "cuda" and len(self.graph.nodes) > _MANY_NODES:
            self._config["compile_threads"] = _COMPILERS

    @functools.cached_property
    def baseline(self) -> Callable[..., Any]:
        return self.compile(None)

    @functools.cached_property
    def gate(self) -> RegionGate:
        settings = self.region.settings
        return RegionGate(self.graph, self.inputs, self.baseline, settings.seed, settings.tolerance)

    def compile(self, program: LoadedReplacement | None, store: WeightStore | None = None) -> Callable[..., Any]:
        module = to_module(self.graph)
        source = AtenGraph(module, self.graph, list(module.graph.nodes), self.inputs, self.inputs, ())
        placed = [PlacedReplacement(program, self.graph.inputs, self.graph.outputs)] if program else []
        # A candidate's ATen ops will fuse with their neighbours in the model, so tuning them here would be wasted.
        untuned = {"coordinate_descent_tuning": False, "max_autotune_pointwise": False} if program else {}
        compiled = compile_stitched(source, placed, store or WeightStore(frozen=self.frozen), self._config | untuned)
        tune(lambda: compiled(*self.inputs))
        return compiled

    def race(self, stitched: Callable[..., Any]) -> Timing:
        """A slow region gets so few pairs that the interval spans them all, and one stall would hide any gain."""
        fns = [functools.partial(fn, *self.inputs) for fn in (self.baseline, stitched)]
        timing = compare(*device_times(self.device, fns, seconds=0.1, least=_FEW_PAIRS))
        if timing.low <= 1 < timing.speedup and len(timing.kopt_ms) < _ENOUGH_PAIRS:
            return compare(*device_times(self.device, fns, seconds=0.1, least=_ENOUGH_PAIRS))
        return timing

    def eager_ms(self, program: LoadedReplacement) -> float:
        data, weights = split_inputs(self.graph, self.inputs)
        # Nothing has shown yet that `prepare` leaves the weights alone, and later candidates share them.
        run = functools.partial(program.run, data, program.prepare(list(map(copy, weights))))
        return statistics.median(device_times(self.device, [run], seconds=0.02, least=3)[0])


_bench: Bench | None = None


def bench_for(region: RegionInputs, device: torch.device) -> Bench:
    global _bench
    if _bench is None or _bench.region != region:
        _bench = None  # frees the last region before this one is loaded
        _bench = Bench(region, device)
    return _bench


def device_of(region: RegionInputs) -> torch.device:
    """The region's device, with this process set to the model's precision flags."""
    environment = region.target.environment
    set_precision(environment.device, environment.precision)
    return torch.device("cuda", region.target.index) if environment.device == "cuda" else torch.device("cpu")


def try_candidate(job: TryCandidate) -> Trial:
    global _bench
    device = device_of(job.region)
    passed: list[GateResult] = []
    failed: list[GateResult] = []
    try:
        stage("static")
        first = LoadedReplacement(job.source, *(job.frozen or ()))
        with using(device):
            trial = _try(bench_for(job.region, device), first, job, passed, failed)
            if device.type == "cuda" and torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[1] // 16:
                _bench = None  # other workers need the room
        return structs.replace(trial, near_miss=any(one.cause is Cause.NEAR_MISS for one in failed))
    except ResourceError:
        raise
    except Exception as error:  # noqa: BLE001 - a gate that throws has failed
        if device.type == "cuda" and not is_usable(device):
            retire()
        _bench = None
        return Trial((*passed, failed_by(_without_values(error), "region" if passed else "static")))


def _try(
    bench: Bench, first: LoadedReplacement, job: TryCandidate, passed: list[GateResult], failed: list[GateResult]
) -> Trial:
    """`passed` gathers the gates that the candidate has passed, and `failed` what its faster configs fell at."""
    program = _choose(bench, first, failed) if job.frozen is None else _screened(bench, [first], failed)
    if isinstance(program, GateResult):
        return Trial((program,) if program.gate == "static" else (_STATIC, program))
    trial = _gated(bench, program, job, passed)
    if job.frozen is not None or not trial.failure or trial.failure.cause not in (Cause.IMPRECISE, Cause.NEAR_MISS):
        return trial
    failed.append(trial.failure)
    try:
        if (finer := _finer(bench, program)) is None:
            return trial
        second = _gated(bench, finer, job, passed)
    except Exception as error:
        if isinstance(error, ResourceError | torch.OutOfMemoryError) or not is_usable(bench.device):
            raise
        return trial  # whose verdict says more than a fault in its stand-in
    if not second.failure:
        return second
    detail = f"{trial.failure.detail} A more precise config failed the {second.failure.gate} gate: "
    failure = structs.replace(trial.failure, detail=detail + second.failure.detail)
    return structs.replace(trial, gates=(*trial.gates[:-1], failure))


def _gated(bench: Bench, program: LoadedReplacement, job: TryCandidate, passed: list[GateResult]) -> Trial:
    stage("static")
    store = WeightStore(frozen=bench.frozen)
    stitched = bench.compile(program, store)
    passed[:] = [_STATIC]
    stage("region")
    timing = structs.replace(bench.race(stitched), prepared_bytes=store.nbytes, temporary_bytes=store.temporary_bytes)
    if job.must_win and timing.low <= 1:
        slow = GateResult("speed", "failed", f"{timing.speedup:.2f}x on the region alone", timing=timing)
        return Trial((_STATIC, slow), program.config, program.autotune)
    verdict = bench.gate.judge(program, stitched)
    return Trial((_STATIC, verdict), program.config, program.autotune, timing if verdict.status == "passed" else None)


def _choose(bench: Bench, first: LoadedReplacement, failed: list[GateResult]) -> LoadedReplacement | GateResult:
    """The best of CONFIGS, then the best config of each autotuned kernel in turn."""
    best = _screened(
        bench, [LoadedReplacement(first.source, config) for config in first.configs[:_MAX_CONFIGS]], failed
    )
    for name, count in first.choices.items():
        start = first if isinstance(best, GateResult) else best
        options = [start.autotune | {name: i} for i in range(min(count, _MAX_CONFIGS))]
        best = _screened(bench, [LoadedReplacement(first.source, start.config, option) for option in options], failed)
    return best


def _finer(bench: Bench, failed: LoadedReplacement) -> LoadedReplacement | None:
    """The first other config that computes in a higher precision.

    Where TF32 is allowed, two kernels of that precision round apart, and a saturating op can leave a group so few
    errors that ours is the larger by chance. The same arithmetic in another tiling would only fail again.
    """
    others = [config for config in failed.configs[:_MAX_CONFIGS] if config != failed.config]
    most = bench.gate.error(failed) / _FINER if others else 0.0
    if not 0 < most < math.inf:
        return None
    screened = (_screened(bench, [LoadedReplacement(failed.source, config, failed.autotune)], []) for config in others)
    return next((x for x in screened if isinstance(x, LoadedReplacement) and bench.gate.error(x) < most), None)


def _screened(
    bench: Bench, programs: Sequence[LoadedReplacement], failed: list[GateResult]
) -> LoadedReplacement | GateResult:
    """The fastest that is right on one draw; or else the failure that got furthest."""
    runnable: list[LoadedReplacement] = []
    failures: list[GateResult] = []

    def fail(program: LoadedReplacement, failure: GateResult) -> None:
        label = f"With {program.config | program.autotune}: " if len(programs) > 1 else ""
        failures.append(structs.replace(failure, detail=label + failure.detail))
        failed.append(failures[-1])

    stage("static")
    if bench.device.type == "cuda" and len(programs) > 1 and programs[0].uses_triton:
        with lock_for(bench.device).released():
            compile_ahead(programs, bench.graph, bench.region.target.environment)
    traced: dict[LoadedReplacement, Types] = {}
    for done, program in enumerate(programs, start=1):
        try:
            types = check_static(program, bench.graph, bench.inputs, bench.frozen, traced.get(program))
            if not runnable and programs[done:] and bench.device.type == "cuda":
                with lock_for(bench.device).released():  # once, and not for each
                    traced = trace_ahead(programs[done:], bench.graph, types, bench.frozen)
            runnable.append(program)
        except Exception as error:
            if not is_usable(bench.device):
                raise
            fail(program, failed_by(_without_values(error), "static"))
        if runnable and program.uses_triton and bench.device.type == "cpu":
            break  # the interpreter's times say nothing about a config
    stage("region")
    for program in sorted(runnable, key=bench.eager_ms) if len(runnable) > 1 else runnable:
        if (failure := bench.gate.screen(program)) is None:
            return program
        fail(program, failure)
    return max(failures, key=lambda failure: failure.gate == "region")


def _without_values(error: Exception) -> Exception:
    """Without tensor values, which torch and a candidate's own `assert` both print. The words go to an LLM."""
    frames = traceback.extract_tb(error.__traceback__)
    own = frames[-1].filename.startswith(FILE_PREFIX) and (frames[-1].line or "").startswith(("raise", "assert"))
    for link in filter(None, (error, error.__cause__)):
        words = _PRINTED_TENSOR.sub("tensor(...)", str(link))
        words = _DECIMAL.sub("...", words) if own else words
        if words != str(link):
            link.args = (words,)
    return error
