import random
from unittest import mock

import pytest
import torch

from kopt.profile.timing import Clock, compare, interleave


@pytest.mark.parametrize(("count", "low", "high"), [(7, 1, 7), (9, 2, 8), (21, 6, 16), (100, 40, 61)])
def test_the_interval_has_the_sign_tests_ranks(count, low, high):
    timing = compare(random.Random(0).sample(range(1, count + 1), count), [1.0] * count)
    assert (timing.low, timing.speedup, timing.high) == (low, (count + 1) / 2, high)


def test_the_interval_holds_the_true_ratio_95_times_in_100():
    rng = random.Random(0)

    def noisy(ms):
        return [ms * rng.lognormvariate(0, 0.3) for _ in range(21)]

    timings = [compare(noisy(2), noisy(1)) for _ in range(1000)]
    assert 950 <= sum(timing.low <= 2 <= timing.high for timing in timings) < 995


def test_drift_cancels_and_an_outlier_is_ignored():
    drift = [float(n) for n in range(1, 22)]
    timing = compare([2 * ms for ms in drift], [*drift[:-1], 1e6])
    assert (timing.low, timing.speedup, timing.high) == (2, 2, 2)


def test_samplers_take_turns_at_going_first():
    order = []
    samplers = [lambda name=name: order.append(name) or len(order) for name in "ab"]
    assert interleave(samplers, seconds=-1, least=3) == [[1, 4, 5], [2, 3, 6]]
    assert "".join(order) == "abbaab"


@pytest.mark.parametrize(("caught_up", "stalls"), [(False, [2]), (True, [2, 6])])
def test_a_run_in_which_the_gpu_waited_for_the_host_is_taken_once_more(caught_up, stalls):
    clock, asked = Clock(torch.device("cpu")), []
    clock.gpu, clock.stall_gpu = True, asked.append
    clock.mark = lambda: mock.Mock(query=lambda: caught_up, elapsed_time=lambda end: len(asked))
    assert clock.device_ms(lambda: None, 2, again=True) == len(stalls) and asked == stalls
