"""How the time to load, and kopt's share of a call, grow with a BERT's layer count.

    python -m benchmarks.serving.depth 12 120

The layers are narrow, so that the host is all that counts. Every linear layer is replaced by the same work on prepared
weights. Times are CPU time, which a busy machine changes less than it does the clock. One layer is measured first and
not shown, so that no row pays for imports. A second process makes the bundles meanwhile.
"""

import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

import kopt
from benchmarks.serving.cold_start import cpu_seconds, narrow_bert
from benchmarks.serving.stitching import SOURCES
from kopt.bundle.precompiled import with_part
from kopt.bundle.schema import BuildRecord, Bundle, CoveredCall, Evidence, Placement, Replacement, Stitch, StitchedGraph
from kopt.bundle.writer import write_bundle
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.graph.regions import Cutter
from kopt.pipeline.device.saving_compiler import SavingCompiler
from kopt.profile.timing import interleave
from kopt.runtime.precompiled import Part, machine
from kopt.runtime.server import BundleServer
from kopt.workers.device import lock_for


def ungated_bundle(model: torch.nn.Module, inputs: tuple[torch.Tensor]) -> Bundle:
    trace = CapturedModel(kopt.Spec(model, inputs), Settings({}, 0, None, frozen=True)).trace()
    (traced,) = trace.calls[0].graphs
    cutter = Cutter(traced.graph)
    sites = filter(None, (cutter.cut([i]) for i, node in enumerate(traced.graph.nodes) if node.name == "addmm"))
    graph = StitchedGraph(traced.fingerprint, tuple(Placement("same", s.nodes, s.inputs, s.outputs) for s in sites))
    calls = (CoveredCall(trace.calls[0].arguments, (graph,)),)
    stitch = Stitch("bert", {}, calls, (Replacement("same", "", "file:linear", ""),))
    return Bundle(
        stitch, {"same": SOURCES["addmm"].read_text()}, (Evidence(trace.target.environment, 0, ()),), BuildRecord()
    )


def timed(step: Callable[[], Any]) -> tuple[Any, float]:
    start = cpu_seconds()
    return step(), round(cpu_seconds() - start, 3)


def host_us(fn: Callable[..., Any], inputs: tuple[torch.Tensor]) -> float:
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    start = time.thread_time()
    fn(*inputs)
    return 1e6 * (time.thread_time() - start)


@torch.no_grad()
def save(layers: int, path: Path, device: torch.device) -> tuple[str, float]:
    """The digest of a precompiled bundle, and the seconds that its first call took from source."""
    model, inputs = narrow_bert(layers, device.type)
    bundle = ungated_bundle(model, inputs)
    saver = SavingCompiler(model, bundle)
    _, seconds = timed(lambda: BundleServer(saver.model, saver).serve(inputs, {}))
    return write_bundle(with_part(bundle, machine(device), Part(tuple(saver.saved)).encode()), path), seconds


@torch.no_grad()
def measure(layers: int, path: Path, saved: Future[tuple[str, float]], device: torch.device) -> dict[str, float]:
    model, inputs = narrow_bert(layers, device.type)
    row: dict[str, float] = {"layers": layers}
    plain = torch.compile(model, dynamic=False)
    _, row["baseline_s"] = timed(lambda: plain(*inputs))
    digest, row["from_source_s"] = saved.result()
    fast, row["load_s"] = timed(lambda: kopt.load(model, path, frozen=True, on_miss="raise", sha256=digest))
    status, row["precompiled_s"] = timed(lambda: kopt.warmup(fast, inputs))
    if status.graphs["from_source"]:
        raise SystemExit(status.to_json())
    samplers = [functools.partial(host_us, fn, inputs) for fn in (plain, fast)]
    with lock_for(device).held():
        baseline, ours = interleave(samplers, seconds=3.0, least=100)
    extra = statistics.median(b - a for a, b in zip(baseline, ours, strict=True))
    return row | {"baseline_call_us": round(statistics.median(baseline)), "extra_us": round(extra, 1)}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = {"device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU", "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as other:
        # With one compile thread, every compiler is a child process whose time is counted.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        torch._inductor.config.compile_threads = 1
        depths = [1, *map(int, sys.argv[1:] or (12, 120))]
        paths = [Path(folder, f"{number}.kopt") for number in range(len(depths))]
        saves = [other.submit(save, layers, path, device) for layers, path in zip(depths, paths, strict=True)]
        measure(1, paths[0], saves[0], device)
        for arguments in zip(depths[1:], paths[1:], saves[1:], strict=True):
            print(json.dumps(where | measure(*arguments, device)), flush=True)


if __name__ == "__main__":
    main()
