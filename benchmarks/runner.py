"""Running cases side by side on one device, and the flags that both benchmarks share."""

import argparse
import asyncio
import contextlib
import hashlib
import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from benchmarks.rows import Machine, Row, append_row, read_rows
from benchmarks.schedule import GB, Size, Task, next_task
from benchmarks.sets import VARIANTS, Case
from benchmarks.steps import LEAST_LIMIT, Setup, Steps

_USABLE = 0.92
# A case holds the device for about a fifth of its own time. More cases than this finish no sooner: they only wait.
_MOST_JOBS = 7


def add_flags(parser: argparse.ArgumentParser, variants: Sequence[str]) -> None:
    add = parser.add_argument
    add("--variant", action="append", choices=variants, help=f"may be repeated; by default {variants[0]}")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--jobs", type=_positive(int), help=f"the most cases at once; by default up to {_MOST_JOBS}")
    add("--memory", type=_positive(float), metavar="GB", help="what estimates may add up to; by default the device's")
    add("--limit", type=_positive(float), metavar="SECONDS", help=f"for a case; by default {LEAST_LIMIT} or more")
    add("--budget", type=_positive(float), default=math.inf, metavar="SECONDS", help="for the run; the rest waits")
    add("--verify", action="store_true", help="also run `kopt verify` on each bundle")
    add("--keep", type=Path, metavar="DIR", help="a folder for the bundles and logs")
    add("--scratch", type=Path, metavar="DIR", help="keeps the compilers' caches for other variants in later runs")
    add("--commit", help="what to record where git cannot tell")
    add("--plan", action="store_true", help="only size the cases and print the queue, which needs no GPU")


