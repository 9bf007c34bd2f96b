"""A live model replays a workload's steps on a cache, and still reads its weights as they are."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fake_graphs
import pytest
import small_models
import torch
from replaying import GRAPHS, LINEAR, Cache, Net, check_step, decode, recordings, replayed
from stitching import bundle_for, saved
from torch import nn

import kopt
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.pipeline.device import workload_gates
from kopt.runtime import recording_cache, replay

pytestmark = pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")


def live(device, folder, op="addmm"):
    model = Net(device, lambda self, x, cache: decode(self, x * self.scale, cache))
    x = torch.randn(1, 4, device=device)
    bundle = bundle_for(model, lambda m: m(x, Cache(device))["sum"], op, LINEAR, GRAPHS)
    return model, kopt.load(model, saved(bundle, folder))


@pytest.mark.parametrize("op", ["addmm", "none"])
def test_caches_at_ever_new_addresses_stop_being_recorded(tmp_path, device, op):
    (model, fast), caches = live(device, tmp_path, op), [Cache(device) for _ in range(30)]
    for cache in caches:
        for _ in range(3):
            check_step(fast, model, cache)
    assert recordings(fast) == replay._MOST_ADDRESSES + 1
    assert replayed(fast) >= 70
    dead = weakref.ref(cache.keys.untyped_storage())
    del caches, cache
    assert dead() is None


CHANGES = {
    "in place": lambda model: model.linear.weight.data.mul_(2),
    "new data": lambda model: setattr(model.linear.weight, "data", model.linear.weight.data + 1),
    "new layout": lambda model: setattr(model.linear.weight, "data", model.linear.weight.data.T),
    "new parameter": lambda model: setattr(model.linear, "bias", nn.Parameter(model.linear.bias + 1)),
    "attribute": lambda model: setattr(model, "scale", 3),
    "hook": lambda model: model.linear.register_forward_hook(lambda module, args, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_sees_a_change(tmp_path, device, change):
    (model, fast), cache = live(device, tmp_path), Cache(device)
    for _ in range(4):
        check_step(fast, model, cache)
    assert replayed(fast) == 2
    CHANGES[change](model)
    for _ in range(4):
        check_step(fast, model, cache)


def test_a_call_that_writes_no_argument_is_left_to_torch(tmp_path, device):
    model, x = Net(device), torch.randn(3, 4, device=device)
    fast = kopt.load(model, saved(bundle_for(model, lambda m: m(x), source=LINEAR, compile=GRAPHS), tmp_path))
    status = kopt.warmup(fast)
    assert (status.replayed, status.not_replayed, status.calls["optimised"]) == (0, (), 3)


@pytest.mark.parametrize("make", [small_models.llama, lambda: small_models.mistral(window=16)])
def test_generate_is_replayed_on_any_thread(tmp_path, device, make):
    def generate(model):
        return model.generate(ids, max_new_tokens=8, cache_implementation="static", disable_compile=True)

    model, ids = make().to(device), torch.randint(3, small_models.VOCABULARY, (1, 3)).to(device)
    bundle = bundle_for(model, generate, "mm", "def run(x, w):\n    return x @ w.T\n", GRAPHS)
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    assert torch.equal(generate(fast), expected := generate(model))
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(generate, fast).result(), expected)
    assert replayed(fast) >= 10


def test_a_capture_that_failed_once_is_tried_again(tmp_path, device, monkeypatch):
    monkeypatch.setattr(replay, "_FIRST_PAUSE", 4)
    (model, fast), cache = live(device, tmp_path), Cache(device)
    with mock.patch.object(recording_cache.CudaGraphs, "capture", side_effect=torch.OutOfMemoryError) as capture:
        for _ in range(8):
            check_step(fast, model, cache)
    assert capture.call_count == 2
    for _ in range(8):
        check_step(fast, model, cache)
    assert replayed(fast) == 2


@pytest.mark.parametrize(("most_lent", "replays"), [(2**20, 6), (0, 0)])
def test_a_small_input_that_comes_inside_the_cache_is_copied_in(tmp_path, device, monkeypatch, most_lent, replays):
    monkeypatch.setattr(replay, "_MOST_LENT_BYTES", most_lent)
    (model, fast), cache = live(device, tmp_path), Cache(device)
    for cache.weight in [torch.rand(4, device=device) for _ in range(8)]:
        check_step(fast, model, cache)
    assert replayed(fast) == replays


def test_the_workloads_baseline_is_not_replayed(tmp_path, monkeypatch):
    def workload(model):
        cache = Cache("cpu")
        for _ in range(4):
            model(x, cache)

    fake_graphs.install(monkeypatch)
    monkeypatch.setattr(workload_gates, "_SECONDS", -1)
    model, x = Net("cpu", lambda *args: decode(*args)["sum"]), torch.randn(1, 4)
    captured = CapturedModel(kopt.Spec(model, workload), Settings(GRAPHS, 0, None))
    with mock.patch.object(workload_gates, "_speed", wraps=workload_gates._speed) as speed:
        gates = workload_gates.gate_workload(captured, bundle_for(model, workload, "none", compile=GRAPHS), True)
    _, fast, baseline = speed.call_args.args
    assert [gate.status for gate in gates] == ["passed"] * 2
    assert replayed(fast) > 0 == replayed(baseline) and kopt.status(baseline).calls["compiled"]
