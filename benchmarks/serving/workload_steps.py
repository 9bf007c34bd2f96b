"""One step of a workload's benchmark, in a process of its own: a build, a verification, or a side that is timed."""

import contextlib
import functools
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import Struct, structs

import kopt
from benchmarks.serving.workload_cases import CASES, GRAPHS, uncompiled
from benchmarks.serving.workload_rows import LOADED, Row
from benchmarks.speed.host import Host
from kopt.workers.device import lock_for, using

_WARM_UPS = 3  # CUDA graphs are recorded on a shape's second or third call
_LONG_MS = 500  # a shorter run follows an untimed one, since the other sides have left the caches cold
_warmed: list[Any] = []  # this process's side: its model and its workload


class Run(Struct, frozen=True):
    """What all steps share. Each side is timed `repeats` times."""

    folder: Path
    host: Host
    repeats: int

    def bundle(self, row: Row) -> Path:
        return self.folder / f"{row.case}{'-tiny' * row.tiny}.kopt"


Step = Callable[[Row, Run], Row]
Process = Callable[[Step, Row, Run], Row]


def start(row: Row, run: Run) -> Row:
    """All of a build or a verification. A side is only warmed up."""
    case, device = CASES[row.case], _device(row)
    transformers.logging.set_verbosity_error()  # Whisper warns of its own settings in every call
    torch.manual_seed(0)
    spec, bundle, begun = case.make(device.type, row.tiny), run.bundle(row), run.host.seconds()

    def done(**found: Any) -> Row:
        return structs.replace(row, seconds=round(run.host.seconds() - begun, 1), **found)

    if row.step == "build":
        built = kopt.build(spec.model, spec.inputs, bundle, compile=GRAPHS, work_dir=run.folder / row.case)
        return done(rules=tuple(sorted({one.origin.removeprefix("rule:") for one in built.stitch.replacements})))
    if row.step == "verify":
        verified = kopt.verify(spec.model, spec.inputs, bundle)
        failures = "; ".join(gate.detail for gate in verified.evidence.gates if gate.status == "failed")
        return done(error=None if verified.passed else f"Failed: {failures}")
    # Past torch's limit, a baseline would fail or run eagerly.
    with using(device), torch._dynamo.config.patch(recompile_limit=64):
        if row.step in LOADED:
            model = kopt.load(spec.model, bundle, frozen=row.step == "frozen", strict=True, on_miss="raise")
            kopt.warmup(model, spec.inputs)
        else:
            model = (uncompiled if row.step == "eager" else case.baselines[row.step])(spec.model)
        for _ in range(1 if row.step == "eager" else _WARM_UPS):
            spec.inputs(model)
    _warmed[:] = model, spec.inputs
    return done()


def time_once(row: Row, run: Run) -> Row:
    """Adds one run of the side that this process has warmed up."""
    (model, workload), device = _warmed, _device(row)
    with using(device), run.host.alone(), torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(1 if row.ms and row.ms[-1] > _LONG_MS else 2):
            before, begun = _calls(model, row), time.perf_counter()
            workload(model)
            if device.type == "cuda":
                torch.cuda.synchronize()
            ms = round(1000 * (time.perf_counter() - begun), 3)
    calls = {path: row.calls.get(path, 0) + n - before[path] for path, n in _calls(model, row).items()}
    return structs.replace(row, ms=(*row.ms, ms), calls=calls)


@contextlib.contextmanager
def own_process() -> Iterator[Process]:
    """So that no step finds another's compiled code, patches or CUDA graphs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield functools.partial(_run_in, process)


def guarded(step: Step, row: Row, run: Run) -> Row:
    try:
        return step(row, run)
    except Exception as error:  # noqa: BLE001 - a row says what failed, and the other steps go on
        traceback.print_exc()
        return structs.replace(row, ms=(), error=f"{type(error).__name__}: {error}"[:1000])


def _run_in(process: ProcessPoolExecutor, step: Step, row: Row, run: Run) -> Row:
    try:
        return process.submit(guarded, step, row, run).result()
    except BrokenProcessPool:
        with lock_for(_device(row)).held():  # or this might end the pause of another step's timing
            run.host.resume()
        return structs.replace(row, ms=(), error="The process died.")


def _device(row: Row) -> torch.device:
    return torch.device("cpu" if row.machine.card == "CPU" else "cuda:0")


def _calls(model: Any, row: Row) -> dict[str, int]:
    return dict(kopt.status(model).calls) if row.step in LOADED else {}
