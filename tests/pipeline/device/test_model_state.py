"""A model that advances a cache: every run that a build makes starts from the example's state."""

import copy

import pytest
import torch
from stitching import bundle_for
from torch import nn

from kopt._torch.serving import inductor
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.pipeline.device.jobs import Precompile
from kopt.pipeline.device.model_gates import ModelGates
from kopt.pipeline.device.models import holding
from kopt.profile.launches import profile_model
from kopt.spec import Spec

LINEAR = "import torch\ndef run(x, weight, bias):\n    return torch.addmm(bias, x, weight.T)"


class Cache:
    def __init__(self):
        self.rows, self.length = None, torch.tensor([0])


class Decoder(nn.Module):
    """Its cache holds two steps, and a third is out of bounds."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.eval()

    def forward(self, x, cache):
        if cache.rows is None:
            cache.rows = x.new_zeros(2, 6)
        cache.rows.index_copy_(0, cache.length, self.linear(x))
        cache.length += 1
        return cache.rows.sum(0)


@torch.no_grad()
def steps(model):
    x, cache = torch.randn(1, 6), Cache()
    first = copy.deepcopy((x, cache))
    model(x, cache)
    return [first, (torch.randn(1, 6), cache)]


def capture_of(model, inputs, draw=None):
    return CapturedModel(Spec(model, inputs, draw=draw), Settings({}, 0, None))


@pytest.fixture
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)


def test_calls_that_differ_only_in_a_cache_s_state_are_both_kept_and_repeats_are_not():
    model = Decoder()
    empty, filled = capture_of(model, steps(model) + steps(model)).trace().calls
    assert [x.path for x in filled.arguments if x not in empty.arguments] == ["1.rows"]
    assert empty.graphs[0].fingerprint != filled.graphs[0].fingerprint


def test_the_digest_follows_what_a_cache_holds():
    model = Decoder()
    call = steps(model)[1]
    before = capture_of(model, call).trace().digest
    call[1].rows += 1
    assert capture_of(model, call).trace().digest != before


def test_the_last_step_that_fits_is_profiled():
    model = Decoder()
    call = steps(model)[1]
    ((launches,),) = profile_model(capture_of(model, call)).launches
    assert any("index_copy" in launch.ops for launch in launches) and call[1].length == 1


@pytest.mark.usefixtures("without_code_generation")
def test_each_state_is_gated_on_draws_in_that_state_and_timed():
    model = Decoder()
    calls = steps(model)
    captured, bundle = capture_of(model, calls, lambda: steps(model)), bundle_for(model, calls, source=LINEAR)
    for number in range(2):
        gates = ModelGates(captured, number)
        assert [gates.accuracy(bundle).status, gates.speed(bundle, None).status] == ["passed", "passed"]
    # Right on the example alone, so only a fresh draw that the bundle serves can catch it.
    x = calls[1][0]
    learnt = LINEAR.replace("bias, x,", f"bias, x * 0 + torch.tensor({x.tolist()}),")
    verdict = ModelGates(captured, 1).accuracy(bundle_for(model, calls[1], source=learnt))
    assert verdict.status == "failed" and "fresh inputs" in verdict.detail


def test_precompiling_for_cuda_graphs_does_not_advance_the_cache():
    model = Decoder()
    call, arguments = steps(model)[1], {"mode": "reduce-overhead"}
    with holding(Spec(model, call), Settings(arguments, 0, None)) as subject:
        made = Precompile(subject, bundle_for(model, call, source=LINEAR, compile=arguments)).execute()
    assert made.code and call[1].length == 1
