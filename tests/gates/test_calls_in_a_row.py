"""Gate 3 on a model with state. Plain callables stand in for a loaded model that is frozen, or live."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from model_gates import gate_of
from stand_ins import randn
from stitching import bundle_for
from torch import nn

from kopt._torch.serving import inductor
from kopt._torch.serving.interpreter import interpreting
from kopt.capture.dispatch_mode import EagerDispatchMode
from kopt.capture.index_checks import IndexChecker
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.capture.writes import preserved
from kopt.gates import model as model_gate
from kopt.pipeline.device.model_gates import ModelGates
from kopt.runtime import snapshot
from kopt.spec import Call, Spec

pytestmark = pytest.mark.usefixtures("no_gradients")

TRANSPOSED = "def prepare(w):\n    return w.T.contiguous()\n\n\ndef run(x, w):\n    return x @ w\n"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WRITES = {
    "data": lambda memory, x: memory.data[: len(x)].copy_(x),
    "drift": lambda memory, x: memory.data[: len(x)].lerp_(x, 2e-8),
    "in place": lambda memory, x: memory[: len(x)].copy_(x),
    "numpy": lambda memory, x: memory.detach().numpy().__setitem__(slice(len(x)), x.numpy()),
}
INDEXING = {
    "index_copy": lambda cache, at: cache.index_copy_(0, at, torch.ones_like(cache[:1])),
    "index_put": lambda cache, at: cache.__setitem__((slice(None), at), 1.0),
    "index": lambda cache, at: cache[torch.ones(4, dtype=torch.bool), at],
    "negative index": lambda cache, at: cache[-1 - at],
    "scatter": lambda cache, at: cache.scatter_(1, at[None], 1.0),
    "gather": lambda cache, at: cache.gather(-1, at[None]),
    "embedding": lambda cache, at: nn.functional.embedding(at, cache),
}


def calls_in_a_row(model, call, baseline=None):
    result = gate_of(model, call, baseline=baseline).judge(model)
    assert result.detail == ""
    return next((int(draw.name.split()[0]) for draw in result.draws if draw.name.endswith("calls in a row")), 1)


class Remembering(nn.Module):
    """Writes a weight of its own outside the graph, from the call `start` on."""

    def __init__(self, write="data", start=1, kind=nn.Buffer):
        super().__init__()
        self.memory, self.write, self.start, self.calls = kind(randn(24, 16)), write, start, 0

    @torch.compiler.disable
    def remember(self, x):
        self.calls += 1
        if self.calls >= self.start:
            WRITES[self.write](self.memory, x)

    def forward(self, x, sums=None):
        y = (x @ self.memory.T).sum(-1) if sums is None else x @ sums
        self.remember(x)
        return y

    def frozen(self):
        return functools.partial(self, sums=self.memory.sum(0))

    def live(self, x):
        return self(x, self.memory.sum(0))


class Decoder(nn.Module):
    """A static cache of eight places, `used` of which are taken."""

    def __init__(self, used):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.cache, self.position = nn.Buffer(torch.zeros(8, 16)), nn.Buffer(torch.tensor([used]))

    def forward(self, x):
        self.cache.index_copy_(0, self.position, self.linear(x))
        self.position.add_(1)
        return self.cache.sum(0)


class Indices(EagerDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def call(self, op, args, kwargs):
        if op is torch.ops.aten.index_copy_.default:
            self.seen += args[2].tolist()
        return op(*args, **kwargs)


@triton.jit
def put(cache, at):
    tl.store(cache + tl.load(at), 1.0)


@pytest.mark.parametrize(
    ("write", "start", "kind", "room"),
    [
        ("data", 1, nn.Buffer, 2**28),
        ("data", 2, nn.Parameter, 2**28),
        ("numpy", 3, nn.Parameter, 2**28),
        ("numpy", 2, nn.Buffer, 600),
        ("in place", 3, nn.Parameter, 600),
    ],
)
def test_stale_weights_fail_by_name_and_fresh_ones_pass(write, start, kind, room, monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_BYTES", room)
    model, x = Remembering(write, start, kind), randn(8, 16)
    with preserved(model, Call(x)):
        gate = gate_of(model, Call(x))
        stale, fresh = gate.judge(model.frozen()), gate.judge(model.live)
    assert (stale.status, stale.draws[-1].name) == ("failed", "4 calls in a row")
    assert f"`output of call {start + 1}`" in stale.detail
    assert "writes `model.memory`" in stale.detail and "build without --frozen" in stale.detail
    assert (fresh.status, fresh.blind, len(fresh.draws)) == ("passed", False, 6)
    assert torch.equal(model.memory, randn(24, 16)) and model.calls == 0


@pytest.mark.parametrize(("drawn", "failure"), [(False, "moved weights"), (True, "`output of call 3`")])
def test_a_write_is_found_though_the_example_leaves_the_same_values(drawn, failure):
    """Mixing the example's rows keeps their sum, too."""
    model, x = Remembering("numpy", kind=nn.Parameter), randn(8, 16)
    model(x)
    before, gate = model.memory.clone(), gate_of(model, Call(x), (lambda: Call(torch.randn(8, 16))) if drawn else None)
    assert failure in gate.judge(model.frozen()).detail
    assert gate.judge(model.live).status == "passed" and torch.equal(model.memory, before)


