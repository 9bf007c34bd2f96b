"""python -m benchmarks.gates [PART...] --output FILE"""

import re
import sys
from pathlib import Path

import click
import torch

from benchmarks.gates import chance, judging, rows
from benchmarks.gates.cases import CASES, TWINS
from benchmarks.gates.mutants import SUBJECTS
from benchmarks.gates.problems import PROBLEMS
from benchmarks.jsonl import append_row, read_rows
from kopt.graph.environment import environment

_PARTS = ("wrong", "command", "mutants", "seeds", "speed")
_BY_COMMAND = ("caches by pointer", "a segmentation fault", "-inf minus -inf")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="Rows go to this file.")
@click.option("--only", multiple=True, type=click.Choice(sorted(PROBLEMS)), help="Only this problem.")
@click.option("--gpu-cases", is_flag=True, help="Of the wrong replacements, only those that need a GPU.")
@click.option("--each", default=2, help="Mutants for each rule and kind of mutation.")
@click.option("--seeds", default=200, help="Runs of each correct twin.")
@click.option("--timings", default=100, help="Runs of the speed gate.")
def main(
    parts: tuple[str, ...], output: Path, only: tuple[str, ...], gpu_cases: bool, each: int, seeds: int, timings: int
) -> None:
    """Runs what the file does not yet hold for this machine, and prints the tables. Exits with 1 if a gate erred."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    machine, parts, problems = _machine(device), parts or _PARTS, only or tuple(PROBLEMS)
    if gpu_cases and device != "cuda":
        raise click.UsageError("--gpu-cases was given, and torch finds no GPU. Run `kopt doctor` to see why.")
    found = [row for row in read_rows(output, rows.Row) if row.machine == machine]

    def record(row: rows.Row) -> None:
        append_row(output, row)
        found.append(row)
        mark = "ok" if row.is_as_required else "NOT AS REQUIRED"
        click.echo(f"{mark}: {row.part}, {row.problem}, {row.name}. {row.audit or row.detail}", err=True)

    run = judging.Run(device, machine, record, {(row.part, row.problem, row.name) for row in found})
    cases = [case for case in CASES.values() if (case.gpu or not gpu_cases) and (device == "cuda" or not case.gpu)]
    cases = [case for case in cases if case.problem in problems]
    if "wrong" in parts:
        judging.judge_cases(run, cases)
    if "mutants" in parts:
        judging.judge_mutants(run, [problem for problem in problems if problem in SUBJECTS], each)
    for twin in (twin for twin in TWINS if TWINS[twin] in problems and "seeds" in parts):
        if left := range(sum(row.runs for row in found if (row.part, row.name) == ("seeds", twin)), seeds):
            chance.judge_seeds(run, twin, left)
    for case in (case for case in cases if case.name in _BY_COMMAND and "command" in parts):
        if ("command", case.problem, case.name) not in run.done:
            judging.judge_by_command(run, case)
    if "speed" in parts and not any(row.part == "speed" for row in found):
        chance.judge_speed(run, timings)
    click.echo("\n\n".join([machine, *rows.tables(found)]))
    sys.exit(not all(row.is_as_required for row in found))


def _machine(device: str) -> str:
    found = environment(torch.device(device))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = found.name if device == "cuda" or not processor else f"{processor[1]} CPU"
    return f"{name}, torch {found.torch.partition('+')[0]}, Triton {found.triton}"


if __name__ == "__main__":
    main()
