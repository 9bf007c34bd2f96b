import copy
import threading
import warnings

import pytest
import torch
from msgspec import structs
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.usefixtures("without_code_generation")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), nn.Dropout()).eval()


@pytest.fixture
def x():
    return torch.randn(3, 6)


@pytest.fixture
def path(model, x, tmp_path):
    return saved(bundle_for(model, (x,)), tmp_path)


def test_a_covered_call_runs_the_replacement_and_leaves_the_model_alone(model, x, path):
    before = model(x)
    fast = kopt.load(model, path)
    assert_close(fast(x), before + OFFSET)
    assert torch.equal(model(x), before)
    status = kopt.status(fast)
    assert (status.applied, status.fallbacks) == (("r0",), ())
    assert status.calls == {"optimised": 1, "compiled": 0, "eager": 0}
    assert status.sha256 == kopt.inspect(path).sha256


@pytest.mark.parametrize(("on_miss", "route"), [("compile", "compiled"), ("eager", "eager")])
def test_other_shapes_and_strides_fall_back_with_one_warning(model, x, path, on_miss, route):
    fast = kopt.load(model, path, on_miss=on_miss)
    others = [torch.randn(6, 3).T, torch.randn(1, 6).expand(3, 6), *(torch.randn(n, 6) for n in (0, 1, *range(4, 24)))]
    with pytest.warns(kopt.FallbackWarning, match="argument 0: strides") as caught:
        for other in others:
            assert_close(fast(other), model(other))
    assert len(caught) == 1
    assert_close(fast(x), model(x) + OFFSET)
    assert kopt.status(fast).calls == {"compiled": 0, "eager": 0, "optimised": 1} | {route: len(others)}


def test_a_miss_can_raise(model, x, path):
    fast = kopt.load(model, path, on_miss="raise")
    with pytest.raises(kopt.IncompatibleBundle, match=r"argument 0: shape \[5, 6\] is not the bundle's \[3, 6\]"):
        fast(torch.randn(5, 6))
    model.train()
    with pytest.raises(kopt.IncompatibleBundle, match="in train mode"):
        fast(x)


@pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")
def test_strict_fails_the_warmup_and_not_live_traffic(model, x, path):
    fast, other = kopt.load(model, path, strict=True), torch.randn(5, 6)
    assert kopt.warmup(fast, (x,)).applied == ("r0",)
    assert_close(fast(other), model(other))
    with pytest.raises(kopt.IncompatibleBundle):
        kopt.warmup(fast, (other,))


def test_gradients_come_from_the_fallback(model, x, path):
    fast = kopt.load(model, path)
    with torch.enable_grad(), pytest.warns(kopt.FallbackWarning, match="Gradients are on"):
        fast(x).sum().backward()
    assert_close(model[0].bias.grad, torch.full((4,), 3.0))


@pytest.mark.filterwarnings("ignore")
def test_a_backward_hook_costs_nothing_until_gradients_are_on(model, x, path):
    fast, seen = kopt.load(model, path), []
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            fast(x)
    model[0].register_full_backward_hook(lambda *_: seen.append(1))
    fast(x)
    assert kopt.status(fast).graphs["from_source"] == 2
    with torch.enable_grad():
        fast(x).sum().backward()
    assert seen


def test_inference_mode_is_covered(model, x, path):
    with torch.inference_mode():
        made_inside = copy.deepcopy(model)
        assert_close(kopt.load(made_inside, path)(x.clone()), model(x) + OFFSET)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        x = self.linear(x) - OFFSET
        torch._dynamo.graph_break()
        return x.tanh()


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, *, scale=None, shift=None):
        self.calls.add_(1)
        for block in self.blocks:
            x = block(x)
        return {"y": x * scale, "shift": shift}


@pytest.mark.parametrize("frozen", [False, True])
def test_layers_that_share_a_graph_each_get_their_own_weights(x, tmp_path, frozen):
    scale = torch.tensor(2.0)
    path = saved(bundle_for(Broken().eval(), kopt.Call(x, scale=scale, shift=None)), tmp_path)
    for _ in range(10):  # more instances than Dynamo compiles one function for
        model = Broken().eval()
        fast, expected = kopt.load(model, path, on_miss="raise", frozen=frozen), x
        for block in model.blocks:
            expected = block.linear(expected).tanh()
        assert_close(fast(x, shift=None, scale=scale), {"y": expected * 2, "shift": None}, atol=1e-4, rtol=0)
        assert (model.calls, kopt.status(fast).calls["optimised"]) == (1, 1)


