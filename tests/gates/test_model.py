import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from model_gates import gate_of
from stand_ins import rand, randn, split_matmul, tf32
from torch import nn

from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.errors import InternalError, SpecError
from kopt.gates import model as model_gate
from kopt.gates.numerics.float64_model import Float64Model
from kopt.runtime.ranges import CallRange
from kopt.spec import Call

pytestmark = pytest.mark.usefixtures("no_gradients")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict
    nothing: None = None


class Broken(nn.Module):
    """Two graphs, with a view and an in-place write between them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 32)

    def forward(self, x, *, scale=1.0, linear=F.linear):
        hidden = between(linear(x, self.first.weight, self.first.bias).tanh())
        logits = self.second(hidden) * scale
        return Result(logits, {"best": logits.argmax(-1), "rows": len(x), "name": "broken"})


@torch.compiler.disable
def between(hidden):
    hidden[0, 0] = 0.5
    return hidden.t().t()


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(8, 16))
        self.steps = 0

    def forward(self, x, position):
        self.steps += 1
        self.cache[position] += self.linear(x)
        x.mul_(2)
        return self.cache.sum(0)


def test_the_reference_stays_in_float64_across_graph_breaks():
    model, x = Broken(), randn(16, 64)
    wide = Float64Model(model)
    logits = wide.run(x).logits
    assert logits.dtype == torch.float32
    expected = copy.deepcopy(model).double()(x.double()).logits
    torch.testing.assert_close(wide.twin(logits), expected, rtol=1e-13, atol=1e-13)


def test_views_cross_a_graph_break_at_their_offsets():
    def model(x):
        tail, (left, right) = x[2:], (x / 3).chunk(2, 1)
        torch._dynamo.graph_break()
        return tail.sum() + left * right

    wide, x = Float64Model(model), randn(4, 8)
    torch.testing.assert_close(wide.twin(wide.run(x)), model(x.double()), rtol=1e-13, atol=1e-13)


def test_the_reference_ignores_autocast():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)), randn(4, 32)
    wide = Float64Model(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = wide.run(x)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(wide.twin(output), copy.deepcopy(model).double()(x.double()), rtol=1e-13, atol=1e-13)


def test_nested_outputs_pass_if_accurate_and_fail_by_name():
    model, x = Broken(), rand(16, 64)
    gate = gate_of(model, Call(x, scale=2.0))
    good = gate.judge(lambda x, scale: model(x, scale=scale, linear=lambda x, w, b: split_matmul(x, w.T) + b))
    assert (good.gate, good.status, good.blind, len(good.draws)) == ("model", "passed", False, 4)
    bad = gate.judge(lambda x, scale: model(x, scale=scale, linear=lambda x, w, b: F.linear(tf32(x), tf32(w), b)))
    assert bad.status == "failed" and "`output.logits`" in bad.detail
    other = gate.judge(lambda x, scale: dataclasses.replace(model(x, scale=scale), nothing="something"))
    assert "`output.nothing` is 'something', and the model's is None" in other.detail

    answer = model(x, scale=2.0)
    assert gate.judge(lambda x, scale: answer).draws[-1].name == "fresh inputs 1"
    assert gate.check_output(answer) is None
    assert "output.logits" in gate.check_output(model(x, scale=2.001))


def test_written_state_is_judged_and_then_restored():
    model, x, position = Cached(), randn(2, 16), torch.tensor([1, 5])
    before, state = x.clone(), torch.get_rng_state()
    gate = gate_of(model, Call(x, position))
    assert gate.judge(model).status == "passed"

    def after(change):
        return lambda x, position: (model(x, position), change(x))[0]

    assert "`model.cache`" in gate.judge(after(lambda x: model.cache.mul_(1.001))).detail
    assert "`argument 0`" in gate.judge(after(lambda x: x.div_(2))).detail
    assert "`model.linear.bias` was written" in gate.judge(after(lambda x: model.linear.bias.add_(1))).detail
    assert torch.equal(x, before) and not model.cache.any() and model.steps == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert gate.check_output(model(x, position)) is None and torch.equal(x, before)


def test_outputs_are_copied_before_the_next_call_overwrites_them():
    memory = torch.empty(8, 64)
    gate = gate_of(torch.sin, Call(randn(8, 64)), baseline=lambda x: torch.sin(x, out=memory))
    assert gate.check_output(memory.fill_(1)) is not None
    assert gate.judge(lambda x: torch.cos(x, out=memory)).status == "failed"


def test_every_run_gets_the_same_random_numbers():
    def noisy(x):
        return x.exp() + torch.rand(x.shape)

    gate = gate_of(noisy, Call(randn(8, 64)))
    result = gate.judge(noisy)
    assert (result.status, result.blind) == ("passed", False)
    assert gate.judge(lambda x: noisy(x) * 1.0001).status == "failed"


def test_integer_inputs_change_only_through_draw():
    model, ids = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 8)), torch.arange(12)
    answer = model(ids)
    assert len(gate_of(model, Call(ids)).judge(lambda ids: answer).draws) == 1
    gate = gate_of(model, Call(ids), draw=lambda: Call(torch.tensor(random.sample(range(50), 12))))
    assert gate.judge(lambda ids: answer).status == "failed"
    assert [draw.passed for draw in gate.judge(model).draws] == [True] * 4


def test_a_draw_of_another_shape_is_refused():
    with pytest.raises(SpecError, match="`draw` returned"):
        gate_of(torch.sin, Call(randn(8)), draw=lambda: Call(randn(9)))


def test_fresh_inputs_keep_strides_masks_and_what_all_rows_obey():
    seen = []

    def model(p, mask):
        return (p.log() * mask).sum(1)

    p, mask = randn(16, 32).softmax(0).T, (randn(32, 16) > 0).float()
    assert gate_of(model, Call(p, mask)).judge(lambda *args: seen.append(args) or model(*args)).status == "passed"
    assert len(seen) == 4
    for fresh, same in seen[1:]:
        assert same is mask and fresh.stride() == p.stride() and not torch.equal(fresh, p)
        torch.testing.assert_close(fresh.sum(1), torch.ones(32))


def test_a_costly_model_is_checked_in_slices(monkeypatch):
    monkeypatch.setattr(model_gate, "_RUN_SECONDS", 1e-5)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    gate = gate_of(model, Call(randn(64, 64)))
    result = gate.judge(model)
    assert (result.status, result.sliced) == ("passed", True)
    assert gate.judge(lambda x: model(x) * torch.tensor([1.0] * 63 + [1.001])[:, None]).status == "failed"


@pytest.mark.parametrize(("odd", "error"), [("float64", InternalError), ("model", SpecError)])
def test_a_run_of_another_form_is_blamed_on_its_maker(odd, error):
    forms = {"model": tuple, "float64": tuple}
    gate = gate_of(lambda x: forms["model"]([x.sin()]), Call(rand(4, 4)))
    gate._versions.float64.run = lambda x: forms["float64"]([x.sin()])
    forms["float64"] = forms[odd] = lambda _: ()
    with pytest.raises(error, match="in form"):
        gate._runs.exact(gate._runs.inputs)


def test_one_float64_trace_serves_a_range_with_the_strides_of_each_size():
    def model(x):
        y = F.scaled_dot_product_attention(*[x.view(1, -1, 2, 4).transpose(1, 2)] * 3)
        return y.as_strided((len(x), 2), (8, 1)) / len(x)

    pattern = (Argument("0", TensorType(("n", 8), (8, 1), "float32", "cpu")),)
    ranged = Float64Model(model, sizes=CallRange(pattern, (Bound("n", 2, 9),)))
    ranged.run(randn(3, 8))
    for x in (randn(5, 8), randn(9, 8)):
        with torch.compiler.set_stance("fail_on_recompile"):
            found = ranged.twin(ranged.run(x))
        fixed = Float64Model(model)
        assert found.dtype == torch.float64 and found.equal(fixed.twin(fixed.run(x)))
