import pytest
import torch
from stitching import bundle_for, trace_of
from torch import nn

from kopt._torch.serving import inductor
from kopt.capture import tensor_files
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.errors import SpecError
from kopt.pipeline.device.model_gates import ModelGates
from kopt.profile.launches import profile_model
from kopt.spec import Spec

LINEAR = "import torch\ndef run(x, weight, bias):\n    return torch.addmm(bias, x, weight.T)"


@pytest.fixture(autouse=True)
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    torch.manual_seed(0)


class Around(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.linear, self.fn = nn.Linear(6, 6), fn
        self.eval()

    def forward(self, *args):
        return self.fn(self.linear, *args)


def capture_of(model, inputs):
    return CapturedModel(Spec(model, inputs), Settings({}, 0, None))


def gate(fn, *inputs, source=LINEAR):
    model = Around(fn)
    return ModelGates(capture_of(model, inputs), 0).accuracy(bundle_for(model, inputs, source=source))


def test_tracing_and_exporting_leave_written_inputs_as_they_were(tmp_path):
    x = torch.ones(3, 6)
    captured = capture_of(Around(lambda linear, x: linear(x.mul_(2))), (x,))
    graph = captured.trace().calls[0].graphs[0].graph
    doubled = next(i for i, node in enumerate(graph.nodes) if node.name == "mul")
    for _ in range(2):
        captured.export(0, 0, {doubled: tmp_path / "x"})
        assert tensor_files.restore(tensor_files.read(tmp_path / "x"), graph.tensor(doubled), x.device).eq(2).all()
    assert x.eq(1).all()


def test_a_model_made_in_inference_mode_is_profiled(monkeypatch):
    monkeypatch.undo()
    with torch.inference_mode():
        model = nn.Linear(6, 6).eval()
    captured = CapturedModel(Spec(model, (torch.ones(3, 6),), torch.inference_mode), Settings({}, 0, None))
    ((launches,),) = profile_model(captured).launches
    assert [(launch.kind, launch.ops) for launch in launches] == [("vendor", ("addmm",))]


def test_a_graph_with_symbolic_sizes_gets_a_warning_and_no_launches():
    x = torch.nested.nested_tensor([torch.ones(2, 6), torch.ones(3, 6)], layout=torch.jagged)
    captured = capture_of(Around(lambda linear, x: linear(x).values()), (x,))
    assert profile_model(captured).launches == (((),),)
    assert "no fixed shape" in captured.trace().warnings[0]


def test_equal_calls_are_one_and_the_digest_follows_the_weights():
    model, x = nn.Linear(6, 6).eval(), torch.ones(3, 6)
    inputs = [(x,), (x[:2],), (x,)]
    first = trace_of(model, inputs)
    assert len(first.calls) == 2 and trace_of(model, inputs).digest == first.digest
    model.reset_parameters()
    assert trace_of(model, inputs).digest != first.digest


def test_train_mode_and_a_model_without_a_graph_get_warnings():
    train, empty = trace_of(nn.Identity(), (torch.ones(1),)).warnings
    assert "train mode" in train and "no graph" in empty


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (3, "Give an nn.Module"),
        (nn.LazyLinear(2), "Call it once"),
        (nn.Linear(6, 2, device="meta"), "on meta"),
        (lambda x: x @ x, r"own example inputs: RuntimeError.*test_model\.py"),
    ],
)
def test_a_model_that_cannot_run_is_refused(model, message):
    with pytest.raises(SpecError, match=message):
        trace_of(model, (torch.ones(3, 6),))


def branching(linear, x):
    y = linear(x)
    return y.relu() if x[0, 0] == 0 else y.tanh()


def test_a_branch_that_only_fresh_inputs_take_fails_no_right_replacement_and_hides_no_wrong_one():
    x = torch.arange(18.0).view(3, 6) / 7
    assert gate(branching, x).status == "passed"
    assert gate(branching, x, source=LINEAR + " * 1.01").status == "failed"


def test_graphs_that_change_with_every_input_fail_with_the_reason():
    def scaled(linear, x):
        scale = x[0, 0].item()
        return linear(x * scale)

    result = gate(scaled, torch.randn(3, 6))
    assert result.status == "failed" and "depend on values" in result.detail


def test_an_input_that_the_model_reshapes_in_place_is_put_back():
    x = torch.randn(3, 6)
    assert gate(lambda linear, x: linear(x.unsqueeze_(0)), x).status == "passed"
    assert x.shape == (3, 6)


def test_inputs_that_overlap_a_written_one_pass():
    x = torch.randn(4, 6)
    source = "import torch\ndef run(bias, x, weight):\n    return torch.addmm(bias, x, weight)"
    assert gate(lambda linear, a, b: (a.add_(1).sum(), linear(b)), x[:3], x[1:], source=source).status == "passed"


def test_a_model_that_compiles_part_of_itself_passes():
    def chosen(linear, x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (linear(x),))

    assert gate(chosen, torch.randn(3, 6)).status == "passed"


@pytest.mark.parametrize("open_size", [False, True])
def test_a_view_of_one_image_keeps_the_layout_that_it_was_traced_with(open_size, tmp_path):
    """As after the attention of a VAE. The real view would not count as channels-last, and group norm would raise."""

    def fn(linear, tokens):
        image = linear(tokens).transpose(1, 2).reshape(1, 6, -1, 2)
        return nn.functional.group_norm(image + 1, 3)

    shapes = ({1: torch.export.Dim("length", min=4, max=16)},) if open_size else None
    model = Around(lambda linear, x: fn(linear, torch.cat([x, x], 1)))
    spec = Spec(model, (torch.randn(1, 8, 6),), dynamic_shapes=shapes)
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    graph = captured.trace().calls[0].graphs[0].graph
    captured.export(0, 0, {graph.outputs[0]: tmp_path / "y"})
    found = tensor_files.restore(tensor_files.read(tmp_path / "y"), graph.tensor(graph.outputs[0]), torch.device("cpu"))
    torch.testing.assert_close(found, model(*spec.inputs))


def test_a_view_of_one_image_whose_size_depends_on_values_is_traced():
    model = Around(lambda _, x: x[x[:, 0] > 0].view(1, -1, 2, 4).permute(0, 3, 1, 2).sum((2, 3)))
    captured = CapturedModel(Spec(model, (torch.randn(9, 8),)), Settings({"fullgraph": True}, 0, None))
    assert len(captured.trace().calls[0].graphs) == 1
