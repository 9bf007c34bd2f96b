"""Running gates 1 and 2 on a candidate: its configs are screened, and the fastest right one is gated in full."""

import contextlib
import math
import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec import structs

from kopt.bundle.schema import GateResult, Setting
from kopt.errors import Cause, ResourceError
from kopt.gates.candidate import gain_ms
from kopt.gates.errors import failed_by
from kopt.gates.static import Types, check_static, compile_configs, split_inputs, trace_configs
from kopt.gates.trial import Trial
from kopt.graph.cross_compile import launches_of
from kopt.graph.replacement import FILE_PREFIX, LoadedReplacement
from kopt.pipeline.device.device_region import DeviceRegion, device_of, device_region, make_room, recover
from kopt.pipeline.device.schema import Pinned, RegionInputs
from kopt.runtime.prepared import WeightStore
from kopt.workers.device import is_usable, lock_for, using
from kopt.workers.job import stage

_STATIC = GateResult("static", "passed")
_MAX_CONFIGS = 16
# A dependent launch hides about this much at its two ends together, which only a timing of its block can show.
_OVERLAP_MS = 0.001
_MORE_PRECISE = 8  # times less error, which no reordering of a sum gives
# A tensor's repr, where it is no stand-in without values and no quoted call of `torch.tensor`.
_PRINTED_TENSOR = re.compile(r"(?<![\w.])tensor\((?!\.\.\.)[^)]*\)")
_DECIMAL = re.compile(r"(?<![\w.])-?\d+(\.\d+(e[-+]\d+)?|e[-+]\d+)")


@dataclass
class _History:
    """The gates that the candidate has passed so far, and what its faster configs fell at."""

    passed: tuple[GateResult, ...] = ()
    failed: list[GateResult] = field(default_factory=list)


def try_candidate(
    inputs: RegionInputs,
    source: str,
    pinned: Pinned | None = None,
    must_win: bool = False,
    sizes: Mapping[str, int] = {},
) -> Trial:
    device = device_of(inputs)
    history = _History()
    try:
        stage("static")
        config, autotune = pinned or (None, None)
        first = LoadedReplacement(source, config, autotune, sizes)
        with using(device):
            trial = _try(device_region(inputs, device), first, pinned is not None, must_win, history)
            make_room(device)
        return structs.replace(trial, near_miss=any(one.cause is Cause.NEAR_MISS for one in history.failed))
    except ResourceError:
        raise
    except Exception as error:  # noqa: BLE001 - a gate that throws has failed
        recover(device)
        return Trial((*history.passed, failed_by(_without_values(error), "region" if history.passed else "static")))


def _try(region: DeviceRegion, first: LoadedReplacement, pinned: bool, must_win: bool, history: _History) -> Trial:
    replacement = (
        _fastest_right(region, [first], history.failed) if pinned else _best_config(region, first, history.failed)
    )
    if isinstance(replacement, GateResult):
        return Trial((replacement,) if replacement.gate == "static" else (_STATIC, replacement))
    trial = _gate_in_full(region, replacement, must_win, history)
    if pinned or not trial.failure or trial.failure.cause not in (Cause.IMPRECISE, Cause.NEAR_MISS):
        return trial
    history.failed.append(trial.failure)
    try:
        if (precise := _more_precise(region, replacement, first.configs)) is None:
            return trial
        second = _gate_in_full(region, precise, must_win, history)
    except Exception as error:
        if isinstance(error, ResourceError | torch.OutOfMemoryError) or not is_usable(region.device):
            raise
        return trial  # whose verdict says more than a fault in its stand-in
    if not second.failure:
        return second
    detail = f"{trial.failure.detail} A more precise config failed the {second.failure.gate} gate: "
    failure = structs.replace(trial.failure, detail=detail + second.failure.detail)
    return structs.replace(trial, gates=(*trial.gates[:-1], failure))


