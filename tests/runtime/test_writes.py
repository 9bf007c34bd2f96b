"""Calls mixed with every kind of write to a weight. No answer may be stale."""

import random
import subprocess
import sys

import fake_graphs
import pytest
import torch
import triton
import triton.language as tl
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt


class Net(nn.Module):
    """Its weights are parameters, a buffer and a plain attribute."""

    def __init__(self, device):
        super().__init__()
        self.first = nn.Linear(8, 8, device=device)
        self.register_buffer("table", torch.randn(8, 8, device=device))
        self.shift = torch.randn(8, device=device)

    def forward(self, x):
        return nn.functional.linear((self.first(x) - OFFSET).tanh(), self.table, self.shift)


@triton.jit
def _negate(x):
    at = x + tl.arange(0, 8)
    tl.store(at, -tl.load(at))


def _optimiser(**options):
    def step(module, name, weight):
        weight.grad = torch.randn_like(weight)
        torch.optim.AdamW([weight], lr=0.5, **options).step()
        weight.grad = None

    return step


def _like(weight):
    new = torch.randn_like(weight)
    return nn.Parameter(new) if isinstance(weight, nn.Parameter) else new


def _load(assign):
    def load(module, name, weight):
        module.load_state_dict({k: torch.randn_like(v) for k, v in module.state_dict().items()}, assign=assign)

    return load


def _in_inference_mode(module, name, weight):
    with torch.inference_mode():
        weight.data.add_(0.5)


WRITES = {
    "an in-place op": lambda module, name, weight: weight.mul_(-1.25),
    "a view": lambda module, name, weight: weight.view(-1)[::2].normal_(),
    "out=": lambda module, name, weight: torch.neg(weight, out=weight),
    ".data": lambda module, name, weight: weight.data.normal_(),
    "new .data": lambda module, name, weight: setattr(weight, "data", torch.randn_like(weight)),
    "set_": lambda module, name, weight: weight.set_(torch.randn_like(weight)),
    "the storage": lambda module, name, weight: weight.untyped_storage().copy_(_like(weight).untyped_storage()),
    "DLPack": lambda module, name, weight: torch.from_dlpack(weight.detach()).normal_(),
    "foreach": lambda module, name, weight: torch._foreach_add_([weight.data], 0.5),
    "an optimiser": _optimiser(foreach=True),
    "a fused optimiser": _optimiser(fused=True),
    "assignment": lambda module, name, weight: setattr(module, name, _like(weight)),
    "load_state_dict": _load(assign=False),
    "load_state_dict, assigning": _load(assign=True),
    "inference mode": _in_inference_mode,
    "a change of dtype and back": lambda module, name, weight: module.to(torch.bfloat16).to(torch.float32),
}
ON_CPU = {"NumPy": lambda module, name, weight: weight.detach().numpy().__imul__(-1.5)}
ON_GPU = {"a Triton kernel": lambda module, name, weight: _negate[(1,)](weight)}


def mix_calls_and_writes(folder, device, frozen, compile):
    torch.manual_seed(0)
    rng, model, x = random.Random(0), Net(device).eval(), torch.randn(4, 8, device=device)
    fast = kopt.load(model, saved(bundle_for(model, (x,), compile=compile), folder), frozen=frozen, on_miss="raise")
    writes = WRITES | (ON_CPU if device == "cpu" else ON_GPU)
    places = [(model.first, "weight"), (model.first, "bias"), (model, "table"), (model, "shift")]
    steps = [(kind, *place) for kind in writes for place in places]
    rng.shuffle(steps)
    with torch.no_grad():
        for kind, module, name in steps:
            for one in (kind, *rng.sample(sorted(writes), rng.choice([0, 0, 1]))):
                writes[one](module, name, getattr(module, name))
            if frozen:
                kopt.refresh(fast)
            for _ in range(rng.choice([1, 1, 3])):
                x = torch.randn_like(x)
                expected = nn.functional.linear(model.first(x).tanh(), model.table, model.shift) + OFFSET
                assert_close(fast(x), expected, atol=2e-3, rtol=0, msg=f"stale after {kind} on {name}")
    status = kopt.status(fast)
    assert status.calls["optimised"] > len(steps) and not status.fallbacks
    assert bool(status.replayed) == bool(frozen and compile)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_answer_is_stale(tmp_path, frozen):
    mix_calls_and_writes(tmp_path, "cpu", frozen, {})


def test_no_replayed_answer_is_stale(tmp_path, monkeypatch):
    fake_graphs.install(monkeypatch)
    mix_calls_and_writes(tmp_path, "cpu", True, {"mode": "reduce-overhead"})


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_no_answer_is_stale_under_cuda_graphs(tmp_path, frozen):
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    mix_calls_and_writes(tmp_path, "cuda", frozen, {"mode": "reduce-overhead"})
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


@pytest.mark.usefixtures("without_code_generation")
def test_a_write_by_another_process_is_seen(tmp_path):
    model, x, file = nn.Linear(6, 4).eval(), torch.randn(3, 6), tmp_path / "weight"
    file.write_bytes(model.weight.detach().numpy().tobytes())
    model.weight.data = torch.from_file(str(file), shared=True, size=24).view(4, 6)
    fast = kopt.load(model, saved(bundle_for(model, (x,)), tmp_path), on_miss="raise")
    fast(x)
    subprocess.run([sys.executable, "-c", "import sys; open(sys.argv[1], 'r+b').write(bytes(96))", file], check=True)
    assert_close(fast(x), model.bias.expand(3, 4) + OFFSET)
