"""`nn.TransformerEncoderLayer`'s fused op, which kopt spells out."""

import itertools
import math
from unittest import mock

import pytest
import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved, trace_of
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kopt
from kopt._torch.serving import encoder_layer
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.encoder_layer import fused_layers
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.graph.trace import trace
from kopt.pipeline.device.model_gates import ModelGates
from kopt.rules import propose

pytestmark = pytest.mark.filterwarnings("error::kopt.FallbackWarning")
on_cpu = pytest.mark.usefixtures("without_code_generation")
LINEAR = MARKED_LINEAR.replace(str(OFFSET), "0")
FUSED = "_transformer_encoder_layer_fwd"


class Encoder(nn.Module):
    def __init__(self, width=16, heads=2, **options):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, heads, 3 * width, batch_first=True, **options)
        self.head = nn.Linear(width, 3)
        for vector in (weight for weight in self.parameters() if weight.ndim == 1):
            nn.init.uniform_(vector, 0.5, 1.5)
        self.eval()

    def forward(self, x, mask=None, padding=None):
        return self.head(self.layer(x, mask, padding))


def names(model, *inputs):
    (traced,) = trace_of(model, inputs).calls[0].graphs
    return [node.name for node in traced.graph.nodes]


def masks(device):
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [2], [0]], device=device)  # the last row has no key
    future = torch.full((5, 5), -math.inf, device=device, dtype=torch.float64).triu(1)
    each_head = torch.rand(6, 5, 5, device=device) > 0.7
    return [(None, None), (None, padding), (future, None), (future.clamp(min=-2), None), (each_head, padding)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_it_computes_what_the_op_does(device):
    torch.manual_seed(0)
    options = itertools.cycle([("gelu", False), ("relu", True), ("gelu", True), ("relu", False)])

    def backend(module, inputs):
        traced = trace(module, inputs)
        assert FUSED not in traced.module.code and len(fused_layers(module)) == 1
        return traced.bind(traced.module)

    for given, (activation, norm_first) in zip(masks(device), options, strict=False):
        layer = Encoder(activation=activation, norm_first=norm_first, layer_norm_eps=0.01).layer.double().to(device)
        x = torch.randn(5, 3, 16, dtype=torch.float64, device=device).transpose(0, 1)
        found = compile_isolated(layer, backend, dynamic=False, fullgraph=True)(x, *given)
        assert_close(found, layer(x, *given), rtol=1e-6, atol=1e-6, equal_nan=True, check_stride=True)


@on_cpu
@pytest.mark.parametrize("padding", [None, torch.zeros(4, 64, dtype=torch.bool)])
def test_the_rules_reach_its_products_and_its_attention(padding):
    found = trace_of(Encoder(64), (torch.randn(4, 64, 64), None, padding))
    rules = [one.rule for one in propose(found.calls[0].graphs[0].graph, found.target.environment)]
    assert rules.count("split_matmul") >= 5 and "flash_attention" in rules


@on_cpu
@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo breaks the graph at the op when sizes are open")
def test_one_bundle_serves_a_range(tmp_path):
    model, x = Encoder(), torch.randn(3, 5, 16)
    shapes = [{0: Dim("batch", min=2, max=8), 1: Dim("length", min=2, max=9)}]
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=LINEAR, dynamic_shapes=shapes), tmp_path))
    other = torch.randn(7, 9, 16)
    assert_close(fast(other), model(other))
    assert len(kopt.status(fast).applied) == 4  # two of the five products are alike


@on_cpu
def test_gate_3_holds_it_to_the_op_itself():
    model, x, right = Encoder(), torch.randn(3, 5, 16), encoder_layer._encoder_layer
    for factor, status in ((1, "passed"), (1.001, "failed")):
        with mock.patch.object(encoder_layer, "_encoder_layer", lambda *args, by=factor: by * right(*args)):
            gates = ModelGates(CapturedModel(kopt.Spec(model, (x,)), Settings({}, 0, None)), 0)
            assert gates.accuracy(bundle_for(model, (x,), source=LINEAR)).status == status


@on_cpu
def test_a_bundle_that_holds_the_op_whole_still_serves_and_verifies(tmp_path):
    model, x = Encoder(), torch.randn(3, 5, 16)
    with mock.patch.object(encoder_layer, "fused_layers", lambda module: []):
        assert FUSED in names(model, x)
        path = saved(bundle_for(model, (x,), source=LINEAR), tmp_path)
    assert FUSED not in names(model, x)
    fast = kopt.load(model, path, on_miss="raise")
    assert_close(fast(x), model(x))
    assert len(kopt.status(fast).applied) == 1
    assert kopt.verify(model, (x,), path, accuracy_only=True, workers=1, quiet=True).passed


@pytest.mark.gpu
@torch.no_grad()
def test_a_padded_batch_passes_the_gates_on_a_gpu(tmp_path):
    model, x = Encoder(256, 4, activation="gelu").cuda(), torch.randn(32, 256, 256, device="cuda")
    padding = torch.arange(256, device="cuda") >= torch.randint(8, 257, (32, 1), device="cuda")
    built = kopt.build(model, (x, None, padding), tmp_path / "model.kopt", work_dir=tmp_path, speed_gate=False)
    assert {"rule:flash_attention", "rule:split_matmul"} <= {one.origin for one in built.stitch.replacements}
