"""`kopt.warmup` leaves its arguments as it found them, however many calls it makes."""

import pytest
import torch
from stitching import bundle_for, saved
from torch import nn

import kopt
from kopt.runtime import snapshot

pytestmark = pytest.mark.usefixtures("without_code_generation")


class Cache:
    """It has room for one step, so a second raises."""

    def __init__(self, device="cpu"):
        self.keys, self.position = torch.zeros(1, 4, device=device), torch.zeros(1, dtype=torch.long, device=device)
        self.steps = 0

    def is_new(self):
        return not (self.keys.any() or self.position.any() or self.steps)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 4)

    def forward(self, x, cache):
        y = self.linear(x)
        cache.keys.index_copy_(0, cache.position, y[:1])
        cache.position.add_(1)
        cache.steps += 1
        return y


@pytest.mark.parametrize("room", [2**28, 0])
def test_a_cache_is_restored_between_the_calls_that_cuda_graphs_take(tmp_path, monkeypatch, room):
    model, x, cache = Decoder().eval(), torch.randn(3, 6), Cache()
    path = saved(bundle_for(model, (x, cache), compile={"mode": "reduce-overhead"}), tmp_path)
    monkeypatch.setattr(snapshot, "_COPIED_BYTES", room)
    assert kopt.warmup(kopt.load(model, path, strict=True), (x, cache)).calls["optimised"] == 3
    assert cache.is_new()


def test_a_cache_is_restored_between_the_sizes_of_a_range(tmp_path):
    class Flat(Decoder):
        def forward(self, x, keys, position):
            y = self.linear(x)
            keys.index_copy_(0, position, y[:1])
            position.add_(1)
            return y

    model, cache = Flat().eval(), Cache()
    inputs, shapes = (torch.randn(3, 6), cache.keys, cache.position), ({0: torch.export.Dim("rows", max=8)}, None, None)
    fast = kopt.load(model, saved(bundle_for(model, inputs, dynamic_shapes=shapes), tmp_path))
    assert sum(kopt.warmup(fast, inputs).calls.values()) > 1
    assert cache.is_new()


def test_a_cache_is_restored_with_no_bundle_in_use_and_after_an_error():
    def failing(x, cache):
        model(x, cache)
        raise KeyError

    model, x, cache = Decoder().eval(), torch.randn(3, 6), Cache()
    with torch.compiler.set_stance("force_eager"):
        kopt.warmup(kopt.load(model, "absent.kopt", disable=True), [(x, cache)] * 2)
        with pytest.raises(KeyError):
            kopt.warmup(kopt.load(failing, "absent.kopt", disable=True), (x, cache))
    assert cache.is_new()


@pytest.mark.gpu
def test_a_large_cache_on_a_gpu_is_restored_from_the_host(monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_BYTES", 0)
    model, x, cache = Decoder().cuda().eval(), torch.randn(3, 6, device="cuda"), Cache("cuda")
    kopt.warmup(kopt.load(model, "absent.kopt", disable=True), (x, cache))
    assert cache.is_new()
