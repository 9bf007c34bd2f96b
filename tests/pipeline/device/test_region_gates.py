"""What a trial says of a candidate, and what it leaves for the next."""

import pytest
import torch

from kopt.bundle.schema import GateResult
from kopt.capture import tensor_files
from kopt.capture.schema import Settings, Target
from kopt.errors import Cause
from kopt.gates.harness.guard_bands import BandedReplacement
from kopt.gates.region import RegionGate
from kopt.graph.environment import environment
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.pipeline.device.device_region import DeviceRegion, device_region
from kopt.pipeline.device.region_gates import try_candidate
from kopt.pipeline.device.schema import RegionInputs

CPU = torch.device("cpu")


@pytest.fixture
def region(tmp_path):
    inputs = [torch.arange(1.0, 5.0), torch.full((4,), 0.7319)]
    files = tuple(str(tmp_path / name) for name in "xw")
    for tensor, file in zip(inputs, files, strict=True):
        tensor_files.write(tensor_files.raw_bytes(tensor), file)
    graph = trace_function(lambda x, w: x * w, inputs, weights=1)
    return RegionInputs(Target(environment(CPU), 0), Settings({}, 0, None), graph, files)


def preparing(line):
    return f"import torch\n\ndef prepare(w):\n    {line}\n    return w\n\ndef run(x, w):\n    return x * w\n"


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("torch.ops.aten.t.default([w, w])", "aten::t()"),
        ("assert w.dim() == 2, f'{w} has {len(w)} values'", "has 4 values"),
        ("raise ValueError(f'the first is {w[0]}')", "Line 4, in prepare: ValueError: the first is"),
    ],
)
def test_an_error_quotes_no_value_of_a_weight(region, line, kept):
    detail = try_candidate(region, preparing(line)).failure.detail
    assert kept in detail and "731" not in detail


def test_sizes_are_added_to_each_config(region):
    source = "CONFIGS = [{'k': 2}, {'k': 1}]\ndef run(x, w, *, k, size_n=8):\n    return x * w * (k * size_n / 4)\n"
    trial = try_candidate(region, source, sizes={"size_n": 4})
    assert (trial.failure, trial.config) == (None, {"k": 1, "size_n": 4})


def test_a_slower_candidate_that_must_win_is_spared_gate_2(region, monkeypatch):
    monkeypatch.setattr("kopt.pipeline.device.device_region.device_times", lambda *_, **__: ([1.0] * 7, [2.0] * 7))
    source = preparing("w = w + 0")
    lost = try_candidate(region, source, must_win=True)
    assert ([gate.gate for gate in lost.gates], lost.timing) == (["static", "speed"], None)
    assert try_candidate(region, source).timing.prepared_bytes == 16


DEPENDENT = """
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

@triton.jit
def scale(x, w, y, N: tl.constexpr, launch_pdl: tl.constexpr):
    if launch_pdl:
        gdc_wait()
    at = tl.arange(0, N)
    tl.store(y + at, tl.load(x + at) * tl.load(w + at % 4))

def run(x, w):
    y = x.new_empty(x.shape)
    scale[(1,)](x, w, y, x.numel(), launch_pdl=CHAINED)
    return y
"""


@pytest.mark.parametrize(("chained", "us", "goes_on"), [(True, 5.3, True), (True, 7, False), (False, 5.3, False)])
def test_a_dependent_launch_that_just_loses_alone_goes_on_to_its_block(region, monkeypatch, chained, us, goes_on):
    times = [0.005] * 7, [us / 1000] * 7
    monkeypatch.setattr("kopt.pipeline.device.device_region.device_times", lambda *_, **__: times)
    trial = try_candidate(region, DEPENDENT.replace("CHAINED", str(chained)), must_win=True)
    assert (trial.may_win, trial.gates[-1].gate) == (goes_on, "region" if goes_on else "speed")


@pytest.mark.parametrize(("usual_ms", "stalls", "wins"), [(1.0, 1, True), (1.0, 7, False), (3.0, 1, False)])
def test_one_stalled_sample_does_not_cost_a_clear_win(region, monkeypatch, usual_ms, stalls, wins):
    def times(device, fns, seconds, least):
        slow = stalls * least // 21 or 1
        return [2.0] * least, [9.0] * slow + [usual_ms] * (least - slow)

    monkeypatch.setattr("kopt.pipeline.device.device_region.device_times", times)
    trial = try_candidate(region, preparing("w = w + 0"), must_win=True)
    assert (trial.failure is None) == wins


