"""Times a bundle afresh against torch.compile. A process of its own: a Request is its argument, and it prints Times."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch
import torch._inductor.config
from msgspec import structs
from triton.testing import do_bench

import kopt
from benchmarks.model_parts import rewinder
from benchmarks.speed.kernels import profile_kernels
from benchmarks.speed.measurement import Request
from benchmarks.speed.rows import NOISE, Side, Times
from benchmarks.speed.schedule import Size
from kopt._torch.building.parallel_tuning import tune
from kopt.capture.spec_loader import load_spec
from kopt.graph.environment import environment
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.roofline import Ceilings
from kopt.profile.timing import Clock, compare, interleave
from kopt.runtime.load import bundle_server
from kopt.spec import Call, as_calls
from kopt.workers.device import using

_QUIET = 0.05
_ATTEMPTS = 3
_FAR = 10  # times the floor
_REPLAY_MS = 0.05  # allowed for what a CUDA graph costs besides copying its inputs

Runs = Mapping[str, Callable[[], object]]


class Timer:
    """Times compiled models on one call. Every run starts from the same state."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.clock, self._call, self._rewind = Clock(device), call, rewinder(call)

    def warmed(self, model: Any) -> Callable[[], object]:
        run = functools.partial(model, *self._call.args, **self._call.kwargs)

        def again() -> None:
            self._rewind()
            run()

        tune(again)
        for _ in range(3):  # CUDA graphs warm up, record, then replay
            again()
        return run

    def call_ms(self, runs: Runs) -> tuple[dict[str, list[float]], float]:
        """Paired samples, taken again if the host kept this thread waiting. Waiting for a GPU spins, so is no delay."""
        attempts = []
        for _ in range(_ATTEMPTS):
            wall, busy = time.perf_counter(), time.thread_time()
            samples = self._samples(self.clock.call_ms, runs, 0.25 * len(runs))
            attempts.append((samples, max(0.0, 1 - (time.thread_time() - busy) / (time.perf_counter() - wall))))
            if attempts[-1][1] <= _QUIET:
                break
        return min(attempts, key=lambda attempt: attempt[1])

    def host_ms(self, runs: Runs) -> dict[str, float]:
        """In bursts, since a server's calls do not evict each other's code, and in turn, since a host drifts."""

        def burst(name: str) -> float:
            return statistics.median(self._samples(self.clock.host_ms, {name: runs[name]}, 0.0)[name])

        bursts = interleave([functools.partial(burst, name) for name in runs], 0.1 * len(runs), least=3)
        return dict(zip(runs, map(statistics.median, bursts), strict=True))

    def reset(self) -> None:
        self._rewind()
        self.clock.flush()

    def _samples(self, measure: Callable[..., float], runs: Runs, seconds: float) -> dict[str, list[float]]:
        def sample(run: Callable[[], object]) -> float:
            self._rewind()
            return measure(run)

        samplers = [functools.partial(sample, run) for run in runs.values()]
        return dict(zip(runs, interleave(samplers, seconds, least=21), strict=True))


def time_bundle(request: Request) -> Times:
    device = torch.device("cuda", 0) if request.spec.device == "cuda" else torch.device("cpu")
    bundle = kopt.inspect(request.bundle)
    options, frozen = bundle.stitch.compile["options"], bundle.evidence[0].environment.frozen
    if "device" in request.spec.args:  # so that the factory's imports do not hold the device
        load_spec(structs.replace(request.spec, args=request.spec.args | {"device": "meta"}), seed=0)
    with using(device):
        spec = load_spec(request.spec, seed=0)
        timer, gpu = Timer(as_calls(spec.inputs)[0], device), device.type == "cuda"
        fast = kopt.load(spec.model, request.bundle, frozen=frozen, strict=True, on_miss="raise")
        runs = {"compile": timer.warmed(torch.compile(spec.model, options=options)), "kopt": timer.warmed(fast)}
        if request.real and frozen:
            runs |= _freezing(spec.model, options, timer)
        ceilings = measure_ceilings(device)
        with request.host.alone():
            (samples, delay), host_ms = timer.call_ms(runs), timer.host_ms(runs)
            bench = functools.partial(do_bench, warmup=5, rep=40, return_mode="median")
            # It cannot rewind a cache.
            queued = bench(runs["compile"]) / bench(runs["kopt"]) if gpu and not request.real else None
        ms = {name: statistics.median(samples[name]) for name in runs}
        baseline, other_ms = min(ms.keys() - {"kopt"}, key=ms.__getitem__), None
        graphs = bool(options.get("triton.cudagraphs"))
        copy_ms = 2 * request.size.inputs / ceilings.bytes
        # The most that switching could save, so that a second baseline is compiled only where it might win.
        at_stake_ms = copy_ms + _REPLAY_MS if graphs else host_ms[baseline] - copy_ms
        floor_ms = _floor_ms(request.size, ceilings, device) if request.size.flops else None
        with _unless_unfit_for_cuda_graphs():
            if request.try_other and at_stake_ms > NOISE * ms[baseline]:
                other = timer.warmed(torch.compile(spec.model, options=options | {"triton.cudagraphs": not graphs}))
                with request.host.alone():
                    pair, _ = timer.call_ms({"usual": runs[baseline], "other": other})
                other_ms = round(ms[baseline] / compare(*pair.values()).speedup, 4)
        far = floor_ms and ms["kopt"] > _FAR * floor_ms
        profiled = [*runs] if request.real else ["kopt"] if far else []
        # Last, since the profiler may leave launches slower.
        kernels = {name: profile_kernels(name, runs[name], timer.reset) for name in profiled if gpu}
    timing = compare(samples[baseline], samples["kopt"])
    sides = {name: Side(round(ms[name], 4), round(1e3 * host_ms[name], 1), kernels.get(name)) for name in runs}
    return Times(
        baseline_ms=round(ms[baseline], 4),
        kopt_ms=round(ms["kopt"], 4),
        speedup=round(timing.speedup, 3),
        interval=(round(timing.low, 3), round(timing.high, 3)),
        prepared_bytes=bundle_server(fast).store.nbytes,
        queued_speedup=queued and round(queued, 3),
        other_baseline_ms=other_ms,
        floor_ms=floor_ms and round(floor_ms, 5),
        host_delay=round(delay, 3),
        baseline=baseline,
        sides=sides if request.real else {},
    )


def _freezing(model: Any, options: dict[str, Any], timer: Timer) -> Runs:
    """The baseline with its weights as constants, unless Inductor cannot compile that."""
    try:
        # Dynamo reads the global setting. With the option alone, the weights stay inputs and none is frozen.
        with torch._inductor.config.patch(freezing=True):
            return {"freezing": timer.warmed(torch.compile(model, options=options | {"freezing": True}))}
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"torch.compile cannot freeze this model: {error}")
        return {}


@contextlib.contextmanager
def _unless_unfit_for_cuda_graphs() -> Iterator[None]:
    """torch.compile cannot replay a model that keeps one call's result for the next, so that is no baseline."""
    try:
        yield
    except RuntimeError as error:
        if "output of CUDAGraphs that has been overwritten" not in str(error):
            raise
        print("torch.compile cannot run this model with CUDA graphs.")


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