def _gate_in_full(region: DeviceRegion, replacement: LoadedReplacement, must_win: bool, history: _History) -> Trial:
    stage("static")
    store = WeightStore(frozen=region.frozen)
    stitched = region.compile(replacement, store)
    history.passed = (_STATIC,)
    stage("region")
    timing = region.time_against_baseline(stitched)
    timing = structs.replace(timing, prepared_bytes=store.nbytes, temporary_bytes=store.temporary_bytes)
    passed = Trial((_STATIC,), replacement.config, replacement.autotune, timing)
    if timing.low <= 1 and gain_ms(timing) > -_OVERLAP_MS and _overlaps(region, replacement):
        passed = structs.replace(passed, overlap_ms=_OVERLAP_MS)
    if must_win and not passed.may_win:
        verdict = GateResult("speed", "failed", f"{timing.speedup:.2f}x on the region alone", timing=timing)
    else:
        verdict = region.gate.judge(replacement, stitched)
    if verdict.status != "passed":
        return Trial((_STATIC, verdict), replacement.config, replacement.autotune)
    return structs.replace(passed, gates=(_STATIC, verdict))


def _overlaps(region: DeviceRegion, replacement: LoadedReplacement) -> bool:
    with contextlib.suppress(Exception):  # a source need not run on stand-ins
        return any(call.is_dependent for call in launches_of(replacement, *split_inputs(region.graph, region.inputs)))
    return False


def _best_config(
    region: DeviceRegion, first: LoadedReplacement, failed: list[GateResult]
) -> LoadedReplacement | GateResult:
    """The best of CONFIGS, then the best config of each autotuned kernel in turn."""
    best = _fastest_right(
        region, [LoadedReplacement(first.source, config) for config in first.configs[:_MAX_CONFIGS]], failed
    )
    for name, count in first.choices.items():
        start = first if isinstance(best, GateResult) else best
        options = [start.autotune | {name: i} for i in range(min(count, _MAX_CONFIGS))]
        best = _fastest_right(
            region, [LoadedReplacement(first.source, start.config, option) for option in options], failed
        )
    return best


def _more_precise(
    region: DeviceRegion, failed: LoadedReplacement, configs: Sequence[Mapping[str, Setting]]
) -> LoadedReplacement | None:
    """The first other config that computes in a higher precision.

    Where TF32 is allowed, two kernels of that precision round apart, and a saturating op can leave a group so few
    errors that ours is the larger by chance. The same arithmetic in another tiling would only fail again.
    """
    others = [config for config in configs[:_MAX_CONFIGS] if config != failed.config]
    most = region.gate.error(failed) / _MORE_PRECISE if others else 0.0
    if not 0 < most < math.inf:
        return None
    screened = (
        _fastest_right(region, [LoadedReplacement(failed.source, config, failed.autotune)], []) for config in others
    )
    return next((x for x in screened if isinstance(x, LoadedReplacement) and region.gate.error(x) < most), None)


def _fastest_right(
    region: DeviceRegion, replacements: Sequence[LoadedReplacement], failed: list[GateResult]
) -> LoadedReplacement | GateResult:
    """The fastest that is right on one draw; or else the failure that got furthest."""
    runnable: list[LoadedReplacement] = []
    failures: list[GateResult] = []

    def fail(replacement: LoadedReplacement, failure: GateResult) -> None:
        label = f"With {replacement.config | replacement.autotune}: " if len(replacements) > 1 else ""
        failures.append(structs.replace(failure, detail=label + failure.detail))
        failed.append(failures[-1])

    stage("static")
    if region.device.type == "cuda" and len(replacements) > 1 and replacements[0].uses_triton:
        with lock_for(region.device).released():
            compile_configs(replacements, region.graph, region.origin.target.environment)
    traced: dict[LoadedReplacement, Types] = {}
    for done, replacement in enumerate(replacements, start=1):
        try:
            types = check_static(replacement, region.graph, region.inputs, region.frozen, traced.get(replacement))
            if not runnable and replacements[done:] and region.device.type == "cuda":
                with lock_for(region.device).released():  # once, and not for each
                    traced = trace_configs(replacements[done:], region.graph, types, region.frozen)
            runnable.append(replacement)
        except Exception as error:
            if not is_usable(region.device):
                raise
            fail(replacement, failed_by(_without_values(error), "static"))
        if runnable and replacement.uses_triton and region.device.type == "cpu":
            break  # the interpreter's times say nothing about a config
    stage("region")
    for replacement in sorted(runnable, key=region.eager_ms) if len(runnable) > 1 else runnable:
        if (failure := region.gate.screen(replacement)) is None:
            return replacement
        fail(replacement, failure)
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
