"""Timing launches in place."""

import types

import pytest
import torch

from kopt.profile import timing
from kopt.profile.ceilings import measure_ceilings

LAUNCH_MS, EVENTS_MS, HOST_MS = 0.001, 0.003, 0.02


class Gpu(timing.Clock):
    """Starts each piece of work once the host has queued it, and holds the host up when 1,000 are waiting."""

    def __init__(self):
        self.gpu, self.host, self.ends = True, 0.0, [0.0] * 1000

    def queue(self, ms):
        self.host = max(self.host + HOST_MS, self.ends[-1000])
        self.ends.append(max(self.host, self.ends[-1]) + ms)
        return self.ends[-1]

    def mark(self):
        at = self.queue(EVENTS_MS)
        return types.SimpleNamespace(at=at, query=lambda: self.host >= at)

    def between(self, start, end):
        self.host = max(self.host, end.at)
        return end.at - start.at

    def flush(self):
        self.queue(0.03)

    def stall_gpu(self, host_ms):
        self.queue(1.5 * host_ms)


def test_a_deep_model_s_times_hold_neither_the_events_nor_the_host(monkeypatch):
    gpu, kernels = Gpu(), [0.002, 0.005, 0.03] * 1000
    monkeypatch.setattr(timing, "Clock", lambda device: gpu)
    monkeypatch.setattr(timing, "smallest_launch", lambda device: lambda: gpu.queue(LAUNCH_MS))
    timer = timing.LaunchTimer(torch.device("cuda"), LAUNCH_MS)

    def run():
        for ms in kernels:
            timer.mark()
            gpu.queue(ms)
            timer.mark()

    assert timer.medians(run) == pytest.approx(kernels)


@pytest.mark.gpu
def test_small_launches_add_up_to_the_time_that_torch_s_profiler_gives():
    device = torch.device("cuda", torch.cuda.current_device())
    timer, x = timing.LaunchTimer(device, measure_ceilings(device).launch_ms), torch.ones(2**22, device=device)

    def run(mark=timer.mark):
        for _ in range(1500):
            mark()
            x.neg_()
            mark()

    found = sum(timer.medians(run))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(lambda: None)
        torch.cuda.synchronize()
    assert found == pytest.approx(sum(x.device_time_total for x in profile.key_averages()) / 1e3, rel=0.1)
