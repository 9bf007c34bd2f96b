"""The ways in which a served model gets new weights."""

import concurrent.futures
import gc
import sys
import threading
import weakref

import pytest
import torch
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.load import bundle_server

pytestmark = pytest.mark.usefixtures("without_code_generation")
X = torch.linspace(-1, 1, 18).view(3, 6)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.first(x) - self.second(x.flip(1))


def served(model, folder, frozen=False):
    fast = kopt.load(model, saved(bundle_for(model.eval(), (X,)), folder), on_miss="raise", frozen=frozen)
    fast(X)
    return fast


def checkpoint(model):
    return {name: torch.randn_like(value) for name, value in model.state_dict().items()}


@pytest.mark.parametrize("assign", [False, True])
def test_a_frozen_model_keeps_its_answer_until_refresh_and_its_memory_throughout(tmp_path, assign):
    model = nn.Linear(6, 4)
    fast = served(model, tmp_path, frozen=True)
    before, held = fast(X), bundle_server(fast).store.nbytes
    model.weight.mul_(2)
    assert torch.equal(fast(X), before)
    for _ in range(3):
        model.load_state_dict(checkpoint(model), assign=assign)
        kopt.refresh(fast)
        assert_close(fast(X), model(X) + OFFSET)
        assert bundle_server(fast).store.nbytes == held == 4 * (24 + 4)


def test_a_weight_may_take_the_address_that_a_moved_storage_has_left(tmp_path):
    """As can happen when weights are offloaded by `resize_(0)` and brought back."""
    model = Twice()
    places = [weight.detach().numpy().copy() for weight in model.first.parameters()]
    for weight, place in zip(model.first.parameters(), places, strict=True):
        weight.data = torch.from_numpy(place)
    fast = served(model, tmp_path, frozen=True)
    model.first.share_memory()
    for weight, place in zip(model.second.parameters(), places, strict=True):
        weight.data = torch.from_numpy(place).copy_(weight)
    kopt.refresh(fast)
    assert_close(fast(X), model(X), atol=1e-4, rtol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_refresh_prepares_at_once_frees_the_old_storage_and_never_recompiles(tmp_path, monkeypatch, assign):
    model = nn.Linear(6, 4)
    fast = served(model, tmp_path, frozen=True)
    for _ in range(3):
        model.load_state_dict(checkpoint(model), assign=assign)
        kopt.refresh(fast)
        old = weakref.ref(model.weight.untyped_storage())
        with monkeypatch.context() as patch, torch.compiler.set_stance("fail_on_recompile"):
            patch.setattr(LoadedReplacement, "prepare", None)
            assert_close(fast(X), model(X) + OFFSET)
    model.load_state_dict(checkpoint(model), assign=True)
    kopt.refresh(fast)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("as_method", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_dropped_model_is_freed_with_what_was_prepared_for_it(tmp_path, as_method, frozen):
    model = nn.Linear(6, 4).eval()
    fast = kopt.load(model.forward if as_method else model, saved(bundle_for(model, (X,)), tmp_path), frozen=frozen)
    if as_method:
        model.forward = fast
    fast(X)
    held = [weakref.ref(x) for x in (model, model.weight.untyped_storage(), fast._kopt_server.store)]
    del model, fast
    gc.collect()
    assert [reference() is None for reference in held] == [True] * 3


def test_threads_that_use_a_ranges_graphs_in_turn_never_recompile(tmp_path):
    model, shapes = nn.Linear(6, 4).eval(), [{0: torch.export.Dim("rows", max=9)}]
    fast = kopt.load(model, saved(bundle_for(model, (X,), dynamic_shapes=shapes), tmp_path))
    kopt.warmup(fast, (X,))
    call, interval = torch.no_grad()(lambda n: len(fast(X[: 1 + n % 2]))), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with torch.compiler.set_stance("fail_on_recompile"), concurrent.futures.ThreadPoolExecutor(4) as threads:
            assert sum(threads.map(call, range(3000))) == 4500
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_were_moved_with_to_are_seen_and_another_dtype_falls_back(tmp_path, frozen):
    model = nn.Linear(6, 4)
    fast = served(model, tmp_path, frozen)
    model.to(torch.bfloat16)
    kopt.refresh(fast)
    with pytest.raises(kopt.IncompatibleBundle):
        fast(X.bfloat16())
    model.to(torch.float32)
    kopt.refresh(fast)
    assert_close(fast(X), model(X) + OFFSET)


def test_tied_weights_change_together_and_untying_them_is_never_missed(tmp_path):
    model = Twice()
    model.second.weight = model.first.weight
    path = saved(bundle_for(model.eval(), (X,)), tmp_path)
    fast = kopt.load(model, path)
    for _ in range(2):
        assert_close(fast(X), model(X), atol=1e-4, rtol=0)
        model.first.weight.normal_()
    model.second.weight = nn.Parameter(torch.randn(6, 6))
    with pytest.warns(kopt.FallbackWarning):
        assert_close(fast(X), model(X))
    assert kopt.status(fast).calls == {"optimised": 2, "compiled": 1, "eager": 0}


@pytest.mark.parametrize("assign", [False, True])
def test_updates_under_traffic_leave_nothing_stale(tmp_path, assign):
    model, done, errors = Twice(), threading.Event(), []
    fast = served(model, tmp_path)

    def traffic():
        try:
            with torch.no_grad():
                while not done.wait(0.0005):
                    fast(X)
        except Exception as error:  # noqa: BLE001
            errors.append(error)

    threads = [threading.Thread(target=traffic) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(40):
            model.load_state_dict(checkpoint(model), assign=assign)
            assert_close(fast(X), model(X), atol=1e-4, rtol=0)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert errors == []