def test_two_bundles_and_two_threads_keep_apart(model, x, path, tmp_path):
    other = saved(bundle_for(model, (x,), source=MARKED_LINEAR.replace("bias +", "bias -")), tmp_path, "other.kopt")
    fasts, results = [kopt.load(model, path), kopt.load(model, other)] * 2, {}

    def call(i):
        with torch.no_grad():
            results[i] = fasts[i](x)

    threads = [threading.Thread(target=call, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {i: model(x) + OFFSET * (-1) ** i for i in range(4)})


def test_a_call_waits_while_another_thread_traces_where_torch_would_refuse_it(model, x, path, monkeypatch):
    tracing, refused = threading.Event(), threading.Event()

    def traced_anywhere():  # as in torch 2.11
        found = tracing.is_set()
        refused.set()
        return found

    def compile_another():
        with torch._dynamo.convert_frame.compile_lock:
            tracing.set()
            refused.wait(60)
            tracing.clear()

    monkeypatch.setattr(torch.fx._symbolic_trace, "is_fx_symbolic_tracing", traced_anywhere)
    fast = kopt.load(model, path)
    expected = fast(x)
    refused.clear()
    threading.Thread(target=compile_another).start()
    tracing.wait()
    assert_close(fast(x), expected)
    tracing.set()  # and no compilation does it
    with pytest.raises(RuntimeError, match="symbolically trace"):
        fast(x)


def test_autocast_is_part_of_the_graph(model, x, path, tmp_path):
    def autocast():
        return torch.autocast("cpu", torch.bfloat16)

    source = "import torch\ndef run(x, bias, weight):\n    return torch.full((3, 4), 7, dtype=x.dtype)"
    cast = saved(bundle_for(model, (x,), source=source, context=autocast), tmp_path, "cast.kopt")
    with autocast():
        assert_close(kopt.load(model, cast)(x), torch.full((3, 4), 7, dtype=torch.bfloat16))
        with pytest.warns(kopt.FallbackWarning, match="autocast"):
            assert_close(kopt.load(model, path)(x), model(x))


def test_another_environment_falls_back_or_raises(model, x, path, tmp_path):
    bundle = bundle_for(model, (x,))
    old = structs.replace(bundle.evidence[0].environment, torch="2.1.0")
    elsewhere = structs.replace(bundle, evidence=(structs.replace(bundle.evidence[0], environment=old),))
    other = saved(elsewhere, tmp_path, "other.kopt")
    with pytest.warns(kopt.FallbackWarning, match=r"2\.1.*--stamp"):
        fast = kopt.load(model, other)
    assert_close(fast(x), model(x))
    with pytest.raises(kopt.IncompatibleBundle, match=r"2\.1"):
        kopt.load(model, other, strict=True)
    assert_close(kopt.load(model, [other, path], strict=True)(x), model(x) + OFFSET)


def test_exclude_and_disable_give_plain_compile_quietly(model, x, path, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error", kopt.FallbackWarning)
        assert_close(kopt.load(model, path, exclude=["r0"])(x), model(x))
        assert_close(kopt.load(model, "absent.kopt", disable=True)(x), model(x))
        with pytest.raises(kopt.UsageError, match="r9"):
            kopt.load(model, path, exclude=["r9"])
        monkeypatch.setenv("KOPT_DISABLE", "1")
        assert kopt.warmup(kopt.load(model, "absent.kopt"), (x,)).calls["compiled"] == 1


def test_load_applies_the_allow_list_and_the_digest(model, x, path, tmp_path):
    hostile = saved(bundle_for(model, (x,), source="import os\ndef run(x):\n    return x"), tmp_path, "os.kopt")
    with pytest.raises(kopt.BundleError, match="not allowed"):
        kopt.load(model, hostile)
    with pytest.raises(kopt.BundleError):
        kopt.load(model, path, sha256="0" * 64)


def test_the_result_passes_for_the_model(model, x, path):
    fast = kopt.load(model, path)
    fast.note = "set through the wrapper"
    assert model.note == fast.note
    assert list(fast.parameters()) == list(model.parameters())
    assert list(fast.state_dict()) == list(torch.compile(model).state_dict())
    assert fast.train() is fast and model.training
