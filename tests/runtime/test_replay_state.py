"""Replay of calls that write a cache, its limits, and its place in a build."""

import contextlib
import copy
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import fake_graphs
import pytest
import small_models
import torch
from replaying import GRAPHS, LINEAR, Cache, Net, check_step, decode, frozen, only_shortcuts, recordings, replayed
from stitching import bundle_for, saved
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kopt
from kopt._torch.building.parallel_tuning import allowing_rounds, tune
from kopt._torch.serving import inductor
from kopt.bundle.precompiled import with_part
from kopt.bundle.writer import write_bundle
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.pipeline.device import workload_gates
from kopt.pipeline.device.model_gates import ModelGates
from kopt.pipeline.device.precompiling import precompile_graphs
from kopt.runtime import recording_cache, replay
from kopt.runtime.recording import Recording

COMPILE = inductor.compile_graph


def decoder(device, folder):
    model = Net(device, decode)
    return model, frozen(model, (torch.randn(1, 4, device=device), Cache(device)), folder)


def test_a_cache_advances_once_a_call_and_may_be_replaced(tmp_path, device):
    (model, fast), first, second = decoder(device, tmp_path), Cache(device), Cache(device)
    assert kopt.warmup(fast, (torch.randn(1, 4, device=device), first)).replayed == 1
    assert not first.position and not first.keys.any()
    for cache in (first, second, first, second, first):
        check_step(fast, model, cache)
    version = first.keys._version
    with only_shortcuts():
        check_step(fast, model, first)
        check_step(fast, model, second)
    assert first.keys._version > version and recordings(fast) == 2
    for name in vars(second):
        setattr(second, name, getattr(second, name).clone())
        check_step(fast, model, second)
    # Another cache in the memory of one that has gone.
    third, dead = Cache(device), weakref.ref(first.keys)
    vars(third).update({name: getattr(first, name).detach().copy_(x) for name, x in vars(third).items()})
    del first, cache
    with only_shortcuts():
        check_step(fast, model, third)
    assert dead() is None
    third.keys = third.keys.as_strided((16, 4), (1, 16))
    with pytest.warns(kopt.FallbackWarning):
        check_step(fast, model, third)


@pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")
def test_a_method_may_change_the_model_before_a_step_like_the_last(tmp_path, device):
    class Library(Net):
        def step(self, x, cache, scale):
            self.scale = scale
            return self(x, cache)

    model = Library(device, lambda self, x, cache: decode(self, x * self.scale, cache)["sum"])
    x, cache = torch.randn(1, 4, device=device), Cache(device)
    fast = frozen(model, lambda m: m.step(x, Cache(device), 2), tmp_path)
    step, twin = fast.step, copy.deepcopy(cache)
    for scale in (2, 2, 2, 3, 2):
        assert_close(step(x, cache, scale), model.step(x, twin, scale))
    assert replayed(fast) == 2


@pytest.mark.parametrize("room", [2**28, 0])
def test_caches_at_ever_new_addresses_stop_being_recorded(tmp_path, device, monkeypatch, room):
    monkeypatch.setattr(replay, "_MOST_COPIED_BYTES", room)
    monkeypatch.setattr(recording_cache, "_MOST_RECORDINGS", 10)
    (model, fast), caches = decoder(device, tmp_path), [Cache(device) for _ in range(30)]
    for cache in caches:
        for _ in range(3):
            check_step(fast, model, cache)
    assert (recordings(fast), replayed(fast)) == ((9, 73) if room else (11, 11))
    assert len(fast._kopt_server._shortcuts.cache.recordings) <= 10
    dead = weakref.ref(cache.keys.untyped_storage())
    del caches, cache
    assert dead() is None


def test_a_cache_that_stays_is_no_longer_copied(tmp_path, device, monkeypatch):
    monkeypatch.setattr(replay, "_RECORDING_US", 4 * replay._COPIES_US)
    (model, fast), caches = decoder(device, tmp_path), [Cache(device) for _ in range(16)]
    for cache in caches[:14]:
        for _ in range(3):
            check_step(fast, model, cache)
    assert recordings(fast) == 9
    for _ in range(12):
        for cache in caches[14:]:
            check_step(fast, model, cache)
    assert recordings(fast) == 11
    with only_shortcuts():
        for cache in caches[14:] * 3:
            check_step(fast, model, cache)


def test_a_write_that_leaves_no_version_is_replayed(tmp_path, device, monkeypatch):
    def fn(self, x, mean, variance):
        return nn.functional.batch_norm(self.linear(x), mean, variance, training=True)

    def compile_graph(module, inputs, config):
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    if device == "cpu":
        fake_graphs.install(monkeypatch, compile_graph)
    model, x, state = Net(device, fn), torch.randn(3, 4, device=device), [torch.ones(4, device=device) for _ in "mv"]
    fast, twin = frozen(model, (x, *state), tmp_path), copy.deepcopy(state)
    for _ in range(4):
        assert_close((fast(x, *state), state), (model(x, *twin), twin))
    assert replayed(fast) == 2


