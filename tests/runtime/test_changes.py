"""What changes after `load` without Dynamo seeing it."""

import copy

import pytest
import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt
from kopt.graph.environment import unguarded_flags
from kopt.graph.ir import Node, Tensor
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.prepared import WeightStore

X = torch.linspace(-1, 1, 18).view(3, 6)

pytestmark = pytest.mark.usefixtures("without_code_generation")


def test_a_precision_flag_that_changes_falls_back_until_it_changes_back(tmp_path):
    model = nn.Linear(6, 4).eval()
    fast = kopt.load(model, saved(bundle_for(model, (X,)), tmp_path))
    assert_close(fast(X), model(X) + OFFSET)
    flags = torch.backends.mkldnn.conv
    before, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        with pytest.warns(kopt.FallbackWarning, match="conv is bf16 here and ieee"):
            assert_close(fast(X), model(X))
    finally:
        flags.fp32_precision = before
    assert_close(fast(X), model(X) + OFFSET)


def test_on_a_gpu_only_replaced_ops_that_obey_a_flag_pay_for_its_guard():
    def replaced(name, dtype):
        return [Node(f"aten.{name}.default", "compute", Tensor((1,), (1,), dtype, "cuda"))]

    assert unguarded_flags(replaced("addmm", "float32")) is None
    assert unguarded_flags(replaced("addmm", "float16"))() == [False]
    read = unguarded_flags(replaced("convolution", "float32"))
    before = read()
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert read() != before


def test_weights_loaded_into_parameters_made_in_inference_mode_are_seen(tmp_path):
    normal = nn.Sequential(nn.Linear(6, 4)).eval()
    path = saved(bundle_for(normal, (X,)), tmp_path)
    with torch.inference_mode():
        model = copy.deepcopy(normal)
        fast = kopt.load(model, path)
        for part in (model, model[0]):
            fast(X)
            part.load_state_dict({name: torch.randn_like(value) for name, value in part.state_dict().items()})
            assert_close(fast(X), model(X) + OFFSET)


class Memory(nn.Module):
    """Reads a buffer that other code writes, as a decoder reads its encoder's keys."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(4, 6))
        self.register_buffer("bias", torch.randn(4))

    def forward(self, x):
        return nn.functional.linear(x, self.keys, self.bias)


def test_writes_to_a_buffer_made_in_inference_mode_are_seen(tmp_path):
    path = saved(bundle_for(Memory().eval(), (X,)), tmp_path)
    with torch.inference_mode():
        model = Memory().eval()
        fast = kopt.load(model, path)
        for _ in range(3):
            assert_close(fast(X), model(X) + OFFSET)
            model.keys.normal_()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sparse_buffer_does_not_stop_serving(tmp_path, frozen):
    model = Memory().eval()
    model.register_buffer("edges", torch.eye(3).to_sparse())
    assert_close(kopt.load(model, saved(bundle_for(model, (X,)), tmp_path), frozen=frozen)(X), model(X) + OFFSET)


class Scaled(nn.Linear):
    def forward(self, x):
        scale = x.max().item()
        return nn.functional.linear(x * scale, self.weight, self.bias)


@pytest.mark.filterwarnings("ignore::kopt.FallbackWarning")
def test_a_call_that_keeps_bringing_new_graphs_goes_to_torch_compile(tmp_path):
    model = Scaled(6, 4).eval()
    fast = kopt.load(model, saved(bundle_for(model, (X,)), tmp_path))
    for n in range(2, 14):
        assert_close(fast(X * n), model(X * n))
    first, last = kopt.status(fast).fallbacks
    assert "not among the bundle's" in first and "new graphs 8 times, so the bundle no longer serves" in last


def test_replacements_for_several_shapes_share_what_they_prepare():
    other_run = MARKED_LINEAR.replace("torch.addmm(bias, x, weight)", "x @ weight + bias")
    other_prepare = MARKED_LINEAR.replace("bias +", "bias -")
    store, weights = WeightStore(frozen=True), [torch.ones(4, 3), torch.ones(4)]
    first, same, different = (
        store.get(LoadedReplacement(text), weights) for text in (MARKED_LINEAR, other_run, other_prepare)
    )
    assert first is same and first is not different
    assert store.get(LoadedReplacement(MARKED_LINEAR), [weights[0].view(3, 4), weights[1]])[0].shape == (4, 3)
