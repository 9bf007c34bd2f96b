from pathlib import Path

import pytest
import torch
from stitching import MARKED_LINEAR, bundle_for, saved
from torch import nn
from torch.testing import assert_close

import kopt

pytestmark = pytest.mark.gpu
SOFTMAX = (Path(__file__).parents[2] / "benchmarks/replacements/softmax.py").read_text()


@pytest.fixture(autouse=True)
def on_the_gpu():
    with torch.no_grad():
        yield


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


@pytest.mark.parametrize("frozen", [False, True])
def test_a_call_inside_the_users_cuda_graph_does_not_synchronise(tmp_path, frozen):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Softmax(-1)).cuda().eval(), torch.randn(8, 64, device="cuda")
    for op, source in (("_softmax", SOFTMAX), ("addmm", MARKED_LINEAR)):  # a softmax cancels the offset
        fast = kopt.load(model, saved(bundle_for(model, (x,), op, source), tmp_path), on_miss="raise", frozen=frozen)
        kopt.warmup(fast, (x,))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fast(x)
        x.normal_()
        graph.replay()
        assert_close(y, model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_follow_the_models_gpu(tmp_path):
    model, x = nn.Softmax(-1), torch.randn(8, 100, device="cuda:1")
    fast = kopt.load(model, saved(bundle_for(model, (x,), "_softmax", SOFTMAX), tmp_path), on_miss="raise")
    assert_close(fast(x), model(x))
    assert torch.cuda.current_device() == 0


def test_a_range_reaches_past_2_to_the_31_elements_and_65535_rows(tmp_path):
    model, x = nn.Softmax(-1), torch.randn(8, 1024, device="cuda")
    rows = 2**21 + 3
    shapes = [{0: torch.export.Dim("rows", min=2, max=rows)}]
    fast = kopt.load(
        model, saved(bundle_for(model, (x,), "_softmax", SOFTMAX, dynamic_shapes=shapes), tmp_path), on_miss="raise"
    )
    fast(x)
    x = torch.randn(rows, 1024, device="cuda")
    assert_close(fast(x)[-70000:], model(x[-70000:]))
