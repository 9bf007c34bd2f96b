"""Calls that take torch's own CUDA graphs, from several threads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from replaying import GRAPHS, LINEAR, Net
from stitching import bundle_for, saved
from torch import nn
from torch._inductor import compile_fx

import kopt
from kopt._torch.serving.graph_trees import on_any_thread


def on_new_thread(fn, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(fn, *args).result()


def test_a_thread_runs_a_size_once_before_torch_may_capture_it_there(monkeypatch):
    monkeypatch.setattr(compile_fx, "cudagraphify", lambda *args: lambda inputs: "graph")
    run = on_any_thread(lambda *_: compile_fx.cudagraphify(lambda inputs: "plain"))(None, [])

    def calls(*sizes):
        return [run([size]) for size in sizes]

    assert calls(1, 1) == ["graph", "graph"]
    assert on_new_thread(calls, 1, 1, 2) == ["plain", "graph", "graph"]
    assert calls(1, 2, 2) == ["graph", "plain", "graph"]


def test_new_threads_record_libraries_calls_and_new_sizes(tmp_path, device):
    def image(side):
        return torch.randn(2, 8, side, side, device=device)

    def check(*sides):
        for x in map(image, sides):
            with torch.no_grad():
                torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)

    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    model.to(device).eval()
    fast = kopt.load(model, saved(bundle_for(model, (image(8),), "none", compile=GRAPHS), tmp_path))
    check(8)
    on_new_thread(check, 8, 8, 8)
    on_new_thread(check, 9, 9, 9)
    assert kopt.status(fast).calls == {"optimised": 0, "compiled": 7, "eager": 0}


def test_a_workloads_calls_from_threads_and_streams_get_their_own_answers(tmp_path, device):
    def serve(seed):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and seed % 2 else None), torch.no_grad():
            inputs = [torch.full((3, 4), seed + step / 64, device=device) for step in range(64)]
            torch.testing.assert_close(list(map(fast, inputs)), list(map(model, inputs)))

    model, x = Net(device), torch.randn(3, 4, device=device)
    fast = kopt.load(model, saved(bundle_for(model, lambda m: m(x), source=LINEAR, compile=GRAPHS), tmp_path))
    serve(0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    assert kopt.status(fast).calls["optimised"] == 5 * 64