def test_timing_a_config_cannot_change_the_weights_of_later_candidates(region):
    loaded = device_region(region, CPU)
    loaded.eager_ms(LoadedReplacement(preparing("w.zero_()")))
    assert loaded.inputs[1].all()


def flawed(*errors):
    """Each config is off by so many roundings. One that is off at all also drops the sign, which real inputs hide."""
    configs = [{"ERROR": error} for error in errors]
    run = "return (x.abs() if ERROR else x).double().mul(w).mul(1 + ERROR * 2**-24).float()"
    return f"import torch\n\nCONFIGS = {configs}\n\ndef run(x, w, *, ERROR):\n    {run}\n"


@pytest.mark.parametrize(("errors", "kept"), [((8, 7, 0), 0), ((8, 7), None), ((8,), None)])
def test_a_more_precise_config_is_gated_in_place_of_one_that_fails(region, monkeypatch, errors, kept):
    judged, judge = [], RegionGate.judge
    monkeypatch.setattr(DeviceRegion, "eager_ms", lambda _, replacement: -replacement.config["ERROR"])
    monkeypatch.setattr(RegionGate, "judge", lambda *args: judged.append(args[1].config["ERROR"]) or judge(*args))
    trial = try_candidate(region, flawed(*errors))
    assert [gate.gate for gate in trial.gates] == ["static", "region"]
    assert (judged, trial.config, trial.failure is None) == (
        ([8], {"ERROR": 8}, False) if kept is None else ([8, kept], {"ERROR": kept}, True)
    )


def test_a_stand_in_that_throws_leaves_the_first_verdict(region, monkeypatch):
    judge = RegionGate.judge
    monkeypatch.setattr(DeviceRegion, "eager_ms", lambda _, replacement: -replacement.config["ERROR"])
    monkeypatch.setattr(RegionGate, "judge", lambda *args: judge(*args) if args[1].config["ERROR"] else 1 / 0)
    trial = try_candidate(region, flawed(8, 0))
    assert trial.config == {"ERROR": 8} and "times the yardstick" in trial.failure.detail


def test_a_stand_in_that_is_too_slow_says_so_after_the_first_verdict(region, monkeypatch):
    times = iter([([2.0] * 7, [1.0] * 7), ([1.0] * 7, [2.0] * 7)])
    monkeypatch.setattr(DeviceRegion, "eager_ms", lambda _, replacement: -replacement.config["ERROR"])
    monkeypatch.setattr("kopt.pipeline.device.device_region.device_times", lambda *_, **__: next(times))
    failure = try_candidate(region, flawed(8, 0), must_win=True).failure
    first, _, second = failure.detail.partition("A more precise config failed the speed gate")
    assert (failure.gate, "times the yardstick" in first, second) == ("region", True, ": 0.50x on the region alone")


def test_a_config_that_races_has_no_stand_in(region, monkeypatch):
    run = BandedReplacement.run

    def racing(self, inputs, large=False):
        outputs, fault = run(self, inputs, large=large)
        return [x + 1 for x in outputs] if large else outputs, fault

    monkeypatch.setattr(BandedReplacement, "run", racing)
    monkeypatch.setattr(
        "kopt.pipeline.device.region_gates._more_precise", lambda *_: pytest.fail("it was given a second try")
    )
    failure = try_candidate(region, flawed(8, 0)).failure
    assert "suggests a race" in failure.detail and failure.cause is Cause.RACE


@pytest.mark.parametrize(("cause", "near"), [(Cause.NEAR_MISS, True), (Cause.IMPRECISE, False)])
@pytest.mark.parametrize("stage", ["screen", "judge"])
def test_a_trial_says_whether_a_faster_config_fell_at_the_rule_for_groups(region, monkeypatch, cause, near, stage):
    failure, real = GateResult("region", "failed", cause=cause), getattr(RegionGate, stage)
    monkeypatch.setattr(DeviceRegion, "eager_ms", lambda _, replacement: -replacement.config["ERROR"])
    monkeypatch.setattr(RegionGate, stage, lambda *args: failure if args[1].config["ERROR"] else real(*args))
    trial = try_candidate(region, flawed(8, 0))
    assert (trial.config, trial.failure, trial.near_miss) == ({"ERROR": 0}, None, near)


def test_a_pinned_config_has_no_stand_in(region):
    assert try_candidate(region, flawed(8, 0), ({"ERROR": 8}, {})).failure.gate == "region"
