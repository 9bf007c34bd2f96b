"""Whole workloads through build, verify and load, timed beside eager mode and beside torch.compile.

Each step runs in a process of its own and adds a row to OUTPUT. Run it again to resume, and to retry what failed.
"""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from msgspec import Struct, structs

import kopt
from benchmarks.jsonl import append_row, read_rows
from benchmarks.serving.workload_cases import CASES, uncompiled
from benchmarks.speed.machine import describe
from benchmarks.speed.rows import Machine
from kopt.workers.device import lock_for

_WARM_UPS = 3  # CUDA graphs are recorded on a shape's second or third call
_NEED_A_BUNDLE = ("verify", "kopt")


class Setup(Struct, frozen=True):
    case: str
    device: str
    tiny: bool
    frozen: bool


class Row(Struct, frozen=True, omit_defaults=True):
    """`seconds` is that of a build, a verification or a warm-up. `ms` is each timed run of the whole workload."""

    setup: Setup
    machine: Machine
    step: str
    seconds: float = 0.0
    ms: tuple[float, ...] = ()
    calls: dict[str, int] = {}  # of the timed runs, by the path that the loaded model took
    replacements: int | None = None
    error: str | None = None


def run_step(row: Row, folder: Path, runs: int) -> Row:
    setup, case = row.setup, CASES[row.setup.case]
    transformers.logging.set_verbosity_error()  # Whisper warns of its own settings in every call
    torch.manual_seed(0)
    spec, bundle, start = case.make(setup.device, setup.tiny), _bundle(setup, folder), time.monotonic()
    if row.step == "build":
        options: dict[str, Any] = {"compile": case.compile, "frozen": setup.frozen, "work_dir": folder}
        built = kopt.build(spec.model, spec.inputs, bundle, **options)
        return structs.replace(row, seconds=_since(start), replacements=len(built.stitch.replacements))
    if row.step == "verify":
        verified = kopt.verify(spec.model, spec.inputs, bundle)
        failures = "; ".join(gate.detail for gate in verified.evidence.gates if gate.status == "failed")
        return structs.replace(row, seconds=_since(start), error=None if verified.passed else f"Failed: {failures}")
    with lock_for(torch.device(setup.device)).held(), torch.no_grad():
        if row.step == "kopt":
            fast = kopt.load(spec.model, bundle, frozen=setup.frozen, strict=True, on_miss="raise")
            kopt.warmup(fast, spec.inputs)
            return _timed(row, lambda: spec.inputs(fast), start, runs, lambda: kopt.status(fast).calls)
        # Past torch's limit, a baseline would fail or run eagerly.
        with torch._dynamo.config.patch(recompile_limit=64):
            model = (uncompiled if row.step == "eager" else case.baselines[row.step])(spec.model)
            return _timed(row, lambda: spec.inputs(model), start, runs, dict)


def _timed(row: Row, work: Callable[[], Any], start: float, runs: int, counts: Callable[[], dict[str, int]]) -> Row:
    def once() -> float:
        begun = time.perf_counter()
        work()
        if row.setup.device == "cuda":
            torch.cuda.synchronize()
        return round(1000 * (time.perf_counter() - begun), 3)

    for _ in range(_WARM_UPS):
        once()
    seconds, before = _since(start), dict(counts())
    with torch.compiler.set_stance("fail_on_recompile"):
        ms = tuple(once() for _ in range(runs))
    return structs.replace(row, seconds=seconds, ms=ms, calls={path: n - before[path] for path, n in counts().items()})


def _since(start: float) -> float:
    return round(time.monotonic() - start, 1)


def _bundle(setup: Setup, folder: Path) -> Path:
    return folder / f"{setup.case}-{setup.device}{'-tiny' * setup.tiny}{'-frozen' * setup.frozen}.kopt"


def _guarded(row: Row, folder: Path, runs: int) -> Row:
    try:
        return run_step(row, folder, runs)
    except Exception as error:  # noqa: BLE001 - a row says what failed, and the other steps go on
        traceback.print_exc()
        return structs.replace(row, error=f"{type(error).__name__}: {error}"[:1000])


def _in_new_process(row: Row, folder: Path, runs: int) -> Row:
    """So that no step finds another's compiled code, patches or CUDA graphs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_guarded, row, folder, runs).result()
        except BrokenProcessPool:
            return structs.replace(row, error="The process died.")


def summary(rows: dict[str, Row]) -> str:
    """One case's median times, and kopt's speedup over the fastest way of using torch.compile."""
    ms = {step: statistics.median(row.ms) for step, row in rows.items() if row.ms}
    parts = [f"{step} {value:.1f} ms" for step, value in ms.items()]
    parts += [f"{step} failed" for step, row in rows.items() if row.error]
    baselines = [value for step, value in ms.items() if step.startswith("compile")]
    if baselines and "kopt" in ms:
        parts.append(f"speedup {min(baselines) / ms['kopt']:.2f}x")
    return ", ".join(parts)


@click.command(help=__doc__)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), default=list(CASES))
@click.option("--step", "only", multiple=True, help="Such as build, verify, kopt, eager or compile. Default: all.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--tiny", is_flag=True, help="Shrink the models, to try the harness on a CPU.")
@click.option("--frozen", is_flag=True, help="Build and load with frozen weights.")
@click.option("--runs", type=click.IntRange(min=1), default=7, help="Timed runs of each workload.")
@click.option("--work-dir", "folder", type=click.Path(path_type=Path), default=".kopt/workloads")
@click.option("--commit", help="What the rows name, where there is no git repository.")
def main(
    output: Path,
    cases: tuple[str, ...],
    only: tuple[str, ...],
    device: str,
    tiny: bool,
    frozen: bool,
    runs: int,
    folder: Path,
    commit: str | None,
) -> None:
    steps = {case: ["build", *_NEED_A_BUNDLE, "eager", *CASES[case].baselines] for case in cases}
    if unknown := set(only).difference(*steps.values()):
        raise click.UsageError(f"No chosen case has the step {min(unknown)}.")
    folder.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    machine, failed = describe(device, commit)[0], False
    for case in cases:
        setup = Setup(case, device, tiny, frozen)
        rows = {row.step: row for row in read_rows(output, Row) if (row.setup, row.machine) == (setup, machine)}
        wanted = [step for step in steps[case] if step in only or not only]
        if not _bundle(setup, folder).exists() and any(_is_due(rows, step) for step in _NEED_A_BUNDLE):
            rows.pop("build", None)
        for step in wanted:
            if _is_due(rows, step) and not (step in _NEED_A_BUNDLE and "build" in rows and rows["build"].error):
                click.echo(f"{case}: {step}", err=True)
                rows[step] = _in_new_process(Row(setup, machine, step), folder, runs)
                append_row(output, rows[step])
        click.echo(f"{case}: {summary(rows)}")
        failed |= any(_is_due(rows, step) for step in wanted)
    raise SystemExit(int(failed))


def _is_due(rows: dict[str, Row], step: str) -> bool:
    return step not in rows or rows[step].error is not None


if __name__ == "__main__":
    main()
