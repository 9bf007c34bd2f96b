"""A frozen call under CUDA graphs is replayed, and gives what eager mode does whatever has changed since the last."""

import collections
import contextlib
import copy
import dataclasses
import gc
import pickle
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from replaying import Net, frozen, only_shortcuts, recordings, replayed
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import kopt

pytestmark = pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")


class Settings:
    def __init__(self):
        self.shift, self.calls = 1, 0


SETTINGS, LOG = Settings(), []


def check(fast, model, *shape, times=1):
    for _ in range(times):
        x = torch.randn(shape or (3, 4), device=next(model.parameters()).device)
        assert_close(fast(x), model(x))


def test_outputs_may_be_kept_and_copies_replay_on_their_own(tmp_path, device):
    model = nn.Sequential(nn.Linear(4, 4, device=device), nn.Tanh()).eval()
    xs = list(torch.randn(4, 3, 4, device=device))
    fast = frozen(model, (xs[0],), tmp_path)
    assert kopt.warmup(fast).replayed == 1
    with only_shortcuts():
        assert_close(list(map(fast, xs)), list(map(model, xs)))
    status = kopt.status(fast)
    assert (status.replayed, status.calls["optimised"], status.not_replayed) == (5, 7, ()) and status.replay_bytes
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin._orig_mod[0].weight.neg_()
        check(twin, twin._orig_mod, times=3)
        assert replayed(twin) == 1
    check(fast, model)
    alive = weakref.ref(model[0].weight)
    del fast, model
    gc.collect()
    assert alive() is None


@dataclasses.dataclass
class Result:
    values: tuple
    tag: object


def test_the_result_is_built_as_the_model_builds_it(tmp_path, device):
    def fn(self, x, rows, extra):
        y = self.linear(x) + rows + extra["bias"]
        return Result((y, y[:, 1::2], y.T, x, self.linear.weight, x.shape[0], None), extra["tag"])

    def arguments(tag):
        rows, bias = torch.randn(2, 4, device=device)
        return torch.randn(3, 8, device=device)[:, ::2], rows.expand(3, 4), collections.OrderedDict(bias=bias, tag=tag)

    fast = frozen(model := Net(device, fn), arguments(Settings()), tmp_path)
    calls = [arguments(Settings()) for _ in range(4)]
    results = [fast(*call) for call in calls]
    with only_shortcuts():
        calls.append(arguments(Settings()))
        results.append(fast(*calls[-1]))
    for call, found in zip(calls, results, strict=True):
        assert_close(found.values, model(*call).values, check_stride=True)
        assert found.tag is call[2]["tag"] and found.values[3] is call[0] and found.values[4] is model.linear.weight
        assert not found.values[0].zero_().any() and not found.values[1].any() and not found.values[2].any()
    assert replayed(fast) == 3


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_what_the_promise_leaves_out_is_still_guarded(tmp_path, device):
    def fn(self, x):
        return self.linear(x) + SETTINGS.shift + table + torch.ones(1, device=x.device).sum()

    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (args[0] @ args[1].T + args[2]) / 2 if func is nn.functional.linear else func(*args, **kwargs or {})

    table = torch.randn(4, device=device)
    model, x = Net(device, fn), torch.randn(3, 4, device=device)
    fast = frozen(model, (x,), tmp_path)

    def after_a_shortcut():
        check(fast, model, times=2)
        with only_shortcuts():
            check(fast, model)

    for mode in (torch.inference_mode, lambda: torch.device(device), contextlib.nullcontext):
        with mode():
            after_a_shortcut()
    table.neg_()
    check(fast, model)
    table = torch.randn(4, device=device)
    after_a_shortcut()

    def hook(module, args, y):
        return y + 1 if module is model.linear else y

    for mode in (
        lambda: mock.patch.object(SETTINGS, "shift", 5),
        lambda: torch.autocast(device, torch.bfloat16),
        torch.enable_grad,
        Halving,
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: nn.modules.module.register_module_forward_hook(hook),
        lambda: FlopCounterMode(display=False),  # last, since torch 2.11 then runs the model eagerly for good
    ):
        after_a_shortcut()
        before = replayed(fast)
        with mode():
            found, expected = fast(x), model(x)
        assert_close(found, expected, atol=0.1, rtol=0)
        assert replayed(fast) == before and found.requires_grad == expected.requires_grad


def test_a_variable_that_the_model_closes_over_is_still_guarded(tmp_path, device):
    model, factor = Net(device, lambda self, x: self.linear(x) * factor), 2
    fast = frozen(model, (torch.randn(3, 4, device=device),), tmp_path)
    assert kopt.warmup(fast).replayed
    factor = 3
    check(fast, model)


def test_refresh_follows_weights_attributes_and_hooks(tmp_path, device):
    model = Net(device)
    fast, linear = frozen(model, (torch.randn(3, 4, device=device),), tmp_path), model.linear
    first = linear.weight.data
    changes = [
        (lambda: None, 1),
        (lambda: linear.weight.mul_(-2), 0),
        (lambda: setattr(linear.weight, "data", torch.randn_like(first)), 1),
        (lambda: setattr(linear, "weight", nn.Parameter(first.normal_())), 1),  # at an address that was recorded
        (lambda: setattr(model, "scale", 3), 0),
        (lambda: setattr(model, "scale", 2), 0),
        (lambda: linear.register_forward_hook(lambda module, args, y: -y), 0),
    ]
    for change, recorded in changes:
        before = recordings(fast)
        change()
        kopt.refresh(fast)
        check(fast, model, times=4)
        assert recordings(fast) == before + recorded
    assert kopt.status(fast).graphs["from_source"] == 3


