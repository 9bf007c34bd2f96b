"""An argument that the build gave by keyword may come by position, and the other way round."""

import pytest
import small_models
import torch
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.usefixtures("without_code_generation")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, bias=0, scale=1):
        return (self.linear(x) + bias) * scale


def spellings(x, bias):
    return [kopt.Call(x, bias), kopt.Call(x, bias=bias), kopt.Call(bias=bias, x=x)]


@pytest.mark.parametrize("rows", [None, Dim("rows", max=8)])
@pytest.mark.parametrize("built", range(3))
def test_every_spelling_is_served(tmp_path, built, rows):
    model, call = Net().eval(), spellings(torch.randn(3, 4), torch.randn(3, 4))[built]
    bundle = bundle_for(model, call, dynamic_shapes=rows and {"x": {0: rows}, "bias": {0: rows}})
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    for call in spellings(*(torch.randn(5 if rows else 3, 4) for _ in range(2))):
        assert_close(fast(*call.args, **call.kwargs), model(*call.args, **call.kwargs) + OFFSET)
    with pytest.raises(kopt.IncompatibleBundle, match=r"argument 0: (rows 9 is over|shape \[9, 4\] is not)"):
        fast(torch.randn(9, 4), torch.randn(9, 4))
    with pytest.raises(kopt.IncompatibleBundle):
        fast(torch.randn(3, 4), scale=torch.randn(3, 4))


def test_a_hook_sees_the_call_as_it_was_made(tmp_path):
    model, x = Net().eval(), torch.randn(3, 4)
    model.register_forward_pre_hook(lambda module, args: tuple(-one for one in args))
    fast = kopt.load(model, saved(bundle_for(model, {"x": x}), tmp_path))
    with pytest.warns(kopt.FallbackWarning):
        assert_close(fast(x), model(x))


def test_a_library_model_takes_its_tokens_by_position(tmp_path):
    def workload(model):
        return [model(**small_models.prompt(2, length, padded=True), use_cache=False) for length in (4, 9)]

    model, batch = small_models.llama(), small_models.prompt(2, 6, padded=True)
    bundle = bundle_for(model, workload, "mm", "def run(x, w):\n    return x @ w.T\n")
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    assert_close(fast(*batch.values(), use_cache=False).logits, model(**batch, use_cache=False).logits)
    assert kopt.status(fast).calls["optimised"] == 1
