"""Timing functions against each other. Callers hold the device's lock."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kopt._torch.building.sleep import keep_gpu_busy
from kopt.bundle.schema import Timing

_CYCLES_PER_MS = 2_000_000
_MAX_ROUNDS = 300
_FURTHER = 3
_LAUNCH_RUNS = 5
_TRAIN = 100
_STRETCH_MS = 2.0  # of host time, for which one stall holds the GPU
_QUEUE_MS = 20  # of host time: more launches than that overflow the GPU's queue, however far ahead


class Clock:
    """Marks points in a device's work. Times between marks are read once that work is done."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device.type == "cuda"
        self.device = device
        cache = torch.cuda.get_device_properties(device).L2_cache_size if self.gpu else 0
        self._scratch = torch.empty(2 * cache, dtype=torch.uint8, device=device)

    def mark(self) -> Any:
        if not self.gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        if not self.gpu:
            return (end - start) * 1e3
        end.synchronize()
        return start.elapsed_time(end)

    def flush(self) -> None:
        self._scratch.zero_()

    def wait(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def stall_gpu(self, host_ms: float) -> None:
        """Stalls the GPU while the host queues work, so that marks leave out the host's time."""
        if self.gpu:
            keep_gpu_busy(int(min(1.5 * host_ms + 0.05, 200) * _CYCLES_PER_MS))

    def host_ms(self, fn: Callable[[], object]) -> float:
        self.wait()
        start = time.perf_counter()
        fn()
        return (time.perf_counter() - start) * 1e3

    def device_ms(self, fn: Callable[[], object], host_ms: float, again: bool = False) -> float:
        """With `again`, a run in which the GPU caught up with a busy host is taken once more, from further ahead."""
        self.stall_gpu(host_ms)
        self.flush()
        start = self.mark()
        fn()
        end = self.mark()
        caught_up = again and self.gpu and start.query()
        ms = self.between(start, end)
        return self.device_ms(fn, _FURTHER * host_ms) if caught_up else ms

    def call_ms(self, fn: Callable[[], object]) -> float:
        """What a caller waits for: host time included, from an idle GPU with a cold L2."""
        self.flush()
        self.wait()
        start = time.perf_counter()
        fn()
        self.wait()
        return (time.perf_counter() - start) * 1e3


class LaunchTimer:
    """Times each launch of a function that calls `mark` before and after it.

    On a GPU, a pair of events adds more than a small kernel takes. That is measured on a kernel that takes
    `launch_ms`, and taken off. torch's profiler needs no such correction, but it leaves later launches slower, and
    this process is the user's, or goes on to time gate 4.
    """

    def __init__(self, device: torch.device, launch_ms: float) -> None:
        self._clock, self._marks, self._overhead_ms = Clock(device), list[Any](), 0.0
        self._stalled_until: Any = None
        if self._clock.gpu:
            launch = smallest_launch(device)

            def run() -> None:
                for _ in range(_TRAIN):
                    self.mark()
                    launch()
                    self.mark()

            self._overhead_ms = max(statistics.median(self.medians(run)) - launch_ms, 0.0)

    def mark(self) -> None:
        # The GPU must stay behind the host. One long stall would not do, as a deep model overflows the GPU's queue.
        starts = self._clock.gpu and len(self._marks) % 2 == 0
        if starts and (not self._marks or self._stalled_until.query()):
            self._clock.stall_gpu(_STRETCH_MS)
            self._stalled_until = self._clock.mark()
        self._marks.append(self._clock.mark())

    def medians(self, run: Callable[[], object]) -> list[float]:
        """Each run starts with a cold L2 cache."""
        runs = []
        for _ in range(1 + _LAUNCH_RUNS):
            self._marks.clear()
            self._clock.flush()
            run()
            runs.append(list(map(self._clock.between, self._marks[::2], self._marks[1::2])))
        return [max(statistics.median(samples) - self._overhead_ms, 0.0) for samples in zip(*runs[1:], strict=True)]


def smallest_launch(device: torch.device) -> Callable[[], object]:
    return functools.partial(torch.empty(1, device=device).fill_, 1.0)


@torch.inference_mode()  # a capture writes to the generator's state, which a capture in this mode may have made
def back_to_back_ms(device: torch.device, fn: Callable[[], object]) -> float:
    """The time of a call among many in a row, with warm caches. On a GPU, they are replayed as a CUDA graph."""

    def train() -> None:
        for _ in range(_TRAIN):
            fn()

    fn()
    run: Callable[[], object] = train
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
            train()
        run = graph.replay
    run()
    return min(device_times(device, [run], seconds=0.0, least=5)[0]) / _TRAIN


def interleave(samplers: Sequence[Callable[[], float]], seconds: float, least: int) -> list[list[float]]:
    """Samples of each, taken in turn so that drift hits all alike, and in alternating order so that position does."""
    samples: list[list[float]] = [[] for _ in samplers]
    end = time.perf_counter() + seconds
    for round_ in range(_MAX_ROUNDS):
        if round_ >= least and time.perf_counter() > end:
            break
        for i in sorted(range(len(samplers)), reverse=round_ % 2 == 1):
            samples[i].append(samplers[i]())
    return samples


def device_times(
    device: torch.device, fns: Sequence[Callable[[], object]], seconds: float, least: int
) -> list[list[float]]:
    """Interleaved samples of time on the device alone, for functions that have run before."""
    clock = Clock(device)
    hosts = [clock.host_ms(fn) if clock.gpu else 0.0 for fn in fns]

    def sampler(fn: Callable[[], object], host_ms: float) -> Callable[[], float]:
        return lambda: clock.device_ms(fn, host_ms, again=host_ms < _QUEUE_MS)

    return interleave(list(map(sampler, fns, hosts)), seconds, least)


def restored_device_times(
    clock: Clock,
    fns: Sequence[Callable[[], object]],
    restore: Callable[[], object],
    seconds: float,
    least: int,
    lead: float = 1.0,
) -> list[list[float]]:
    """The same for functions that write state, with `restore` before each run. `lead` lengthens the GPU's stall."""

    def after_restoring(measure: Callable[..., float], *args: Any) -> float:
        restore()
        return measure(*args)

    pairs = [(fn, lead * after_restoring(clock.host_ms, fn)) for fn in fns]
    return interleave([functools.partial(after_restoring, clock.device_ms, *pair) for pair in pairs], seconds, least)


def compare(baseline: Sequence[float], candidate: Sequence[float]) -> Timing:
    """The median ratio of paired samples, with a 95% interval from order statistics, which assumes no distribution."""
    ratios = sorted(a / b for a, b in zip(baseline, candidate, strict=True))
    n = len(ratios)
    outside = 0
    while sum(math.comb(n, k) for k in range(outside + 2)) <= 0.025 * 2**n:
        outside += 1
    baseline_ms, kopt_ms = (tuple(round(ms, 5) for ms in samples) for samples in (baseline, candidate))
    return Timing(baseline_ms, kopt_ms, statistics.median(ratios), ratios[outside], ratios[n - 1 - outside])
