"""What one call does on the GPU, from torch's profiler."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from benchmarks.speed.rows import Kernels

_CALLS = 3


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The time for which at least one of them lasts."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def summarise(events: Iterable[Any]) -> Kernels | None:
    """None where the profiler saw nothing on the GPU."""
    events = [event for event in events if not event.is_user_annotation]
    spans = [event.time_range for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    ms = covered((span.start, span.end) for span in spans) / 1e3
    return Kernels(round(ms, 4), len(spans), sum("GraphLaunch" in event.name for event in events)) if spans else None


def profile_kernels(name: str, run: Callable[[], object], before: Callable[[], object]) -> Kernels | None:
    """The median of a few calls, each after `before`. The last one's kernels are printed, for the case's log."""
    found: list[Kernels] = []
    for _ in range(_CALLS):
        before()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
            torch.cuda.synchronize()
        found += filter(None, [summarise(profile.events() or ())])
    print(f"The kernels of {name}:")
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total):
        if kernel.device_time_total:
            print(f"{kernel.device_time_total:9.1f} us {kernel.count:4d}x {kernel.key[:150]}")
    return sorted(found, key=lambda kernels: kernels.ms)[len(found) // 2] if found else None