def run(args: argparse.Namespace, make_cases: Callable[[Path], list[Case]]) -> None:
    """`make_cases` is given a folder for SPEC files."""
    end = time.monotonic() + args.budget
    args.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kopt-benchmark-") as temporary:
        cases = make_cases(Path(temporary))
        if args.plan:
            for task in _queue(cases, args.results):
                print(f"{task.case.name}: about {task.seconds:.0f} s, {task.held / GB:.0f}+{task.spike / GB:.0f} GB")
            return
        scratch = (args.scratch or Path(temporary)).absolute()
        _cache_bytecode(scratch / "bytecode")
        machine, memory = _machine(args.device, args.commit)
        queue = _queue(cases, args.results)
        keep = (args.keep or scratch).absolute()
        keep.mkdir(parents=True, exist_ok=True)
        with _reserved_cores() as quiet:
            jobs = args.jobs or max(1, min(_MOST_JOBS, 2 * machine.cores // 3))
            setup = Setup(machine, scratch, keep, args.limit, quiet, args.verify, jobs)
            memory = args.memory * GB if args.memory else memory

            def start(task: Task) -> Steps:
                timed = (row for row in _rows(args.results) if row.variant == "float32" and row.times)
                return Steps(task, setup, next((row for row in timed if row.problem == task.case.problem), None))

            left = asyncio.run(drain(queue, start, args.results, jobs, memory, end))
    if left:
        print(f"{len(left)} cases are left. The same command goes on with them: {' '.join(left)}", file=sys.stderr)


async def drain(
    queue: Sequence[Task], start: Callable[[Task], Steps], results: Path, jobs: int, memory: float, end: float
) -> list[str]:
    """Writes each row as it comes, and returns the cases that the run's end, or a signal, left without one."""
    waiting, running = list(queue), dict[asyncio.Task[Row], tuple[Task, Steps]]()
    crowd: dict[int, int] = {}
    shares = dict.fromkeys((task.rank for task in queue), 0.0)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    stopped = asyncio.create_task(stop.wait())
    try:
        while not stop.is_set() and (left := end - time.monotonic()) > 0:
            tasks = [task for task, _ in running.values()]
            crowd |= {task.rank: max(len(tasks), crowd.get(task.rank, 0)) for task in tasks}
            # An idle device may as well try what is not expected to finish.
            if len(tasks) < jobs and (task := next_task(waiting, tasks, memory, left if tasks else math.inf)):
                waiting.remove(task)
                steps = start(task)
                running[asyncio.create_task(steps.measure())] = task, steps
                continue
            if not running:
                break
            since = time.monotonic()
            await asyncio.wait([stopped, *running], timeout=min(left, 3600), return_when=asyncio.FIRST_COMPLETED)
            each = (time.monotonic() - since) / len(tasks)
            shares |= {task.rank: shares[task.rank] + each for task in tasks}
            for future in [future for future in running if future.done()]:
                task, steps = running.pop(future)
                device_s = round(shares[task.rank], 1)
                row = structs.replace(future.result(), side_by_side=crowd.pop(task.rank), device_s=device_s)
                if steps.short_of_memory and row.side_by_side > 1 and not task.cramped:
                    waiting.insert(0, structs.replace(task, cramped=True))
                    print(f"{task.case.name}: out of memory, so it runs again with more", file=sys.stderr)
                    continue
                append_row(results, row)
                waiting = [other for other in waiting if not _stand_in(row, other.case, results)]
                about = ", ".join(row.rules) if row.outcome == "optimised" else row.cause
                print(f"{task.case.name}: {row.speedup:.2f}x, {row.outcome}, {row.wall_s} s: {about}", file=sys.stderr)
    finally:
        for unfinished in (stopped, *running):
            unfinished.cancel()
        await asyncio.gather(stopped, *running, return_exceptions=True)
    return [task.case.name for task in (*(task for task, _ in running.values()), *waiting)]


def _rows(results: Path) -> list[Row]:
    return read_rows(results, Row) if results.exists() else []


def _unmeasured(cases: Sequence[Case], results: Path) -> list[Case]:
    rows = _rows(results)
    done = {(row.problem, row.variant) for row in rows}
    left = [case for case in cases if (case.problem, case.variant) not in done]
    return [case for case in left if not any(_stand_in(row, case, results) for row in rows)]


def _stand_in(row: Row, case: Case, results: Path) -> bool:
    """Writes a float32 row again for a variant of its problem that cannot differ, and says whether it did."""
    variant = VARIANTS[case.variant]
    alike = row.invariant and variant.options == VARIANTS["float32"].options and not variant.live
    if stands := alike and (row.problem, row.variant) == (case.problem, "float32"):
        append_row(results, structs.replace(row, variant=case.variant, device_s=0.0))
    return stands


def _queue(cases: Sequence[Case], results: Path) -> list[Task]:
    """Of the cases without a row, the intricate ones, and then variant by variant, the longest first.

    Sizes are kept beside the results, so `--plan` saves the GPU's time.
    """
    path = results.with_suffix(".sizes")
    sizes: dict[str, Size] = {}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        sizes = msgspec.json.decode(path.read_bytes(), type=dict[str, Size])
    tasks = []
    for case in _unmeasured(cases, results):
        file = Path(case.spec.text)
        content = file.read_bytes() if file.suffix == ".py" else repr((file, case.spec.args.get("tiny"))).encode()
        key = hashlib.sha256(content).hexdigest()[:16]
        if key not in sizes:
            from benchmarks.sizing import measure_size

            sizes[key] = measure_size(case.spec)
        tasks.append(Task(case, sizes[key]))
    path.write_bytes(msgspec.json.encode(sizes))
    variants = list(dict.fromkeys(case.variant for case in cases))
    tasks.sort(key=lambda task: (not task.intricate, variants.index(task.case.variant), -task.seconds))
    return [structs.replace(task, rank=rank) for rank, task in enumerate(tasks)]


def _cache_bytecode(folder: Path) -> None:
    """Some images hold no bytecode and write none, so that each of hundreds of processes would compile torch anew."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(folder)
        sys.dont_write_bytecode = False


def _machine(device: str, commit: str | None) -> tuple[Machine, float]:
    """With the bytes that cases may use."""
    import torch
    import triton

    if device == "cpu":
        card, memory = "CPU", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    elif torch.cuda.is_available():
        card, memory = torch.cuda.get_device_name(), torch.cuda.get_device_properties().total_memory
    else:
        raise SystemExit("torch finds no GPU. Run `kopt doctor` to see why, or give --device cpu.")
    cores = len(os.sched_getaffinity(0))
    return Machine(card, cores, str(torch.__version__), triton.__version__, commit or _commit()), _USABLE * memory


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


@contextlib.contextmanager
def _reserved_cores() -> Iterator[tuple[int, ...]]:
    """Keeps one core and its other hardware thread free of builds, where there are enough."""
    cores = os.sched_getaffinity(0)
    quiet = {max(cores)}
    with contextlib.suppress(OSError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{max(cores)}/topology/thread_siblings_list").read_text()
        quiet |= cores & set(map(int, siblings.replace("-", ",").split(",")))
    quiet = quiet if len(cores) >= 4 * len(quiet) else set()
    os.sched_setaffinity(0, cores - quiet)
    try:
        yield tuple(sorted(quiet))
    finally:
        os.sched_setaffinity(0, cores)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number
