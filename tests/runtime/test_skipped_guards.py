"""Changes to a live model that leave every dict as it was, under torch 2.11's default guards."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kopt._torch.serving.dynamo import compile_isolated

IDS = torch.tensor([1, 2])


@pytest.fixture(autouse=True)
def dict_tags():
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True), torch.no_grad():
        yield


def warmed(model):
    graphs = []
    fast = compile_isolated(model, lambda graph, inputs: graphs.append(1) or graph, False, guard_hooks=True)
    for _ in range(4):
        fast(IDS)
    return fast, graphs


def net():
    return nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.ReLU())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model[1].weight.t_(),
        lambda model: setattr(model[0].weight, "data", torch.randn(12, 4)),
        lambda model: setattr(model[2], "__class__", nn.Tanh),
    ],
)
def test_the_model_is_compiled_again(change):
    fast, graphs = warmed(model := net())
    change(model)
    assert_close(fast(IDS), model(IDS))
    assert len(graphs) == 2


def test_a_parameter_like_the_last_is_served_and_watched_and_the_last_is_freed():
    fast, graphs = warmed(model := net())
    model[1].weight = nn.Parameter(torch.randn(4, 4))  # Dynamo's graph may keep the first
    old = weakref.ref(model[1].weight)
    fast(IDS)
    model[1].weight = nn.Parameter(torch.randn(4, 4))
    assert_close(fast(IDS), model(IDS))
    gc.collect()
    assert len(graphs) == 1 and old() is None
    model[1].weight.t_()
    fast(IDS)
    assert len(graphs) == 2


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_may_have_no_parameters_or_tied_ones(tied):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)) if tied else nn.Sequential(nn.ReLU())
    if tied:
        model[1].weight = model[0].weight
    fast, graphs = warmed(model)
    assert_close(fast(IDS), model(IDS))
    assert len(graphs) == 1


def test_a_parameter_may_be_taken_away():
    fast, _ = warmed(model := net())
    model[1].bias = None
    assert_close(fast(IDS), model(IDS))


def test_a_tensor_in_a_closure_may_be_replaced_by_one_like_it():
    scale, model = torch.ones(4), net()
    model[2].forward = lambda x: x * scale
    fast, graphs = warmed(model)
    for scale, count in (torch.randn(4), 1), (torch.randn(1), 2):  # noqa: B007
        assert_close(fast(IDS), model(IDS))
        assert len(graphs) == count
