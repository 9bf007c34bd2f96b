import pytest
import torch
from torch import nn

from kopt.capture.writes import preserved
from kopt.errors import SpecError
from kopt.spec import Call


class Cache:
    def __init__(self):
        self.keys = []


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.register_buffer("total", torch.zeros(4, 64))
        self.register_buffer("last", torch.zeros(4, 64))
        self.calls = 0

    def forward(self, x, cache):
        self.calls += 1
        self.total[1:] += x[1:]
        self.last = self.norm(self.linear(x.mul_(2))) + torch.rand(1)
        cache.keys.append(self.last)
        return self.last


@pytest.mark.parametrize("room", [2**28, 600])
def test_writes_and_rebindings_are_undone_in_place(room, monkeypatch):
    monkeypatch.setattr("kopt.runtime.snapshot._COPIED_BYTES", room)
    model, x, cache = Stateful(), torch.ones(4, 128)[:, ::2], Cache()
    before = {name: (tensor, tensor.clone()) for name, tensor in model.state_dict(keep_vars=True).items()}
    random, version = torch.get_rng_state(), model.linear.weight._version
    with torch.no_grad(), preserved(model, Call(x, cache=cache)) as snapshot:
        model(x, cache)
        assert model.calls == 1 and ("model.linear.weight" in snapshot.copies) == (room > 600)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is before[name][0] and torch.equal(tensor, before[name][1])
    assert (x == 1).all() and cache.keys == [] and model.calls == 0
    assert torch.equal(torch.get_rng_state(), random) and model.linear.weight._version == version


def test_state_is_restored_when_the_block_raises():
    with torch.inference_mode():
        total = torch.zeros(4)

    def model(x):
        with torch.inference_mode():
            total.add_(x)
        raise KeyError

    with pytest.raises(KeyError), preserved(model, Call(torch.ones(4))):
        model(torch.ones(4))
    assert not total.any()


def test_a_write_that_cannot_be_undone_is_reported(monkeypatch):
    monkeypatch.setattr("kopt.runtime.snapshot._COPIED_BYTES", 0)
    x = torch.ones(4)
    with pytest.raises(SpecError, match="`argument 0` was written"), preserved(torch.sin, Call(x)):
        x.zero_()
