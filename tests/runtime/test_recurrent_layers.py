"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, which kopt keeps in the graph."""

import copy
from unittest import mock

import pytest
import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved, trace_of
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import kopt
from kopt._torch.serving import inductor
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.numerics.float64_model import Float64Model
from kopt.pipeline.device.model_gates import ModelGates

on_cpu = pytest.mark.usefixtures("without_code_generation")
LINEAR = MARKED_LINEAR.replace(str(OFFSET), "0")


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, width=4, lengths=None, **options):
        super().__init__()
        self.embed, self.layers = nn.Linear(3, 5), kind(5, width, **options)
        self.head = nn.Linear(width * (1 + self.layers.bidirectional), 2)
        self.lengths = lengths
        self.eval()

    def forward(self, x):
        x = self.embed(x).relu()
        self.layers.flatten_parameters()
        y, state = self.layers(pack_padded_sequence(x, self.lengths) if self.lengths else x)
        return self.head(y.data if self.lengths else y), y, state


class Masked(Tagger):
    def forward(self, x):
        y = super().forward(x)[0]
        return y[y > 0]


class Streaming(Tagger):
    state = None

    def forward(self, x):
        x = self.embed(x).relu()
        y, self.state = self.layers(x, self.state)
        return y


def names(call):
    return [node.name for traced in call.graphs for node in traced.graph.nodes]


@on_cpu
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.LSTM, {"batch_first": True, "bidirectional": True}, (2, 6, 3)),
        (nn.GRU, {"num_layers": 2, "dropout": 0.5, "bias": False}, (6, 2, 3)),
        (nn.RNN, {"nonlinearity": "relu"}, (6, 3)),
    ],
)
@torch.no_grad()
def test_what_follows_such_a_layer_can_be_replaced(tmp_path, kind, options, shape):
    model, x = Tagger(kind, **options), torch.randn(shape)
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=LINEAR), tmp_path), on_miss="raise")
    assert_close(fast(x), model(x), check_stride=True)
    assert kopt.status(fast).calls["optimised"] == 1


@on_cpu
def test_it_still_breaks_the_graph_where_it_cannot_be_one_op():
    x = torch.randn(6, 2, 3)
    assert "lstm" in names(trace_of(Tagger(), (x,)).calls[0])
    packed, dropping = Tagger(lengths=[6, 4]), Tagger(num_layers=2, dropout=0.5).train()
    cases = [(model, None) for model in (packed, dropping, Masked(), Streaming())]
    for model, context in (*cases, (Tagger(nn.GRU), lambda: torch.autocast("cpu"))):
        (call,) = trace_of(model, (x,), context).calls
        assert not call.recurrent and "addmm" in names(call) and not {"lstm", "gru"} & set(names(call))


@on_cpu
def test_a_call_with_gradients_falls_back_and_gets_them(tmp_path):
    model, x = Tagger(), torch.randn(6, 2, 3)
    fast = kopt.load(model, saved(bundle_for(model, (x,)), tmp_path), on_miss="eager")
    with torch.enable_grad(), pytest.warns(kopt.FallbackWarning, match="Gradients are on"):
        found, expected = (torch.autograd.grad(fn(x)[0].sum(), model.layers.weight_hh_l0) for fn in (fast, model))
    assert_close(found, expected)


@on_cpu
@torch.no_grad()
def test_a_bundle_whose_graph_breaks_there_is_still_served_and_traced_so(tmp_path):
    model, x = Tagger(), torch.randn(6, 2, 3)
    with mock.patch("kopt.capture.graphs.recurrent_layers", lambda model: []):
        bundle = bundle_for(model, (x,), source=LINEAR)
    assert not bundle.stitch.calls[0].recurrent
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    assert_close(fast(x), model(x))
    assert kopt.status(fast).applied
    known = tuple(graph.fingerprint for graph in bundle.stitch.calls[0].graphs)
    captured = CapturedModel(kopt.Spec(model, (x,)), Settings({}, 0, None, graphs=known))  # as in `kopt verify`
    assert tuple(graph.fingerprint for graph in captured.trace().calls[0].graphs) == known
    assert ModelGates(captured, 0).accuracy(bundle).status == "passed"