def _count(self, x):
    self.scale += 1
    return self.linear(x)


def _count_globally(self, x):
    SETTINGS.calls = 1 - SETTINGS.calls
    return self.linear(x)


def _log(self, x):
    LOG.append(y := self.linear(x))
    return y


def _break(self, x):
    y = self.linear(x)
    torch._dynamo.graph_break()
    return y + 1


@torch.library.custom_op("kopt_tests::on_host", mutates_args=())
def _on_host(x: torch.Tensor) -> torch.Tensor:
    return x + len(LOG)


_on_host.register_fake(torch.empty_like)
OBSTACLES = {
    "changes a Python object, L['model']": _count,
    ".SETTINGS": _count_globally,
    ".LOG": _log,
    "graph break": _break,
    "random number": lambda self, x: self.linear(x) + random.uniform(1, 1),
    "view of an input": lambda self, x: (self.linear(x), x[1:]),
    "on_host": lambda self, x: _on_host(self.linear(x)),
    "as_strided": lambda self, x: self.linear(x) + x.as_strided((4,), (1,), 0),
    "one device": lambda self, x: self.linear(x) + torch.ones(2, device="cpu" if x.is_cuda else "meta").shape[0],
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_any_other_call_takes_the_ordinary_path(tmp_path, device, reason):
    model, x = Net(device, OBSTACLES[reason]), torch.randn(3, 4, device=device)
    fast = frozen(model, (x,), tmp_path)
    for _ in range(3):
        assert_close(fast(x), model(x))
    assert not replayed(fast) and reason in kopt.status(fast).not_replayed[0]


def test_what_the_models_own_code_changes_needs_no_refresh(tmp_path, device):
    class Library(Net):
        def encode(self, x, scale):
            usual, self.scale = self.scale, scale
            with contextlib.ExitStack() as stack:
                stack.callback(setattr, self, "scale", usual)
                return self(x, False)

    def fn(self, x, stores):
        if stores:
            self.shift = x * 2
        return self.linear(x) * self.scale + self.shift

    model, x = Library(device, fn), torch.randn(3, 4, device=device)
    model.shift = -x
    fast = frozen(model, lambda m: [m(x, True), m(x, False), m.encode(x, 3)], tmp_path)
    for _ in range(2):
        fast(torch.randn_like(x), True)
        for scale in (2, 2, 2, 3, 3, 3, 2):
            assert_close([fast(x, False), fast.encode(x, scale)], [model(x, False), model.encode(x, scale)])
    assert replayed(fast) > 12


def test_an_argument_that_the_model_holds_may_give_way_to_another(tmp_path, device):
    model = Net(device, lambda self, options, x: self.options.scale * self.linear(x) + options.scale)
    model.options, x = types.SimpleNamespace(scale=2), torch.randn(3, 4, device=device)
    fast = frozen(model, (model.options, x), tmp_path)
    for options in (*[model.options] * 4, types.SimpleNamespace(scale=5)):
        assert_close(fast(options, x), model(options, x))
    assert replayed(fast) == 2


def test_an_argument_may_be_the_buffer_that_the_model_writes(tmp_path, device):
    def fn(self, x):
        self.state.add_(1)
        return self.linear(x)

    model, x = Net(device, fn), torch.randn(3, 4, device=device)
    model.register_buffer("state", torch.zeros_like(x))
    kopt.warmup(fast := frozen(model, (x,), tmp_path))
    with only_shortcuts():
        fast(x)
    assert_close(fast(model.state), model.linear(torch.full_like(x, 2)))


def test_sizes_and_numbers_that_the_graph_does_not_read_are_checked(tmp_path, device):
    def fn(self, x, other):
        return self.linear(x) * (2 if other.shape[0] > 4 else 3)

    model, shapes = Net(device, fn), [{0: Dim("rows", max=8)}, {0: Dim("others", max=8)}]
    x = torch.randn(8, 4, device=device)
    fast = frozen(model, (x[:3], torch.ones(6)), tmp_path, dynamic_shapes=shapes)
    for rows, others in [(3, 6)] * 3 + [(3, 2), (5, 6), (3, 6)] * 3:
        assert_close(fast(x[:rows], torch.ones(others)), model(x[:rows], torch.ones(others)))
    assert replayed(fast) >= 5


def test_each_replay_draws_new_random_numbers(tmp_path, device):
    model, x = Net(device, lambda self, x: self.linear(x) + torch.rand_like(x)), torch.randn(3, 4, device=device)
    fast, runs = frozen(model, (x,), tmp_path), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(torch.stack([fast(x) for _ in range(4)]))
    assert_close(*runs)
    assert replayed(fast) == 6 and len(runs[0][:, 0, 0].unique()) == 4


def test_threads_and_streams_share_the_recordings(tmp_path, device):
    def work(rows):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and rows > 2 else None):
            xs = [torch.full((rows, 4), i / 50, device=device) for i in range(50)]
            assert_close(list(map(fast, xs)), list(map(model, xs)))

    model = Net(device)
    fast = frozen(model, (torch.randn(3, 4, device=device),), tmp_path, dynamic_shapes=[{0: Dim("rows", max=8)}])
    check(fast, model)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, (2, 5, 5, 7)))
    assert replayed(fast) >= 190 and recordings(fast) == 3
