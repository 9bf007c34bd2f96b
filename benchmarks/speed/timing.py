"""Times a bundle afresh against torch.compile. A process of its own: a Request is its argument, and it prints Times."""

import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import torch
from msgspec import structs
from triton.testing import do_bench

import kopt
from benchmarks.speed.measurement import Request
from benchmarks.speed.rows import NOISE, Times
from benchmarks.speed.schedule import Size
from kopt.capture.spec_loader import load_spec
from kopt.graph.environment import environment
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.roofline import Ceilings
from kopt.profile.timing import Clock, compare, interleave
from kopt.runtime.load import bundle_server
from kopt.spec import as_calls
from kopt.workers.device import using

_QUIET = 0.05
_ATTEMPTS = 3
_FAR = 10  # times the floor
_REPLAY_MS = 0.05  # allowed for what a CUDA graph costs besides copying its inputs


def time_bundle(request: Request) -> Times:
    device = torch.device("cuda", 0) if request.spec.device == "cuda" else torch.device("cpu")
    bundle = kopt.inspect(request.bundle)
    options, frozen = bundle.stitch.compile["options"], bundle.evidence[0].environment.frozen
    if "device" in request.spec.args:  # so that the factory's imports do not hold the device
        load_spec(structs.replace(request.spec, args=request.spec.args | {"device": "meta"}), seed=0)
    with using(device):
        spec = load_spec(request.spec, seed=0)
        call = as_calls(spec.inputs)[0]

        def warmed(model: Any) -> Callable[[], object]:
            run = functools.partial(model, *call.args, **call.kwargs)
            for _ in range(3):  # CUDA graphs warm up, record, then replay
                run()
            return run

        fast = kopt.load(spec.model, request.bundle, frozen=frozen, strict=True, on_miss="raise")
        pair = [warmed(torch.compile(spec.model, options=options)), warmed(fast)]
        clock, ceilings = Clock(device), measure_ceilings(device)
        with _pinned(request.cores):
            samples, delay = _undisturbed(clock, pair)
            queued = [do_bench(run, warmup=5, rep=40, return_mode="median") for run in pair if clock.gpu]
            host_ms = min(clock.host_ms(pair[0]) for _ in range(3))
        baseline_ms, other_ms = statistics.median(samples[0]), None
        graphs = bool(options.get("triton.cudagraphs"))
        copy_ms = 2 * request.size.inputs / ceilings.bytes
        # The most that switching could save, so that a second baseline is compiled only where it might win.
        at_stake_ms = copy_ms + _REPLAY_MS if graphs else host_ms - copy_ms
        floor_ms = _floor_ms(request.size, ceilings, device) if request.size.flops else None
        with _unless_unfit_for_cuda_graphs():
            if request.try_other and at_stake_ms > NOISE * baseline_ms:
                other = warmed(torch.compile(spec.model, options=options | {"triton.cudagraphs": not graphs}))
                with _pinned(request.cores):
                    other_ms = round(baseline_ms / compare(*_undisturbed(clock, [pair[0], other])[0]).speedup, 4)
            if clock.gpu and floor_ms and statistics.median(samples[1]) > _FAR * floor_ms:
                _print_kernels(pair[1])  # last, since the profiler may leave launches slower
    timing = compare(*samples)
    return Times(
        baseline_ms=round(baseline_ms, 4),
        kopt_ms=round(statistics.median(timing.kopt_ms), 4),
        speedup=round(timing.speedup, 3),
        interval=(round(timing.low, 3), round(timing.high, 3)),
        prepared_bytes=bundle_server(fast).store.nbytes,
        queued_speedup=round(queued[0] / queued[1], 3) if queued else None,
        other_baseline_ms=other_ms,
        floor_ms=floor_ms and round(floor_ms, 5),
        host_delay=round(delay, 3),
    )


def _undisturbed(clock: Clock, runs: Sequence[Callable[[], object]]) -> tuple[list[list[float]], float]:
    """Paired samples, taken again if the host kept this thread waiting. Waiting for a GPU spins, so it is no delay."""
    attempts = []
    for _ in range(_ATTEMPTS):
        wall, busy = time.perf_counter(), time.thread_time()
        samples = interleave([functools.partial(clock.call_ms, run) for run in runs], seconds=0.5, least=21)
        attempts.append((samples, max(0.0, 1 - (time.thread_time() - busy) / (time.perf_counter() - wall))))
        if attempts[-1][1] <= _QUIET:
            break
    return min(attempts, key=lambda attempt: attempt[1])


def _print_kernels(run: Callable[[], object]) -> None:
    """For the case's log: where one call spends the GPU's time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total):
        if kernel.device_time_total:
            print(f"{kernel.device_time_total:9.1f} us {kernel.count:4d}x {kernel.key[:150]}")


@contextlib.contextmanager
def _unless_unfit_for_cuda_graphs() -> Iterator[None]:
    """torch.compile cannot replay a model that keeps one call's result for the next, so that is no baseline."""
    try:
        yield
    except RuntimeError as error:
        if "output of CUDAGraphs that has been overwritten" not in str(error):
            raise
        print("torch.compile cannot run this model with CUDA graphs.")


@contextlib.contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """Moves this thread to the cores that no build uses. The device's lock keeps other timings off them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _floor_ms(size: Size, ceilings: Ceilings, device: torch.device) -> float:
    """As `kopt.profile.roofline` reckons it, for the whole model as one region."""
    precision = environment(device).precision
    exact = size.half or device.type == "cpu"
    work = sum(count * (1 if exact else 2 if precision[kind] == "tf32" else 3) for kind, count in size.flops.items())
    moved = size.inputs + size.weights + size.outputs
    return ceilings.launch_ms + max(moved / ceilings.bytes, work / ceilings.flops)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        times = time_bundle(msgspec.json.decode(sys.argv[1], type=Request))
    print(msgspec.json.encode(times).decode())
