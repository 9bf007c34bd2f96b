"""Whole workloads through build, verify and load, timed beside eager mode and beside torch.compile.

Each step runs in a process of its own and adds a row to OUTPUT. Run it again to resume, and to retry what failed.
"""

import contextlib
import os
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from msgspec import structs

from benchmarks.jsonl import append_row, read_rows
from benchmarks.serving import workload_steps
from benchmarks.serving.workload_cases import CASES
from benchmarks.serving.workload_rows import LOADED, Row, medians, speedups
from benchmarks.serving.workload_steps import Process, Run
from benchmarks.speed.host import Host
from benchmarks.speed.machine import describe

_UNTIMED = ("build", "verify")
_NEED_A_BUNDLE = ("verify", *LOADED)
_ENOUGH_MS = 8000  # for one side, since a timing stops all other work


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
        """Whether all of them have passed. If one side is due, all are timed, since a host's speed drifts."""
        sides = [step for step in steps if step not in _UNTIMED]
        sides = sides if any(map(self._is_due, sides)) else []
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(steps) or 1) as threads:
            processes = {side: stack.enter_context(workload_steps.own_process()) for side in sides}
            build = threads.submit(self._untimed, "build") if "build" in steps else None
            warming = [threads.submit(self._start, x, processes[x]) for x in sides if x not in LOADED]
            verify = None
            if build is None or build.result():
                warming += [threads.submit(self._start, x, processes[x]) for x in sides if x in LOADED]
                verify = threads.submit(self._untimed, "verify") if "verify" in steps else None
            self._time_in_turn([one.result() for one in warming], processes)
            if verify:
                verify.result()
        return not any(map(self._is_due, steps))

    def _time_in_turn(self, rows: list[Row], processes: Mapping[str, Process]) -> None:
        for _ in range(self._run.repeats):
            for i, row in enumerate(rows):
                if row.error is None and sum(row.ms) < _ENOUGH_MS:
                    rows[i] = processes[row.step](workload_steps.time_once, row, self._run)
        for row in rows:
            self._add(row)

    def _untimed(self, step: str) -> bool:
        if self._is_due(step):
            with workload_steps.own_process() as process:
                self._add(self._start(step, process))
        return not self._is_due(step)

    def _start(self, step: str, process: Process) -> Row:
        with self._turns:
            click.echo(f"{self._blank.case}: {step}", err=True)
            return process(workload_steps.start, structs.replace(self._blank, step=step), self._run)

    def _add(self, row: Row) -> None:
        self.rows[row.step] = row
        append_row(self._output, row)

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
