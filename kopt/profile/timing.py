"""Timing functions against each other. Callers hold the device's lock."""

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


def compare(baseline: Sequence[float], candidate: Sequence[float]) -> Timing:
    """The median ratio of paired samples, with a 95% interval from order statistics, which assumes no distribution."""
    ratios = sorted(a / b for a, b in zip(baseline, candidate, strict=True))
    n = len(ratios)
    outside = 0
    while sum(math.comb(n, k) for k in range(outside + 2)) <= 0.025 * 2**n:
        outside += 1
    baseline_ms, kopt_ms = (tuple(round(ms, 5) for ms in samples) for samples in (baseline, candidate))
    return Timing(baseline_ms, kopt_ms, statistics.median(ratios), ratios[outside], ratios[n - 1 - outside])