def test_a_weight_that_drifts_too_slowly_to_show_is_moved():
    model = Remembering("drift")
    gate = gate_of(model, Call(randn(8, 16)))
    stale = gate.judge(model.frozen())
    assert stale.draws[-1].name == "moved weights" and "writes `model.memory`" in stale.detail
    assert gate.judge(model.live).status == "passed" and torch.equal(model.memory, randn(24, 16))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("used", "calls"), [(0, 4), (6, 2), (7, 1)])
def test_the_calls_end_before_a_cache_overruns(used, calls, device):
    model, call = Decoder(used).to(device), Call(randn(1, 16).to(device))
    with Indices() as indices:
        gate_of(model, call)
    assert max(indices.seen) == used + calls - 1
    assert (calls_in_a_row(model, call), model.position.item()) == (calls, used)


def test_a_fault_in_a_later_call_blames_no_weight_if_the_graph_writes_the_state():
    model = Decoder(0)
    result = gate_of(model, Call(randn(1, 16))).judge(lambda x: model(x if model.position < 2 else 1.001 * x))
    assert "`output of call 3`" in result.detail and "frozen" not in result.detail


def test_state_in_an_argument_is_carried_and_judged():
    def model(x, total):
        return total.add_(x) * 2

    gate = gate_of(model, Call(randn(8, 16), torch.zeros(8, 16)))
    assert gate.judge(model).status == "passed"
    assert gate.judge(lambda x, total: total.copy_(x) * 2).draws[-1].name == "4 calls in a row"


def test_the_calls_end_where_the_model_or_torch_compile_raises_or_an_argument_grows():
    model = Remembering()

    def twice_at_most(x):
        assert model.calls < 2
        return model(x)

    def growing(x, cache):
        cache[0] = torch.cat([cache[0], x])
        return cache[0].sum(0)

    x = randn(8, 16)
    assert calls_in_a_row(twice_at_most, Call(x)) == 2
    assert calls_in_a_row(model, Call(x), baseline=twice_at_most) == 2
    assert calls_in_a_row(growing, Call(x, [x.clone()])) == 1


def test_a_call_with_other_graphs_is_left_out_and_what_it_writes_is_still_moved():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory, self.calls = nn.Buffer(torch.zeros(8, 16)), 0

        def forward(self, x, sums=None):
            y = x @ (self.memory.sum(0) if sums is None else sums)
            if self.calls:
                self.memory[self.calls] = x[0]
            self.calls += 1
            return y

    model, call = Late(), Call(randn(8, 16))
    assert calls_in_a_row(model, call) == 1
    assert "writes `model.memory`" in gate_of(model, call).judge(lambda x: model(x, torch.zeros(16))).detail


@pytest.mark.parametrize("frozen", [True, False])
def test_through_the_real_load_such_a_model_passes_only_live(frozen, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    model, inputs = Remembering().eval(), (randn(8, 16),)
    bundle = bundle_for(model, inputs, "mm", TRANSPOSED, frozen=frozen)
    result = ModelGates(CapturedModel(Spec(model, inputs), Settings({}, 0, None, frozen=frozen)), 0).accuracy(bundle)
    assert (result.status, "build without --frozen" in result.detail) == ("failed" if frozen else "passed", frozen)


def test_a_model_without_state_takes_no_more_draws():
    model, runs = nn.Linear(16, 8), []
    result = gate_of(model, Call(randn(8, 16))).judge(lambda x: runs.append(x) or model(x))
    assert (result.status, len(result.draws), len(runs)) == ("passed", 4, 4)


def test_calls_in_a_row_are_sliced_where_one_call_is(monkeypatch):
    monkeypatch.setattr(model_gate, "_RUN_SECONDS", 1e-5)

    def model(x, total):
        return total.add_(x).sin()

    gate = gate_of(model, Call(randn(64, 64), torch.zeros(64, 64)))
    assert gate.judge(model).status == "passed" and gate._sequence_judge.slicing
    assert gate.judge(lambda x, total: total.copy_(x).sin()).draws[-1].name == "4 calls in a row"


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_is_refused_from_the_first_that_is_out_of_bounds(name):
    checker = IndexChecker()
    checker.past_first_call = True
    with checker.checking():
        INDEXING[name](torch.zeros(4, 4), torch.tensor([3]))
        with pytest.raises(IndexError, match="might index out of bounds"):
            INDEXING[name](torch.zeros(4, 4), torch.tensor([4]))


@pytest.mark.parametrize("op", [lambda cache, at: put[(1,)](cache, at), torch.take])
def test_an_op_whose_bounds_are_unknown_gets_only_the_integers_of_the_first_call(op):
    checker = IndexChecker()
    with interpreting(), checker.checking():
        op(torch.zeros(4), torch.tensor([1]))
        checker.past_first_call = True
        op(torch.ones(4), torch.tensor([1]))
        with pytest.raises(IndexError, match="might index out of bounds"):
            op(torch.zeros(4), torch.tensor([2]))
