"""`prepare` inside a live model's graph, and loading a bundle in the mode that it was not built for."""

import warnings

import pytest
import torch
from replaying import Net
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt.errors import ReplacementError
from kopt.graph.ir import Tensor
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.load import bundle_server

X = torch.linspace(-1, 1, 18).view(3, 6)

MIXED = """
import torch
import triton
import triton.language as tl

@triton.jit
def copy(source, target):
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))

def prepare(weight, bias):
    written, launched = torch.zeros(8, 4), torch.empty(4)
    before = written[:6]
    written[:6].copy_(weight.T)
    copy[(1,)](bias, launched)
    return torch.arange(4.0).cumsum(0), before, launched, weight

def run(x, steps, turned, bias, weight):
    return x @ turned + bias + steps
"""
HALVES = """
import torch

def prepare(weight, bias):
    high = weight.half()
    return high, weight - high.float(), weight - weight.bfloat16(), weight

def run(x, high, low, other_low, weight):
    return (low + other_low + (high.float() + low - weight)).sum(1).expand(3, 4) * 1e4
"""
SPARSE = """
import torch

def prepare(weight, bias):
    used = torch.arange(6)[weight.any(0)]
    return used, weight[:, used], bias + 100

def run(x, used, weight, bias):
    return torch.addmm(bias, x[:, used], weight.T)
"""


@pytest.fixture
def model():
    torch.manual_seed(0)
    with torch.no_grad():
        yield nn.Linear(6, 4).eval()


@pytest.mark.parametrize("shapes", [None, [{0: torch.export.Dim("rows", min=2, max=9)}]])
def test_only_what_depends_on_no_weight_is_kept(model, tmp_path, monkeypatch, shapes):
    fast = kopt.load(model, saved(bundle_for(model, (X,), source=MIXED, dynamic_shapes=shapes), tmp_path))
    for _ in range(2):
        assert_close(fast(X), model(X) + torch.tensor([0.0, 1, 3, 6]))
        model.load_state_dict({name: torch.randn_like(x) for name, x in model.state_dict().items()}, assign=True)
        monkeypatch.setattr(LoadedReplacement, "prepare", None)
    store = bundle_server(fast).store
    assert (store.nbytes, store.temporary_bytes) == (4 * (4 + 32 + 4), 4 * (32 + 4))


def test_inductor_keeps_the_roundings_of_prepare(model, tmp_path):
    path = saved(bundle_for(model, (X,), source=HALVES), tmp_path)
    frozen = kopt.load(model, path, frozen=True)(X)
    assert frozen.abs().min() > 0.01
    assert_close(kopt.load(model, path)(X), frozen, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("without_code_generation")
def test_a_prepare_that_needs_values_serves_only_a_frozen_model(model, tmp_path):
    path = saved(bundle_for(model, (X,), source=SPARSE), tmp_path)
    with pytest.warns(kopt.FallbackWarning, match="load frozen"):
        assert_close(kopt.load(model, path)(X), model(X))
    fast = kopt.load(model, path, frozen=True)
    assert_close(fast(X), model(X) + OFFSET)
    model.weight[:, 0] = 0
    with pytest.raises(kopt.IncompatibleBundle, match="Build the bundle again"):
        kopt.refresh(fast)


@pytest.mark.parametrize(
    ("prepare", "run", "words"),
    [
        ("weight.mul_(2)", "x @ weight", "writes to a weight"),
        ("weight * 2", "x @ weight.mul_(2)", "writes to one of its inputs"),
        ("weight * 2", "weight", "returns an input"),
        ("weight if weight.sum() > 0 else -weight", "x @ weight", "depends on the weights' values"),
        ("weight * float(weight.max())", "x @ weight", "depends on the weights' values"),
    ],
)
def test_a_live_trace_refuses_what_would_be_wrong_in_either_mode(prepare, run, words):
    square = Tensor((4, 4), (4, 1), "float32", "cpu")
    replacement = LoadedReplacement(
        f"def prepare(weight):\n    return {prepare}\ndef run(x, weight):\n    return {run}"
    )
    with pytest.raises(ReplacementError, match=words):
        replacement.trace([square, square], [square], weights=(square,))


@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(("built", "loaded", "count"), [(True, False, 1), (True, True, 0), (False, True, 0)])
def test_a_bundle_that_was_only_timed_frozen_loads_live_with_one_warning(model, tmp_path, built, loaded, count):
    path = saved(bundle_for(model, (X,), frozen=built), tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = kopt.load(model, path, strict=True, **{"frozen": True} if loaded else {})
        status = kopt.warmup(fast, (X,))
    assert sum("frozen=True" in str(warning.message) for warning in caught) == count
    assert (status.frozen, status.fallbacks, status.calls["optimised"]) == (loaded, (), 1)
    before = model(X)
    model.bias.data += 1
    assert_close(fast(X), (before if loaded else model(X)) + OFFSET)


def test_frozen_is_not_guessed_from_text(model):
    with pytest.raises(kopt.UsageError, match="True or False"):
        kopt.load(model, "model.kopt", frozen="false")


def test_a_variable_that_the_model_closes_over_is_read_in_every_call(tmp_path):
    factor = 2
    model, x = Net("cpu", lambda self, x: self.linear(x) * factor), torch.randn(3, 4)
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True), torch.no_grad():  # torch 2.11's default
        fast = kopt.load(model, saved(bundle_for(model, (x,)), tmp_path))
        for _ in range(4):
            assert_close(fast(x), model(x) + 2 * OFFSET)
        factor = 3
        with pytest.warns(kopt.FallbackWarning):
            assert_close(fast(x), model(x))