@on_cpu
def test_it_is_served_again_after_train_mode_and_after_its_weights_are_swapped(tmp_path):
    model, x = Tagger(nn.GRU, num_layers=2, dropout=0.5), torch.randn(6, 2, 3)
    fast = kopt.load(model, saved(bundle_for(model, (x,), source=LINEAR), tmp_path))
    model.train()
    with pytest.warns(kopt.FallbackWarning):
        assert not fast(x)[0].equal(fast(x)[0])
    model.eval()
    for _ in range(2):
        assert_close(fast(x), model(x))
        model.load_state_dict(Tagger(nn.GRU, num_layers=2).state_dict(), assign=True)
    assert kopt.status(fast).calls["optimised"] == 2


@on_cpu
def test_a_cuda_graph_does_not_overwrite_the_last_outputs(tmp_path):
    def replaying(module, inputs, config):
        kept = []

        def run(*args):
            outputs = module(*args)
            kept[:] = [old.copy_(new) for old, new in zip(kept or outputs, outputs, strict=True)]
            return kept

        return run

    model, x = Tagger(), torch.randn(6, 2, 3)
    bundle = bundle_for(model, (x,), source=LINEAR, compile={"mode": "reduce-overhead"})
    with mock.patch.object(inductor, "compile_graph", replaying):
        fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
        assert_close([fast(x), fast(-x)], [model(x), model(-x)])


@on_cpu
def test_gate_3_has_the_layer_in_float64():
    model, x = Tagger(), torch.randn(6, 2, 3)
    wide = Float64Model(model, recurrent=True)
    found = wide.twin(wide.run(x)[0])
    assert_close(found, copy.deepcopy(model).double()(x.double())[0], rtol=1e-12, atol=1e-12)
    gates = ModelGates(CapturedModel(kopt.Spec(model, (x,)), Settings({}, 0, None)), 0)
    assert gates.accuracy(bundle_for(model, (x,), source=LINEAR)).status == "passed"
    assert (used := gates._gate._versions.float64).twin(used.run(x)[0]).equal(found)


@pytest.mark.gpu
@torch.no_grad()
def test_a_build_replaces_the_layer_and_follows_new_weights(tmp_path):
    model, x = nn.GRU(24, 40, batch_first=True).cuda().eval(), torch.randn(2, 60, 24, device="cuda")
    built = kopt.build(model, (x,), path := tmp_path / "model.kopt", work_dir=tmp_path, speed_gate=False)
    ((placement,),) = (graph.placements for graph in built.stitch.calls[0].graphs)
    assert placement.replacement.startswith("resident_rnn") and "vendor" in {x.kind for x in placement.displaces}
    fast = kopt.load(model, path, on_miss="raise")
    for _ in range(2):
        assert_close(fast(x), model(x), atol=2e-3, rtol=0)  # cuDNN may use TF32
        model.load_state_dict(nn.GRU(24, 40).state_dict())
    assert kopt.status(fast).calls["optimised"] == 2


@pytest.mark.gpu
@torch.no_grad()
def test_one_bundle_serves_a_range_of_lengths_on_a_gpu(tmp_path):
    model, path = Tagger(width=96, num_layers=2, batch_first=True).cuda(), tmp_path / "model.kopt"
    shapes = [{0: Dim("batch", min=2, max=24), 1: Dim("length", min=8, max=80)}]
    x = torch.randn(4, 50, 3, device="cuda")
    built = kopt.build(model, (x,), path, work_dir=tmp_path, dynamic_shapes=shapes, speed_gate=False)
    assert "rule:resident_rnn" in {one.origin for one in built.stitch.replacements}
    other = torch.randn(19, 33, 3, device="cuda")
    assert_close(kopt.load(model, path, on_miss="raise")(other), model(other), atol=2e-3, rtol=0)
