"""Replay of steps that count in a Python integer, as those on a sliding window's cache do."""

import copy

import pytest
import small_models
import torch
from replaying import GRAPHS, Cache, Net, check_step, decode, frozen, only_shortcuts, recordings, replayed
from stitching import bundle_for, saved
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")


def counting(device, count=2):
    vars(cache := Cache(device)).update(count=count)
    return cache


def windowed(model, x, cache):
    x = -x if cache.count >= 9 else x
    cache.count += 1
    return decode(model, x, cache)


def loaded(model, device, folder):
    def workload(model):
        cache = counting(device)
        return [model(x, cache)["sum"] for _ in range(12)]

    x = torch.randn(1, 4, device=device)
    return frozen(model, workload, folder)


def test_one_recording_serves_every_count_and_a_branch_on_it_is_taken(tmp_path, device):
    model, cache = Net(device, windowed), counting(device)
    fast = loaded(model, device, tmp_path)
    for _ in range(3):
        check_step(fast, model, cache)
    with only_shortcuts():
        while cache.count < 9:
            check_step(fast, model, cache)
    for count in (9, 10, 11, 12, 3, 8, 9):
        cache.count = count
        check_step(fast, model, cache)
    assert recordings(fast) == 2 and not kopt.status(fast).not_replayed


def test_a_step_may_set_an_integer_that_its_kernels_have_read(tmp_path, device):
    def step(model, x, cache):
        x = x * cache.slot
        cache.count += 1
        cache.slot = cache.count % 3 + 2
        return decode(model, x, cache)

    def slotted():
        vars(cache := counting(device)).update(slot=7)
        return cache

    model, x, cache = Net(device, step), torch.randn(1, 4, device=device), slotted()
    fast = frozen(model, lambda m: [m(x, one)["sum"] for one in [slotted()] * 12], tmp_path)
    for _ in range(12):
        check_step(fast, model, cache)
    assert replayed(fast) >= 4


def _read_by_a_kernel(model, x, cache):
    cache.count += 1
    return decode(model, x * cache.count, cache)


def _with_a_tensor(model, x, cache):
    cache.count, cache.weight = cache.count + 1, cache.weight + 1
    return decode(model, x, cache)


@pytest.mark.parametrize("step", [_read_by_a_kernel, _with_a_tensor])
def test_a_step_that_does_more_than_count_is_not_replayed(tmp_path, device, step):
    model, cache = Net(device, step), counting(device)
    fast = loaded(model, device, tmp_path)
    for _ in range(5):
        check_step(fast, model, cache)
    assert not replayed(fast) and "changes a Python object" in kopt.status(fast).not_replayed[0]


def test_another_call_sees_the_count_of_a_cache_that_the_model_holds(tmp_path, device):
    def either(model, x, cache=None):
        return windowed(model, x, cache)["sum"] if cache else model.linear(x) * min(model.cache.count, 4)

    model, x = Net(device, either), torch.randn(1, 4, device=device)
    model.cache = counting(device)
    fast = frozen(model, lambda m: (m(x), m(x, counting(device))), tmp_path)
    for _ in range(4):
        model.cache.count = 2
        fast(x, model.cache)
    for _ in range(2):
        model.cache.count = 2
        kopt.refresh(fast)
        for _ in range(4):
            assert_close(fast(x), model(x))
        fast(x, model.cache)
        assert_close(fast(x), model(x))
    assert replayed(fast) >= 6


@pytest.mark.parametrize("read", [lambda own: own.count, lambda own: getattr(own, "later", 1)])
def test_a_step_that_reads_such_an_object_of_the_models_is_not_replayed(tmp_path, device, read):
    model = Net(device, lambda self, x, cache: windowed(self, x * read(self.own), cache))
    model.own, x = counting(device), torch.randn(1, 4, device=device)
    fast, cache = frozen(model, (x, counting(device)), tmp_path), counting(device)
    for _ in range(4):
        cache.count = 2
        check_step(fast, model, cache)
    assert not replayed(fast) and "which may be the model's" in kopt.status(fast).not_replayed[0]


def test_generate_replays_its_steps_on_both_sides_of_a_sliding_window(tmp_path, device):
    def generate(model, seed=0):
        torch.manual_seed(seed)
        ids = torch.randint(3, small_models.VOCABULARY, (1, 3)).to(device)
        options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        return model.generate(ids, max_new_tokens=16, cache_implementation="static", **options).logits

    model = small_models.mistral(window=10).to(device)
    bundle = bundle_for(model, generate, "mm", "def run(x, w):\n    return x @ w.T\n", GRAPHS, frozen=True)
    fast = kopt.load(model, saved(bundle, tmp_path), frozen=True, on_miss="raise")
    for seed in range(2):
        assert_close(generate(fast, seed), generate(copy.deepcopy(model), seed))
    assert replayed(fast) >= 20 and len(kopt.status(fast).not_replayed) == 1  # a prompt allocates the cache
