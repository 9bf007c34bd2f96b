"""Whole workloads through build, verify and load, timed beside eager mode and beside torch.compile.

Each step runs in a process of its own and adds a row to OUTPUT. Run it again to resume, and to retry what failed.
"""

import functools
import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from msgspec import Struct, structs

import kopt
from benchmarks.jsonl import append_row, read_rows
from benchmarks.serving.workload_cases import CASES, GRAPHS, uncompiled
from benchmarks.serving.workload_rows import LOADED, Row, medians, speedups
from benchmarks.speed.host import Host
from benchmarks.speed.machine import describe
from kopt.workers.device import lock_for, using

_WARM_UPS = 3  # CUDA graphs are recorded on a shape's second or third call
_NEED_A_BUNDLE = ("verify", *LOADED)


class Run(Struct, frozen=True):
    """What all steps share. Each workload is timed `repeats` times."""

    folder: Path
    host: Host
    repeats: int

    def bundle(self, row: Row) -> Path:
        return self.folder / f"{row.case}{'-tiny' * row.tiny}.kopt"


def run_step(row: Row, run: Run) -> Row:
    case, device = CASES[row.case], _device(row)
    transformers.logging.set_verbosity_error()  # Whisper warns of its own settings in every call
    torch.manual_seed(0)
    spec, bundle, start = case.make(device.type, row.tiny), run.bundle(row), run.host.seconds()

    def done(**found: Any) -> Row:
        return structs.replace(row, seconds=round(run.host.seconds() - start, 1), **found)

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
        once = functools.partial(_ms, functools.partial(spec.inputs, model), device)
        for _ in range(1 if row.step == "eager" else _WARM_UPS):
            once()
        row, before = done(), _calls(model, row)
        with run.host.alone(), torch.compiler.set_stance("fail_on_recompile"):
            ms = tuple(once() for _ in range(run.repeats))
    return structs.replace(row, ms=ms, calls={path: n - before[path] for path, n in _calls(model, row).items()})


def _device(row: Row) -> torch.device:
    return torch.device("cpu" if row.machine.card == "CPU" else "cuda:0")


def _ms(work: Callable[[], Any], device: torch.device) -> float:
    begun = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return round(1000 * (time.perf_counter() - begun), 3)


def _calls(model: Any, row: Row) -> dict[str, int]:
    return dict(kopt.status(model).calls) if row.step in LOADED else {}


def _guarded(row: Row, run: Run) -> Row:
    try:
        return run_step(row, run)
    except Exception as error:  # noqa: BLE001 - a row says what failed, and the other steps go on
        traceback.print_exc()
        return structs.replace(row, error=f"{type(error).__name__}: {error}"[:1000])


def _in_new_process(row: Row, run: Run) -> Row:
    """So that no step finds another's compiled code, patches or CUDA graphs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_guarded, row, run).result()
        except BrokenProcessPool:
            with lock_for(_device(row)).held():  # or this might end the pause of another step's timing
                run.host.resume()
            return structs.replace(row, error="The process died.")


class _Case:
    """Runs the steps that have no row yet, or a failed one. `blank` is a row that names no step."""

    def __init__(self, blank: Row, run: Run, output: Path, turns: threading.Semaphore) -> None:
        self._blank, self._run, self._output, self._turns = blank, run, output, turns
        own = (
            x for x in read_rows(output, Row) if (x.case, x.tiny, x.machine) == (blank.case, blank.tiny, blank.machine)
        )
        self.rows = {row.step: row for row in own}
        if not run.bundle(blank).exists() and any(map(self._is_due, _NEED_A_BUNDLE)):
            self.rows.pop("build", None)

    def complete(self, steps: Collection[str]) -> bool:
        """Whether all of them have passed."""
        with ThreadPoolExecutor(len(steps) or 1) as threads:
            build = threads.submit(self._step, "build") if "build" in steps else None
            later = [threads.submit(self._step, step) for step in steps if step not in ("build", *_NEED_A_BUNDLE)]
            if build is None or build.result():
                later += [threads.submit(self._step, step) for step in steps if step in _NEED_A_BUNDLE]
        return all([one.result() for one in later]) and not any(map(self._is_due, steps))

    def _step(self, step: str) -> bool:
        if self._is_due(step):
            with self._turns:
                click.echo(f"{self._blank.case}: {step}", err=True)
                self.rows[step] = _in_new_process(structs.replace(self._blank, step=step), self._run)
                append_row(self._output, self.rows[step])
        return not self._is_due(step)

    def _is_due(self, step: str) -> bool:
        return step not in self.rows or self.rows[step].error is not None


def summary(rows: Collection[Row]) -> str:
    parts = [f"{step} {ms:.1f} ms" for step, ms in medians(rows).items()]
    parts += [f"{row.step} failed" for row in rows if row.error]
    return ", ".join([*parts, *(f"{mode} speedup {speedup:.2f}x" for mode, speedup in speedups(rows).items())])


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), default=list(CASES))
@click.option(
    "--step", "only", multiple=True, help="Such as build, verify, live, frozen, eager or compile. Default: all."
)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--tiny", is_flag=True, help="Shrink the models, to try the harness on a CPU.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, help="The most steps at once.")
@click.option("--runs", type=click.IntRange(min=1), default=7, help="Timed runs of each workload.")
@click.option("--work-dir", "folder", type=click.Path(path_type=Path), default=".kopt/workloads")
@click.option("--commit", help="What the rows name, where there is no git repository.")
def main(
    output: Path,
    cases: tuple[str, ...],
    only: tuple[str, ...],
    device: str,
    tiny: bool,
    jobs: int,
    runs: int,
    folder: Path,
    commit: str | None,
) -> None:
    steps = {case: ["build", *_NEED_A_BUNDLE, "eager", *CASES[case].baselines] for case in cases}
    if unknown := set(only).difference(*steps.values()):
        raise click.UsageError(f"No chosen case has the step {min(unknown)}.")
    folder.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    machine, turns = describe(device, commit)[0], threading.Semaphore(jobs)
    run = Run(folder, Host(os.getpid(), str(folder / "pauses")), runs)

    def complete(name: str) -> bool:
        case = _Case(Row(name, machine, tiny=tiny), run, output, turns)
        passed = case.complete([step for step in steps[name] if step in only or not only])
        click.echo(f"{name}: {summary(case.rows.values())}")
        return passed

    with ThreadPoolExecutor(jobs) as threads:
        raise SystemExit(int(not all(list(threads.map(complete, cases)))))


if __name__ == "__main__":
    main()
