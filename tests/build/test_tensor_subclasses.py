"""Tensors that run their own ops, as torchao's quantised weights do, stay as they are. The rest is optimised."""

import pytest
import torch
import torch.nn.functional as F
from stitching import OFFSET, bundle_for, saved, trace_of
from torch import nn
from torch.testing import assert_close

import kopt
from kopt._torch.serving import inductor
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.capture.writes import preserved
from kopt.pipeline.device.model_gates import ModelGates
from kopt.spec import Call, Spec

aten = torch.ops.aten
LINEAR = "import torch\ndef run(x, weight, bias):\n    return torch.addmm(bias, x, weight.T)"


class Int8(torch.Tensor):
    """Like torchao's, it knows a few ops and refuses the others."""

    def __new__(cls, values, scales):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scales.dtype, device=values.device)

    def __init__(self, values, scales):
        self.integers, self.scales = values, scales

    def __repr__(self):
        return "Int8"

    @classmethod
    def of(cls, rows):
        scales = rows.detach().abs().amax(1, keepdim=True) / 127
        return cls((rows.detach() / scales).round().to(torch.int8), scales)

    def __tensor_flatten__(self):
        return ["integers", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Int8(inner["integers"], inner["scales"])

    @classmethod
    def __torch_function__(cls, fn, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if fn is F.linear:
                x, weight, bias = (y.integers * y.scales if isinstance(y, Int8) else y for y in args)
                return x @ weight.T + bias
            return fn(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.detach.default:
            return Int8(args[0].integers.detach(), args[0].scales.detach())
        if op is aten.mul_.Tensor:
            args[0].scales.mul_(args[1])
            return args[0]
        raise NotImplementedError(f"Int8 does not implement {op}")


def quantised():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 32)).eval()
    model[0].weight = nn.Parameter(Int8.of(model[0].weight), requires_grad=False)
    return model, (torch.randn(40, 8),)


def test_a_quantised_model_is_built_verified_and_served(tmp_path, monkeypatch):
    monkeypatch.setattr("kopt.rules.RULES", {})
    model, inputs = quantised()
    start, path = saved(bundle_for(model, inputs, source=LINEAR), tmp_path, "old.kopt"), tmp_path / "m.kopt"
    options = {"work_dir": tmp_path, "workers": 1}
    assert len(kopt.build(model, inputs, path, start_from=start, speed_gate=False, **options).stitch.replacements) == 1
    verified = kopt.verify(model, inputs, path, accuracy_only=True, **options)
    assert [gate.status for gate in verified.evidence.gates] == ["passed"] * 3 + ["skipped"]
    fast = kopt.load(model, path, strict=True, on_miss="raise")
    with torch.no_grad():
        assert_close(fast(*inputs), model(*inputs))
    assert kopt.status(fast).calls["optimised"] == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_the_other_weights_are_prepared_and_the_subclass_is_read_on_every_call(tmp_path, monkeypatch, frozen):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    model, inputs = quantised()
    graph = trace_of(model, inputs).calls[0].graphs[0].graph
    weights = [node.tensor.shape for node in graph.nodes if node.kind == "weight"]
    assert sorted(weights) == [(16,), (32,), (32, 16)]
    fast = kopt.load(model, saved(bundle_for(model, inputs), tmp_path), on_miss="raise", frozen=frozen)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(*inputs), model(*inputs) + OFFSET)
            model[0].weight.scales.mul_(2)


def test_the_digest_follows_a_quantised_weight():
    model, inputs = quantised()
    before = trace_of(model, inputs).digest
    model[0].weight.integers.neg_()
    assert trace_of(model, inputs).digest != before


def test_what_a_run_writes_in_a_subclass_is_restored_though_too_large_to_copy(monkeypatch):
    monkeypatch.setattr("kopt.runtime.snapshot._COPIED_BYTES", 0)
    x = Int8.of(torch.ones(2, 3))
    scales = x.scales.clone()
    with preserved(lambda x: x.mul_(2), Call(x)):
        x.mul_(2)
    assert torch.equal(x.scales, scales)


def test_a_subclass_may_be_an_argument_and_a_result(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)

    class Passing(nn.Sequential):
        def forward(self, x):
            return super().forward(x), x

    plain, (x,) = quantised()
    model, inputs = Passing(*plain).eval(), (Int8.of(x),)
    gates = ModelGates(CapturedModel(Spec(model, inputs), Settings({}, 0, None)), 0)
    verdicts = [gates.accuracy(bundle_for(model, inputs, source=text)) for text in (LINEAR, LINEAR + " * 1.01")]
    assert [verdict.status for verdict in verdicts] == ["passed", "failed"], verdicts
