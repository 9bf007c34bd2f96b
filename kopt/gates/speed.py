"""Gate 4: two compiled models, timed in turn as a caller would see them. `speed_verdict` judges it."""

import functools
import itertools
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from msgspec import structs

from kopt._torch.building.parallel_tuning import tune
from kopt._torch.serving.tensors import storage_id
from kopt.bundle.schema import GateResult
from kopt.gates.speed_verdict import MARGIN
from kopt.profile.timing import Clock, compare, interleave, restored_device_times
from kopt.runtime.snapshot import Snapshot

_SECONDS = 0.75
_LEAST_ROUNDS = 21
# While few samples leave the verdict open, a gain would be dropped, or a tie kept, by chance.
_MANY_ROUNDS, _LONGER = 100, 4
_CHECKED_RUNS = (0, _LEAST_ROUNDS - 1)


@dataclass(frozen=True)
class WarmModel:
    """A compiled model that is ready to be timed, and the GPU memory that its call needs besides prepared weights."""

    fn: Callable[..., Any]
    peak_bytes: int | None

    @classmethod
    def warmed(cls, fn: Callable[..., Any], state: Snapshot, device: torch.device) -> Self:
        def run() -> int:
            fn(*state.call.args, **state.call.kwargs)
            peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
            state.restore()
            return peak

        tune(run)
        if device.type != "cuda":
            return cls(fn, None)
        run()
        # The second run, because the first warms a CUDA graph up, and a replayed one allocates nothing.
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        working = run() - before
        run()
        given = {storage_id(x): x.nbytes for x in state.tensors.values() if x.is_cuda}
        return cls(fn, working + sum(given.values()))


def time_models(
    baseline: WarmModel,
    ours: WarmModel,
    state: Snapshot,
    device: torch.device,
    check: Callable[[Any], str | None],
    on_device: bool = False,
) -> GateResult:
    """Passed here means only that the timed runs that were checked gave right answers.

    With `on_device`, both are also timed there alone, to tell what the kernels gain from what changes on the host.
    """
    clock, call = Clock(device), state.call
    wrong: list[str] = []
    undos: list[Callable[[], None]] = []

    def sampler(model: WarmModel) -> Callable[[], float]:
        runs, undo = itertools.count(), state.restore

        def sample() -> float:
            nonlocal undo
            outputs, run = [], next(runs)
            ms = clock.call_ms(lambda: outputs.append(model.fn(*call.args, **call.kwargs)))
            if not run:
                undos.append(undo := state.undoing())
            if model is ours and run in _CHECKED_RUNS and (fault := check(outputs[0])):
                wrong.append(fault)
            undo()
            return ms

        return sample

    samplers = [sampler(baseline), sampler(ours)]
    timing = compare(*(samples := interleave(samplers, _SECONDS, _LEAST_ROUNDS)))
    if timing.low < MARGIN < timing.high and len(samples[0]) < _MANY_ROUNDS:
        timing = compare(*map(operator.add, samples, interleave(samplers, _LONGER * _SECONDS, 0)))

    def undo_either() -> None:
        for undo in undos:
            undo()

    if on_device and not wrong:
        fns = [functools.partial(model.fn, *call.args, **call.kwargs) for model in (baseline, ours)]
        theirs, own = map(statistics.median, restored_device_times(clock, fns, undo_either, 0.0, _LEAST_ROUNDS, 2))
        timing = structs.replace(timing, device_ms=(round(theirs, 5), round(own, 5)))
    state.restore()
    if wrong:
        return GateResult("speed", "failed", f"A timed run gave a wrong answer. {wrong[0]}")
    peaks = {"baseline_peak_bytes": baseline.peak_bytes, "kopt_peak_bytes": ours.peak_bytes}
    return GateResult("speed", "passed", timing=structs.replace(timing, **peaks))
