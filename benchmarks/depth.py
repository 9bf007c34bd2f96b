"""How the time to load, and kopt's share of a call, grow with a BERT's layer count.

    python -m benchmarks.depth 12 120

The layers are narrow, so that the host is all that counts. Every linear layer is replaced by the same work on prepared
weights. The first call is timed with warm compiler caches.
"""

import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import kopt
from benchmarks.stitching import SOURCES
from kopt.bundle.archive import write_bundle
from kopt.bundle.schema import BuildRecord, Bundle, CoveredCall, Evidence, Placement, Replacement, Stitch, StitchedGraph
from kopt.graph.regions import Cutter
from kopt.profile.timing import Clock, interleave
from kopt.workers.host import Host
from kopt.workers.jobs import Settings


def ungated_bundle(model: torch.nn.Module, inputs: tuple[torch.Tensor]) -> Bundle:
    trace = Host(kopt.Spec(model, inputs), Settings({}, 0, None)).trace()
    (traced,) = trace.calls[0].graphs
    cutter = Cutter(traced.graph)
    sites = filter(None, (cutter.cut([i]) for i, node in enumerate(traced.graph.nodes) if node.name == "addmm"))
    graph = StitchedGraph(traced.fingerprint, tuple(Placement("same", s.nodes, s.inputs, s.outputs) for s in sites))
    calls = (CoveredCall(trace.calls[0].arguments, (graph,)),)
    stitch = Stitch("bert", {}, calls, (Replacement("same", "", "file:linear", ""),))
    return Bundle(
        stitch, {"same": SOURCES["addmm"].read_text()}, (Evidence(trace.target.environment, 0, ()),), BuildRecord()
    )


@torch.no_grad()
def measure(layers: int, path: Path, device: torch.device) -> dict[str, float]:
    config = transformers.BertConfig(
        hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=layers
    )
    with device:
        model, inputs = transformers.BertModel(config).eval(), (torch.randint(1000, (2, 16)),)
    write_bundle(ungated_bundle(model, inputs), path)
    row: dict[str, float] = {"layers": layers}
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        marks = [time.perf_counter()]
        fast, plain = kopt.load(model, path, strict=True, on_miss="raise"), torch.compile(model)
        for step in (lambda: None, functools.partial(fast, *inputs), functools.partial(plain, *inputs)):
            step()
            marks.append(time.perf_counter())
    for i, name in enumerate(("load_s", "first_call_s", "baseline_first_call_s")):
        row[name] = round(marks[i + 1] - marks[i], 3)
    clock = Clock(device)
    samplers = [functools.partial(clock.call_ms, functools.partial(fn, *inputs)) for fn in (plain, fast)]
    baseline, ours = interleave(samplers, seconds=3.0, least=50)
    extra = statistics.median(b - a for a, b in zip(baseline, ours, strict=True))
    return row | {"baseline_call_us": round(1e3 * statistics.median(baseline)), "extra_us": round(1e3 * extra, 1)}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    with tempfile.TemporaryDirectory() as folder:
        for layers in map(int, sys.argv[1:] or (12, 120)):
            print(json.dumps({"device": name} | measure(layers, Path(folder, "model.kopt"), device)), flush=True)


if __name__ == "__main__":
    main()
