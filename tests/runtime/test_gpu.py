from pathlib import Path

import pytest
import torch
from stitching import OFFSET, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.gpu
SOFTMAX = (Path(__file__).parents[2] / "benchmarks/replacements/softmax.py").read_text()


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.no_grad():
        yield


def test_cuda_graphs_replay_and_follow_new_weights(tmp_path):
    model, x = nn.Linear(64, 32).cuda().eval(), torch.randn(8, 64, device="cuda")
    fast = kopt.load(model, saved(bundle_for(model, (x,), compile={"mode": "reduce-overhead"}), tmp_path))
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    kopt.warmup(fast, (x,))
    for assign in (False, True, False):
        model.load_state_dict({k: torch.randn_like(v) for k, v in model.state_dict().items()}, assign=assign)
        for _ in range(3):
            assert_close(fast(x), model(x) + OFFSET)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_a_kernel_gets_the_strides_and_alignment_that_it_was_traced_with(tmp_path):
    model = nn.Sequential(nn.Softmax(-1), nn.Linear(1028, 1027), nn.ReLU(), nn.Softmax(-1)).cuda().eval()
    x = torch.randn(64, 1028, device="cuda")
    fast = kopt.load(model, saved(bundle_for(model, (x,), "_softmax", SOFTMAX), tmp_path), on_miss="raise")
    unaligned = torch.randn(x.numel() + 1, device="cuda")[1:].view_as(x)
    for given in (x, unaligned):
        assert_close(fast(given), model(given))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        assert_close(fast(x), model(x))


def test_a_new_source_is_not_served_from_inductors_cache(tmp_path):
    model, x = nn.Softmax(-1), torch.randn(8, 100, device="cuda")
    for factor in (1, 2):
        source = SOFTMAX.replace("weights / tl.sum", f"{factor} * weights / tl.sum")
        fast = kopt.load(model, saved(bundle_for(model, (x,), "_softmax", source), tmp_path))
        assert_close(fast(x), factor * model(x))
