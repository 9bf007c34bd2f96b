import pytest
import torch
from stitching import trace_of
from torch import nn

from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Cutter, extract
from kopt.graph.trace import trace_function

X = torch.ones(4, 4)


def of(fn=lambda x, w: (x * 2).sum(0) + w, x=X, weights=1):
    return fingerprint(trace_function(fn, [x, X], weights))


def test_names_spelling_and_values_do_not_count():
    def renamed(data, bias):
        doubled = torch.mul(data, 2).clone()
        return torch.add(doubled.sum(dim=[0], keepdim=False), bias, alpha=1)

    assert of(renamed, X * 5) == of()


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(5, 4)},
        {"x": X.T},
        {"x": X.double()},
        {"weights": 0},
        {"fn": lambda x, w: (x * 3).sum(0) + w},
        {"fn": lambda x, w: (x * 2).sum(1) + w},
        {"fn": lambda x, w: (x * 2).mean(0) + w},
        {"fn": lambda x, w: (w * 2).sum(0) + x},
    ],
    ids=["shape", "stride", "dtype", "weight", "constant", "dimension", "op", "wiring"],
)
def test_what_a_replacement_relies_on_counts(change):
    assert of(**change) != of()


def test_the_stride_of_a_single_row_does_not_count():
    assert of(x=torch.empty_strided((1, 4), (9, 1))) == of(x=torch.ones(1, 4))


def test_the_values_of_a_tensor_constant_count():
    def scaled(value):
        return trace_of(lambda x: x * torch.tensor([1.0, 2.0, 3.0, value]), (X,)).calls[0].graphs[0].fingerprint

    assert scaled(4.0) == scaled(4.0) != scaled(5.0)


def test_equal_layers_are_one_region():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).eval()
    graph = trace_of(model, (X,)).calls[0].graphs[0].graph
    sites = [Cutter(graph).cut([i]) for i, node in enumerate(graph.nodes) if node.name == "addmm"]
    first, second = (fingerprint(extract(graph, site)) for site in sites)
    assert first == second


def test_a_models_fingerprint_is_the_same_in_every_release_and_torch_version():
    """Bundles hold these. Dropout in eval mode is a clone in some torch versions and nothing in others."""
    layers = [nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 2), nn.Dropout(), nn.Softmax(-1)]
    (traced,) = trace_of(nn.Sequential(*layers).eval(), (torch.ones(2, 3, 4),)).calls[0].graphs
    assert traced.fingerprint == "f8833633a089274a0600205bfb95690e"
