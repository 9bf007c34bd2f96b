"""Frozen models under CUDA graphs, and what shows how their calls were served."""

import contextlib
import copy
from unittest import mock

import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt.runtime.shortcuts import Shortcuts

GRAPHS = {"mode": "reduce-overhead"}
LINEAR = MARKED_LINEAR.replace(str(OFFSET), "0")


class Net(nn.Module):
    """Its forward is `fn(self, ...)`."""

    def __init__(self, device, fn=lambda self, x: self.linear(x).tanh() * self.scale):
        super().__init__()
        self.linear, self.fn, self.scale = nn.Linear(4, 4, device=device), fn, 2
        self.eval()

    def forward(self, *args):
        return self.fn(self, *args)


class Cache:
    def __init__(self, device):
        self.keys, self.position = torch.zeros(16, 4, device=device), torch.zeros(1, dtype=torch.long, device=device)
        self.weight = torch.rand(4, device=device)


def decode(model, x, cache):
    cache.keys.index_copy_(0, cache.position, model.linear(x))
    cache.position.add_(1)
    return {"sum": cache.keys.sum(0) * cache.weight, "cache": cache}


def check_step(fast, model, cache):
    x, twin = torch.randn(1, 4, device=cache.keys.device), copy.deepcopy(cache)
    found, expected = fast(x, cache), model(x, twin)
    assert found["cache"] is cache
    assert_close((found["sum"], vars(cache)), (expected["sum"], vars(twin)))


def frozen(model, inputs, folder, **options):
    bundle = bundle_for(model, inputs, source=LINEAR, compile=GRAPHS, frozen=True, **options)
    return kopt.load(model, saved(bundle, folder), frozen=True)


def replayed(fast):
    return kopt.status(fast).replayed


def recordings(fast):
    return fast._kopt_server._backend.replayer.cache._recorded


@contextlib.contextmanager
def only_shortcuts():
    with mock.patch.object(Shortcuts, "learn", side_effect=AssertionError("The call went through Dynamo.")):
        yield
