"""The speed benchmark's command."""

import asyncio
import math
import tempfile
import time
from pathlib import Path

import click

from benchmarks.jsonl import read_rows
from benchmarks.speed import cases, machine
from benchmarks.speed.measurement import LEAST_LIMIT, Measurement, Setup
from benchmarks.speed.rows import Row
from benchmarks.speed.runner import make_queue, run_queue
from benchmarks.speed.schedule import GB, Task
from benchmarks.speed.sets import PROBLEM_VARIANTS, REAL, SETS, VARIANTS

# A case holds the device for about a fifth of its own time. More cases than this finish no sooner: they only wait.
_MOST_JOBS = 7
_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(0, min_open=True)


@click.command(epilog=f"Sets: {', '.join(SETS)}.")
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True)
@click.option("--kernelbench", type=_FOLDER, help="A checkout of KernelBench. The real models need none.")
@click.option("--variant", "variants", multiple=True, type=click.Choice(PROBLEM_VARIANTS), default=["float32"])
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--tiny", is_flag=True, help="Shrink the real models, to try the benchmark on a CPU.")
@click.option("--jobs", type=click.IntRange(1), help=f"The most cases at once; by default up to {_MOST_JOBS}.")
@click.option("--memory", type=_POSITIVE, metavar="GB", help="What estimates may add up to; by default the device's.")
@click.option("--limit", type=_POSITIVE, metavar="SECONDS", help=f"For a case; by default {LEAST_LIMIT} or more.")
@click.option("--budget", type=_POSITIVE, default=math.inf, metavar="SECONDS", help="For the run; the rest waits.")
@click.option("--verify", is_flag=True, help="Also run `kopt verify` on each bundle.")
@click.option("--keep", type=_FOLDER, help="A folder for the bundles and logs.")
@click.option("--scratch", type=_FOLDER, help="Keeps the compilers' caches and finished builds for later runs.")
@click.option("--llm-model", help="Who writes the replies to the agents' batch files.")
@click.option("--commit", help="What to record where git cannot tell.")
@click.option("--plan", is_flag=True, help="Only size the cases and print the queue, which needs no GPU.")
def main(
    results: Path,
    names: tuple[str, ...],
    kernelbench: Path | None,
    variants: tuple[str, ...],
    device: str,
    tiny: bool,
    jobs: int | None,
    memory: float | None,
    limit: float | None,
    budget: float,
    verify: bool,
    keep: Path | None,
    scratch: Path | None,
    llm_model: str | None,
    commit: str | None,
    plan: bool,
) -> None:
    """Builds each case with the rules, times its bundle afresh against torch.compile, and adds a row to RESULTS.

    NAMES are problems such as 2-12, real models such as bert, or sets. A name may have its own variant, as in
    panel:tf32; a problem without one is run in each --variant. Cases that RESULTS already holds are skipped.
    """
    end = time.monotonic() + budget
    pairs = cases.expand(names, variants)
    if any(VARIANTS[variant].agents for _, variant in pairs) and not (plan or (llm_model and scratch)):
        raise click.UsageError("The agents' search goes on over several runs. Give --llm-model, and --scratch for it.")
    results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kopt-benchmark-") as temporary:
        chosen = []
        for name, variant in pairs:
            if name in REAL:
                chosen.append(cases.model_case(name, variant, device, tiny))
            elif kernelbench:
                chosen.append(cases.problem_case(kernelbench, name, variant, device, Path(temporary)))
            else:
                raise click.UsageError(f"{name} is none of {', '.join(REAL)}. For a problem, give --kernelbench.")
        if plan:
            for task in make_queue(chosen, results):
                print(f"{task.case.name}: about {task.seconds:.0f} s, {task.held / GB:.0f}+{task.spike / GB:.0f} GB")
            return
        scratch = (scratch or Path(temporary)).absolute()
        machine.cache_bytecode(scratch / "bytecode")
        this, usable = machine.describe(device, commit)
        queue = make_queue(chosen, results)
        keep = (keep or scratch).absolute()
        keep.mkdir(parents=True, exist_ok=True)
        jobs = jobs or max(1, min(_MOST_JOBS, 2 * this.cores // 3))
        setup = Setup(this, scratch, keep, limit, verify, jobs, llm_model)

        def start(task: Task) -> Measurement:
            timed = (row for row in read_rows(results, Row) if row.variant == "float32" and row.times)
            return Measurement(task, setup, next((row for row in timed if row.problem == task.case.problem), None))

        left: list[str] = []
        # Beside builds, a cold torch.compile would wait for them at each of its tuner's hundreds of measurements.
        for builds in (False, True):
            tasks = [task for task in queue if VARIANTS[task.case.variant].builds == builds]
            room = memory * GB if memory else usable
            left += asyncio.run(run_queue(tasks, start, results, jobs, room, -math.inf if left else end))
    if left:
        click.echo(f"{len(left)} cases are left. The same command goes on with them: {' '.join(left)}", err=True)


if __name__ == "__main__":
    main()
