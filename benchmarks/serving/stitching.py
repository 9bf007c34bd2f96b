"""What stitching costs on a launch-bound model, where a replacement does the same work as what it displaces.

    python -m benchmarks.serving.stitching

Two replacements are timed apart: a Triton softmax, and an addmm whose weights pass through `prepare`.
"""

import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

import kopt
from kopt.bundle.schema import Bundle
from kopt.bundle.writer import write_bundle
from kopt.options import Options
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.selection import choose
from kopt.pipeline.stages.stitching import stitch
from kopt.pipeline.stages.survey import survey_model
from kopt.profile.timing import Clock, compare, interleave
from kopt.workers.device import using

SOURCES = {
    "_softmax": Path(__file__).parents[1] / "replacements/softmax.py",
    "addmm": Path(__file__).parents[1] / "replacements/linear.py",
}
BURST = 20


async def stitch_each(session: Session) -> dict[str, Bundle]:
    survey = await survey_model(session)
    bundles = {}
    for op, path in SOURCES.items():
        region = next(region for region in survey.regions if region.ops == (op,))
        candidate = await try_source(session, region, path.read_text(), f"file:{path.stem}", "the same work")
        if candidate.trial.failure:
            raise SystemExit(candidate.outcome)
        bundles[path.stem] = stitch(session, 0, choose(survey, 0, [candidate]))
    return bundles


def burst_ms(call: Callable[[], Any], clock: Clock) -> float:
    """Time a call when calls follow each other at once, so that the host is all that counts."""
    clock.wait()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    clock.wait()
    return (time.perf_counter() - start) * 1e3 / BURST


def main() -> None:
    device = torch.device("cuda", 0)
    with using(device), device:
        layers = [layer for _ in range(8) for layer in (torch.nn.Linear(256, 256), torch.nn.Softmax(-1))]
        model, x = torch.nn.Sequential(*layers).eval(), torch.randn(32, 256)
    bundles = run_session(kopt.Spec(model, (x,)), Options(frozen=True), stitch_each)
    for mode in ("default", "reduce-overhead"):
        for name, bundle in bundles.items():
            with tempfile.TemporaryDirectory() as folder, using(device):
                path = Path(folder, "model.kopt")
                write_bundle(
                    structs.replace(bundle, stitch=structs.replace(bundle.stitch, compile={"mode": mode})), path
                )
                fast = kopt.load(model, path, frozen=True, strict=True, on_miss="raise")
                calls = [functools.partial(fn, x) for fn in (torch.compile(model, mode=mode), fast)]
                clock = Clock(device)
                for call in calls:
                    burst_ms(call, clock)
                row: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "mode": mode, "replacement": name}
                for way, timer in (("single", clock.call_ms), ("burst", functools.partial(burst_ms, clock=clock))):
                    timing = compare(*interleave([functools.partial(timer, call) for call in calls], 1.0, 50))
                    row[f"{way}_baseline_us"] = round(1e3 * statistics.median(timing.baseline_ms), 1)
                    row[f"{way}_cost_percent"] = round(100 / timing.speedup - 100, 1)
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
