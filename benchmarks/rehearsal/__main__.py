"""The rehearsal's command."""

import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import torch
import triton

from benchmarks.jsonl import append_row, read_rows
from benchmarks.rehearsal import full, small
from benchmarks.rehearsal.rows import Row, Tried, fault
from benchmarks.speed.cases import model_case, problem_case
from benchmarks.speed.sets import REAL, SETS
from kopt.bundle.schema import Environment
from kopt.capture.spec_loader import load_spec


@click.command(epilog=f"PROBLEMS are ids such as 2-12, or: {', '.join([*SETS, *REAL])}.")
@click.argument("size", type=click.Choice(["full", "small"]))
@click.argument("kernelbench", type=click.Path(file_okay=False, path_type=Path))
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("problems", nargs=-1, required=True)
@click.option("--variant", type=click.Choice(["float32", "tf32"]), default="float32")
@click.option("--frozen", is_flag=True, help="For frozen weights. Give it its own results file.")
def main(size: str, kernelbench: Path, results: Path, problems: tuple[str, ...], variant: str, frozen: bool) -> None:
    """Takes the rules through problems with no GPU, to find crashes and wrong kernels. It measures no speed."""
    precision = {"matmul": "tf32" if variant == "tf32" else "ieee", "conv": "tf32"}
    h100 = Environment("cuda", "H100", "sm_90", torch.__version__, triton.__version__, precision, frozen)
    rows = read_rows(results, Row)
    for problem in dict.fromkeys(problem for name in problems for problem in SETS.get(name, [name])):
        if all((row.problem, row.variant) != (problem, variant) for row in rows):
            with multiprocessing.get_context("fork").Pool(1) as pool:  # Dynamo remembers a SPEC's module by name
                rows.append(row := pool.apply(_row, (size, kernelbench, problem, variant, h100)))
            append_row(results, row)
            rules = [one.rule + " FAULT" * bool(one.fault) for one in row.tried]
            print(problem, "skipped" if row.skipped else ", ".join(rules), flush=True)
    tried = [one for row in rows for one in row.tried]
    faults, skipped = sum(bool(one.fault) for one in tried), sum(bool(row.skipped) for row in rows)
    print(f"{len(rows)} problems, {skipped} skipped; {len(tried)} trials, {faults} with a fault.")
    sys.exit(bool(faults))


def _row(size: str, kernelbench: Path, problem: str, variant: str, environment: Environment) -> Row:
    start, runs, tried = time.monotonic(), list[Iterator[Tried]](), list[Tried]()
    skipped = fault(lambda: runs.extend(_set_up(size, kernelbench, problem, variant, environment)))
    if crash := fault(lambda: tried.extend(itertools.chain(*runs))):
        tried.append(Tried("propose", "", crash))
    return Row(problem, variant, tried, skipped, round(time.monotonic() - start, 1))


def _set_up(
    size: str, kernelbench: Path, problem: str, variant: str, environment: Environment
) -> list[Iterator[Tried]]:
    """A run for each graph, not yet started."""
    with tempfile.TemporaryDirectory() as folder:
        if problem in REAL:
            spec = load_spec(model_case(problem, "bf16", "meta", tiny=False).spec, seed=0)
        else:
            ref = problem_case(kernelbench, problem, variant, "meta", Path(folder)).spec
            if size == "small":
                return [small.rehearse(*graph, environment) for graph in small.graphs_of(ref)]
            spec = load_spec(ref, seed=0)
    return [full.rehearse(source, environment) for source in full.sources_of(spec)]


if __name__ == "__main__":
    main()
