"""What routing adds to a decode step, as the model gets deeper and the bundle covers more groups of calls.

    python -m benchmarks.serving.routing

It times `generate`'s own path to a Llama's compiled code, from the view of the model to the call of that code, which is
replaced by a function that does nothing. Dynamo's guards are not counted, since torch.compile has them too. A size that
the router has not seen yet is matched against the bundle once, and that is timed apart. A figure is the
median of the quickest round, since a shared host slows whole rounds.
"""

import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import kopt
from kopt._torch.serving import dynamo
from kopt.bundle.schema import Argument, BuildRecord, Bundle, CoveredCall, Evidence, Stitch
from kopt.bundle.writer import write_bundle
from kopt.capture.inferred_ranges import infer_ranges
from kopt.capture.recording import record
from kopt.graph.environment import environment
from kopt.runtime.load import bundle_server
from kopt.runtime.resizing import resized

_CALLS, _ROUNDS = 200, 40


def decode_steps(model: Any, groups: int) -> list[tuple[CoveredCall, kopt.Call]]:
    """Each group keeps another number of logits."""

    def workload(view: Any) -> None:
        for rows, length in ((1, 4), (8, 200)):
            view.generate(torch.ones(rows, length, dtype=torch.long), max_new_tokens=2, cache_implementation="static")

    kind = record(model, workload).kinds[-1]
    (found,) = infer_ranges([kind])
    steps = []
    for keep in range(1, groups + 1):
        arguments = (Argument(x.path, value=str(keep)) if x.path == "logits_to_keep" else x for x in found.arguments)
        call = kopt.Call(**kind.calls[0].kwargs | {"logits_to_keep": keep})
        steps.append((CoveredCall(tuple(arguments), (), found.bounds), call))
    return steps


def microseconds(fn: Any, calls: list[kopt.Call]) -> float:
    times = []
    for call in calls:
        start = time.perf_counter()
        fn(**call.kwargs)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


@torch.no_grad()
def measure(layers: int, groups: int, folder: Path) -> dict[str, float]:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, eos_token_id=None, **sizes)
    )
    steps = decode_steps(model.eval(), groups)
    stitch = Stitch("llama", {}, tuple(covered for covered, _ in steps), (), workload=True)
    evidence = Evidence(environment(torch.device("cpu"), False), 0, ())
    write_bundle(Bundle(stitch, {}, (evidence,), BuildRecord()), path := folder / "llama.kopt")

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    with mock.patch.object(dynamo, "compile_isolated", lambda *_, **__: nothing):
        server = bundle_server(kopt.load(model, path, on_miss="raise"))
        view = server.expose("", model)
    covered, call = steps[-1]
    unseen = [resized(call, covered.arguments, {"batch": 2, "cache": n}) for n in range(20, 70)]
    first = known = math.inf
    for _ in range(_ROUNDS):
        server.routers[""]._routes.clear()
        idle = microseconds(nothing, unseen[:1] * _CALLS)
        first = min(first, microseconds(view, unseen) - idle)
        known = min(known, microseconds(view, unseen[:1] * _CALLS) - idle)
    return {"layers": layers, "groups": groups, "routing_us": round(known, 1), "new_size_us": round(first)}


def main() -> None:
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        for layers, groups in ((16, 3), (160, 3), (16, 30)):
            print(json.dumps(measure(layers, groups, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