def test_the_memory_of_a_range_is_bounded(tmp_path, device, monkeypatch):
    monkeypatch.setattr(recording_cache, "_POOL_SLACK", 0)
    model, step = Net(device), 2**20 if device == "cuda" else 2
    x = torch.randn(16 * step, 4, device=device)
    fast = frozen(model, (x[:3],), tmp_path, dynamic_shapes=[{0: Dim("rows", max=len(x))}])
    for rows in range(step, len(x) + 1, step):
        for _ in range(4):
            assert_close(fast(x[:rows]), model(x[:rows]))
        assert kopt.status(fast).replay_bytes <= 3 * 4 * x[:rows].nbytes
    assert replayed(fast) >= 16


def test_a_capture_that_fails_is_reported_and_does_no_harm(tmp_path, device, monkeypatch):
    def capture(graphs, code, args, copied):
        return usual(graphs, lambda *given: [int(code(*given)[0].sum().item()) // 0], args, copied)

    (model, fast), cache, usual = decoder(device, tmp_path), Cache(device), recording_cache.CudaGraphs.capture
    with monkeypatch.context() as failing:
        failing.setattr(recording_cache.CudaGraphs, "capture", capture)
        for _ in range(4):
            check_step(fast, model, cache)
    status = kopt.status(fast)
    assert (status.replayed, status.calls["optimised"], recordings(fast)) == (0, 4, 1)
    assert "its capture failed" in status.not_replayed[0]
    kopt.refresh(fast)
    for _ in range(2):
        check_step(fast, model, cache)
    assert replayed(fast) == 1


def test_inside_the_users_capture_the_kernels_are_launched(tmp_path, device, monkeypatch):
    model, x = Net(device), torch.randn(3, 4, device=device)
    kopt.warmup(fast := frozen(model, (x,), tmp_path))
    if device == "cpu":
        monkeypatch.setattr(fake_graphs.FakeGraphs, "users_capture", True)
        y = fast(x)
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fast(x)
        x.normal_()
        graph.replay()
    assert_close(y, model(x))
    assert replayed(fast) == 1


def test_nothing_is_captured_while_kernels_are_tuned(tmp_path, device):
    model, x = Net(device), torch.randn(3, 4, device=device)
    fast = frozen(model, (x,), tmp_path)
    with allowing_rounds(contextlib.nullcontext):
        tune(lambda: kopt.warmup(fast))
        assert recordings(fast) == 0
        assert kopt.warmup(fast).replayed == 1


@pytest.mark.parametrize(("stored", "reads"), [(True, True), (True, False), (1, True), ("filled", True)])
def test_a_step_may_store_in_its_cache_the_flag_that_it_found_there(tmp_path, device, stored, reads):
    def step(model, x, cache):
        x = x * 2 if reads and cache.flags["updated"] else x
        cache.flags["updated"] = stored
        return decode(model, x, cache)

    def flagged():
        vars(cache := Cache(device)).update(flags={"updated": True})
        return cache

    model, x = Net(device, step), torch.randn(1, 4, device=device)
    fast, cache = frozen(model, (x, flagged()), tmp_path), flagged()
    twin = copy.deepcopy(cache)
    with warnings.catch_warnings(action="ignore", category=kopt.FallbackWarning):
        for before in (True, True, True, True, False, False, False):
            cache.flags["updated"] = twin.flags["updated"] = before
            assert_close(fast(x, cache)["sum"], model(x, twin)["sum"])
            assert cache.flags["updated"] is stored
    assert replayed(fast) == (2 if stored is True and reads else 0)  # never a call that changes the flag


def test_new_caches_with_layers_that_are_only_read_stop_being_recorded(tmp_path, device):
    def crossed(model, x, cache):
        return decode(model, x + cache.cross.keys[0], cache)["sum"]

    def request(model, heard=0):
        caches.append(cache := Cache(device))  # kept, so that each has new addresses
        cache.cross, cache.weight = Cache(device), torch.ones(4, device=device)
        cache.cross.keys += heard
        return [model(x, cache) for _ in range(4)]

    model, x, caches = Net(device, crossed), torch.randn(1, 4, device=device), []
    fast = frozen(model, request, tmp_path)
    for heard in range(20):
        assert_close(request(fast, heard), request(model, heard))
    assert recordings(fast) <= replay._MOST_ADDRESSES + 1


@pytest.mark.parametrize("make", [small_models.llama, small_models.whisper])
def test_generate_replays_its_decode_steps(tmp_path, device, make):
    def generate(model, seed=0):
        torch.manual_seed(seed)
        ids, sound = torch.randint(3, small_models.VOCABULARY, (1, 3)), torch.randn(1, 6, 20)
        options = {"max_new_tokens": 8, "min_new_tokens": 8, "cache_implementation": "static", "disable_compile": True}
        return model.generate((ids if make is small_models.llama else sound).to(device), **options)

    model = make().to(device)
    bundle = bundle_for(model, generate, "mm", "def run(x, w):\n    return x @ w.T\n", GRAPHS, frozen=True)
    fast = kopt.load(model, saved(bundle, tmp_path), frozen=True, on_miss="raise")
    for seed in range(2):
        assert torch.equal(generate(fast, seed), generate(model, seed))
    assert replayed(fast) >= 10 and fast._kopt_server._shortcuts._ready


def test_the_gates_judge_the_replayed_call(device, monkeypatch):
    model, x = Net(device), torch.randn(3, 4, device=device)
    bundle, usual = bundle_for(model, (x,), source=LINEAR, compile=GRAPHS, frozen=True), Recording.replay
    captured = CapturedModel(kopt.Spec(model, (x,)), Settings(GRAPHS, 0, None, frozen=True))
    assert ModelGates(captured, 0).accuracy(bundle).status == "passed"
    monkeypatch.setattr(Recording, "replay", lambda self, tensors: usual(self, [x]))  # as if it missed a copy
    assert ModelGates(captured, 0).accuracy(bundle).status == "failed"


def test_a_workloads_baseline_is_not_replayed(device, monkeypatch):
    def workload(model):
        return [model(x) for _ in range(3)]

    model, x, timed = Net(device), torch.randn(3, 4, device=device), []
    bundle = bundle_for(model, workload, "none", compile=GRAPHS, frozen=True)
    captured = CapturedModel(kopt.Spec(model, workload), Settings(GRAPHS, 0, None, frozen=True))
    monkeypatch.setattr(workload_gates, "_speed", lambda runs, *both: timed.extend(both))
    assert workload_gates.gate_workload(captured, bundle, timed=True)[0].status == "passed"
    assert [kopt.warmup(one).replayed > 0 for one in timed] == [True, False]


def test_a_workload_is_timed_only_once_its_graphs_are_recorded(monkeypatch):
    def interleave(samplers, *limits):
        with only_shortcuts():
            return usual(samplers, 0, 3)

    fake_graphs.install(monkeypatch)
    model, x, usual = Net("cpu"), torch.randn(3, 4), workload_gates.interleave
    spec = kopt.Spec(model, lambda model: model(x))
    bundle = bundle_for(model, spec.inputs, "none", compile=GRAPHS, frozen=True)
    monkeypatch.setattr(workload_gates, "interleave", interleave)
    gates = workload_gates.gate_workload(CapturedModel(spec, Settings(GRAPHS, 0, None, frozen=True)), bundle, True)
    assert [gate.status for gate in gates] == ["passed", "passed"]


def test_precompiled_code_is_replayed_without_torchs_cuda_graphs(tmp_path, device, monkeypatch):
    def compile_graph(module, inputs, config):
        assert config["triton.cudagraphs"] is False
        return COMPILE(module, inputs, config)

    model, x = nn.Linear(4, 4, device=device).eval(), torch.randn(3, 4, device=device)
    bundle = bundle_for(model, (x,), source=LINEAR, compile=GRAPHS, frozen=True)
    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    made = precompile_graphs(CapturedModel(kopt.Spec(model, (x,)), Settings(GRAPHS, 0, None, frozen=True)), bundle)
    digest = write_bundle(with_part(bundle, made.machine, made.code), tmp_path / "model.kopt")
    status = kopt.warmup(fast := kopt.load(model, tmp_path / "model.kopt", sha256=digest, frozen=True))
    assert (status.graphs, status.replayed) == ({"precompiled": 1, "from_source": 0}, 1)
    assert_close(fast(-x), model(-x))


@pytest.mark.gpu
def test_another_thread_may_sample_during_a_capture(tmp_path, monkeypatch):
    def capture(graphs, code, args, copied):
        def run(*given):
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.rand, 4, device="cuda").result()
            return code(*given)

        return usual(graphs, run, args, copied)

    model, usual = Net("cuda"), recording_cache.CudaGraphs.capture
    monkeypatch.setattr(recording_cache.CudaGraphs, "capture", capture)
    assert kopt.warmup(frozen(model, (torch.randn(3, 4, device="cuda"),), tmp_path)).replayed == 1
