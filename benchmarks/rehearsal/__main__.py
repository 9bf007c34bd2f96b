"""Takes the rules through KernelBench with no GPU, to find crashes and wrong kernels. It measures no speed.

python -m benchmarks.rehearsal full|small KERNELBENCH results.jsonl PROBLEM...
"""

import argparse
import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from benchmarks import models
from benchmarks.jsonl import append_row, read_rows
from benchmarks.rehearsal import full, small
from benchmarks.rehearsal.rows import Row, Tried, fault
from benchmarks.speed.cases import problem_case
from benchmarks.speed.sets import MODELS, SETS
from kopt.bundle.schema import Environment
from kopt.capture.spec_loader import load_spec


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rehearsal", description=__doc__)
    parser.add_argument("size", choices=["full", "small"])
    parser.add_argument("kernelbench", type=Path, help="a checkout of KernelBench")
    parser.add_argument("results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("problems", nargs="+", help=f"ids such as 2-12, or: {', '.join([*SETS, *MODELS])}")
    parser.add_argument("--variant", choices=["float32", "tf32"], default="float32")
    parser.add_argument("--frozen", action="store_true", help="for frozen weights; give it its own results file")
    args = parser.parse_args()
    rows = read_rows(args.results, Row)
    for problem in dict.fromkeys(problem for name in args.problems for problem in SETS.get(name, [name])):
        if all((row.problem, row.variant) != (problem, args.variant) for row in rows):
            with multiprocessing.get_context("fork").Pool(1) as pool:  # Dynamo remembers a SPEC's module by name
                rows.append(row := pool.apply(_row, (args, problem)))
            append_row(args.results, row)
            rules = [one.rule + " FAULT" * bool(one.fault) for one in row.tried]
            print(problem, "skipped" if row.skipped else ", ".join(rules), flush=True)
    tried = [one for row in rows for one in row.tried]
    faults, skipped = sum(bool(one.fault) for one in tried), sum(bool(row.skipped) for row in rows)
    print(f"{len(rows)} problems, {skipped} skipped; {len(tried)} trials, {faults} with a fault.")
    sys.exit(bool(faults))


def _row(args: argparse.Namespace, problem: str) -> Row:
    start, runs, tried = time.monotonic(), list[Iterator[Tried]](), list[Tried]()
    skipped = fault(lambda: runs.extend(_set_up(args, problem)))
    if crash := fault(lambda: tried.extend(itertools.chain(*runs))):
        tried.append(Tried("propose", "", crash))
    return Row(problem, args.variant, tried, skipped, round(time.monotonic() - start, 1))


def _set_up(args: argparse.Namespace, problem: str) -> list[Iterator[Tried]]:
    """A run for each graph, not yet started."""
    precision = {"matmul": "tf32" if args.variant == "tf32" else "ieee", "conv": "tf32"}
    environment = Environment("cuda", "H100", "sm_90", torch.__version__, triton.__version__, precision, args.frozen)
    with tempfile.TemporaryDirectory() as folder:
        if problem in MODELS:
            spec = getattr(models, problem)("meta")
        else:
            ref = problem_case(args.kernelbench, problem, args.variant, "meta", Path(folder)).spec
            if args.size == "small":
                return [small.rehearse(*graph, environment) for graph in small.graphs_of(ref)]
            spec = load_spec(ref, seed=0)
    return [full.rehearse(source, environment) for source in full.sources_of(spec)]


if __name__ == "__main__":
    main()
