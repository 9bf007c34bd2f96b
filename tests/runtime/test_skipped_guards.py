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


class Layer(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        factor = 2

        def set_factor(value):
            nonlocal factor
            factor = value

        self.linear, self.act, self.breaks = nn.Linear(4, 4), nn.ReLU(), breaks
        self.scale, self.set_factor, self.plain = lambda x: x * factor, set_factor, torch.ones(3, 4)
        self.register_buffer("rows", torch.ones(3, 4))

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return self.scale(self.act(self.linear(x) + self.rows.sum(0) / len(self.rows) + self.plain.sum(0)))


def net(breaks=False):
    return nn.Sequential(nn.Embedding(8, 4), Layer(breaks), Layer(breaks))


def warmed(model):
    graphs = []
    fast = compile_isolated(model, lambda graph, inputs: graphs.append(1) or graph, False, guard_hooks=True)
    for _ in range(3):
        fast(IDS)
    return fast, graphs


@pytest.mark.parametrize("layer", ["traced", "replaced", "after a graph break"])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.linear.weight.t_(),
        lambda layer: setattr(layer.rows, "data", torch.ones(6, 4)),
        lambda layer: setattr(layer.plain, "data", torch.ones(3, 4).half()),
        lambda layer: setattr(layer.act, "__class__", nn.Tanh),
        lambda layer: layer.set_factor(5),
    ],
)
def test_the_model_is_compiled_again_and_only_once(layer, change):
    fast, graphs = warmed(model := net(breaks=layer == "after a graph break"))
    before = len(graphs)
    if layer == "replaced":
        model[2] = Layer()
    for _ in range(3):
        fast(IDS)
    assert len(graphs) == before
    change(model[2])
    for _ in range(3):
        assert_close(fast(IDS), model(IDS))
    assert len(graphs) == before + 1


def test_a_new_dtype_is_seen_where_the_inputs_keep_theirs():
    fast, graphs = warmed(model := nn.Sequential(nn.Embedding(8, 4), nn.LayerNorm(4)))
    model.double()
    assert fast(IDS).dtype == torch.float64 and len(graphs) == 2


def test_a_replaced_layer_is_freed():
    fast, _ = warmed(model := net())
    model[2].linear.weight = nn.Parameter(torch.randn(4, 4))  # Dynamo's graph may keep the first
    fast(IDS)
    old, model[2] = weakref.ref(model[2].linear.weight), Layer()
    gc.collect()
    assert old() is None


def test_tied_and_sparse_parameters_are_served():
    model = net()
    model[2].linear.weight = model[1].linear.weight
    model[1].unused = nn.Parameter(torch.eye(4).to_sparse_csr(), requires_grad=False)
    fast, graphs = warmed(model)
    assert_close(fast(IDS), model(IDS))
    assert len(graphs) == 1


def test_a_variable_in_a_closure_may_be_given_a_like_value():
    scales, model = [torch.ones(4)], net()
    model[2].scale = lambda x: x * scales[0]
    fast, graphs = warmed(model)
    for _ in range(3):
        scales = [torch.randn(4)]
        assert_close(fast(IDS), model(IDS))
    assert len(graphs) == 1
