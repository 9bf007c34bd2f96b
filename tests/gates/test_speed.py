import pytest
import torch

from kopt.bundle.schema import GateResult, Timing
from kopt.gates import speed
from kopt.gates.speed import WarmModel, time_models
from kopt.gates.speed_verdict import judge_gain, judge_no_loss
from kopt.runtime.snapshot import Snapshot
from kopt.spec import Call


def measured(speedup, low):
    return GateResult("speed", "passed", timing=Timing((), (), speedup, low, 2 * speedup))


@pytest.mark.parametrize(
    ("speedup", "low", "status"), [(1.03, 1.001, "passed"), (1.029, 1.02, "failed"), (2.0, 1.0, "failed")]
)
def test_a_build_needs_three_percent_and_an_interval_above_one(speedup, low, status):
    verdict = judge_gain(measured(speedup, low))
    assert (verdict.status, verdict.timing.speedup, bool(verdict.detail)) == (status, speedup, status == "failed")


@pytest.mark.parametrize(("speedup", "status"), [(1.0, "passed"), (0.972, "passed"), (0.97, "failed")])
def test_verify_allows_a_loss_of_three_percent(speedup, status):
    assert judge_no_loss(measured(speedup, 0.5)).status == status


def test_a_failure_without_a_timing_stands():
    failed = GateResult("speed", "failed", "It crashed.")
    assert judge_gain(failed) == judge_no_loss(failed) == failed


def timed(ours, monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", -1)
    state = Snapshot(None, Call(torch.zeros(1)))
    models = WarmModel(lambda x: x.add_(1), None), WarmModel(ours, None)
    return time_models(*models, state, torch.device("cpu"), lambda y: None if y == 1 else f"It is {int(y)}.")


def test_every_timed_run_starts_from_the_same_state(monkeypatch):
    result = timed(lambda x: x.add_(1), monkeypatch)
    assert result.status == "passed" and len(result.timing.kopt_ms) == len(result.timing.baseline_ms) >= 21


def test_an_answer_that_goes_wrong_while_it_is_timed_fails(monkeypatch):
    answers = iter([1] * 5 + [7] * 100)
    result = timed(lambda x: next(answers), monkeypatch)
    assert (result.status, result.timing) == ("failed", None) and "It is 7." in result.detail


@pytest.mark.parametrize("fn", [torch.sin, torch.Tensor.cos_])
def test_the_whole_state_is_not_searched_between_timed_runs(monkeypatch, fn):
    monkeypatch.setattr(speed, "_SECONDS", -1)
    state, restored = Snapshot(None, Call(x := torch.zeros(1))), []
    monkeypatch.setattr(state, "restore", lambda: restored.append(1))
    result = time_models(*[WarmModel(fn, None)] * 2, state, torch.device("cpu"), lambda y: None)
    assert result.status == "passed" and restored == [1] and x == 0


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.unsqueeze_(0).add_(1)])
@pytest.mark.parametrize("make", [lambda: torch.zeros(2), lambda: torch.zeros(4)[::2]])
def test_a_check_that_restores_the_state_does_not_hide_what_a_run_writes(monkeypatch, make, write):
    monkeypatch.setattr(speed, "_SECONDS", -1)
    state, seen = Snapshot(None, Call(make())), []
    model = WarmModel(lambda x: seen.append((x.ndim, int(write(x).sum()))), None)
    time_models(model, WarmModel(model.fn, None), state, torch.device("cpu"), lambda y: state.restore())
    assert set(seen) == {(1, 2)}


def test_state_that_is_no_tensor_is_restored_between_timed_runs_too(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", -1)
    counter = WarmModel(lambda seen: seen.append(0) or len(seen), None)
    result = time_models(counter, counter, Snapshot(None, Call([])), torch.device("cpu"), lambda y: "Stale." * (y > 1))
    assert result.status == "passed"


@pytest.mark.parametrize(("ratios", "rounds"), [([0.9, 1.2], [21, 0]), ([1.1, 1.2], [21]), ([0.9, 1.0], [21])])
def test_more_samples_are_taken_only_while_the_verdict_is_open(monkeypatch, ratios, rounds):
    def interleave(samplers, seconds, least):
        asked.append(least)
        return [ratios * 11 if least else [1.1] * 100, [1.0] * (22 if least else 100)]

    asked = []
    monkeypatch.setattr(speed, "interleave", interleave)
    result = timed(lambda x: x.add_(1), monkeypatch)
    assert asked == rounds and (judge_gain(result).status == "passed") == (ratios[1] > 1)


def test_a_call_is_timed_on_the_device_from_the_same_state(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", -1)
    state, seen = Snapshot(None, Call(torch.zeros(1))), []
    model = WarmModel(lambda x: seen.append(int(x.add_(1))), None)
    result = time_models(model, model, state, torch.device("cpu"), lambda y: None, on_device=True)
    assert min(result.timing.device_ms) > 0 and set(seen) == {1} and len(seen) > 4 * 21


def test_a_tensor_that_each_timed_run_moves_to_new_memory_is_restored_too(monkeypatch):
    def step(x):
        seen.append(int(x))
        x.data = x + 1

    monkeypatch.setattr(speed, "_SECONDS", -1)
    state, seen = Snapshot(None, Call(torch.zeros(1))), []
    time_models(*[WarmModel(step, None)] * 2, state, torch.device("cpu"), lambda y: None)
    assert set(seen) == {0}
