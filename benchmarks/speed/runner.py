"""The queue of cases, and running them side by side on one device."""

import asyncio
import contextlib
import hashlib
import math
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from benchmarks.jsonl import append_row, read_rows
from benchmarks.speed.measurement import Measurement
from benchmarks.speed.rows import Row
from benchmarks.speed.schedule import Size, Task, next_task
from benchmarks.speed.sets import Case
from kopt.errors import BatchPending


def make_queue(cases: Sequence[Case], results: Path) -> list[Task]:
    """Of the cases without a row, the deep ones, and then variant by variant, the longest first.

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
            from benchmarks.speed.sizing import measure_size

            sizes[key] = measure_size(case.spec)
        tasks.append(Task(case, sizes[key]))
    path.write_bytes(msgspec.json.encode(sizes))
    variants = list(dict.fromkeys(case.variant for case in cases))
    tasks.sort(key=lambda task: (not task.is_deep, variants.index(task.case.variant), -task.seconds))
    return [structs.replace(task, rank=rank) for rank, task in enumerate(tasks)]


async def run_queue(
    queue: Sequence[Task], start: Callable[[Task], Measurement], results: Path, jobs: int, memory: float, end: float
) -> list[str]:
    """Writes each row as it comes, and returns the cases that are left without one."""
    waiting, running = list(queue), dict[asyncio.Task[Row], tuple[Task, Measurement]]()
    crowd, unanswered = dict[int, int](), list[Task]()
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
                measurement = start(task)
                running[asyncio.create_task(measurement.measure())] = task, measurement
                continue
            if not running:
                break
            since = time.monotonic()
            await asyncio.wait([stopped, *running], timeout=min(left, 3600), return_when=asyncio.FIRST_COMPLETED)
            each = (time.monotonic() - since) / len(tasks)
            shares |= {task.rank: shares[task.rank] + each for task in tasks}
            for future in [future for future in running if future.done()]:
                task, measurement = running.pop(future)
                if isinstance(pending := future.exception(), BatchPending):
                    unanswered.append(task)
                    print(f"{task.case.name}: {pending}", file=sys.stderr)
                    continue
                device_s = round(shares[task.rank], 1)
                row = structs.replace(future.result(), side_by_side=crowd.pop(task.rank), device_s=device_s)
                if measurement.short_of_memory and row.side_by_side > 1 and not task.is_retry:
                    waiting.insert(0, structs.replace(task, is_retry=True))
                    print(f"{task.case.name}: out of memory, so it runs again with more", file=sys.stderr)
                    continue
                append_row(results, row)
                waiting = [other for other in waiting if not _copy_invariant_row(row, other.case, results)]
                print(f"{task.case.name}: {_summary(row)}", file=sys.stderr)
    finally:
        for unfinished in (stopped, *running):
            unfinished.cancel()
        await asyncio.gather(stopped, *running, return_exceptions=True)
    return [task.case.name for task in (*(task for task, _ in running.values()), *unanswered, *waiting)]


def _summary(row: Row) -> str:
    if row.torch_compile:
        return f"{row.torch_compile.compile_s} s"
    if row.outcome == "compiled":
        return f"{row.busy_s} s"
    about = ", ".join(row.rules) if row.outcome == "optimised" else row.cause
    return f"{row.speedup:.2f}x, {row.outcome}, {row.wall_s} s: {about}"


def _unmeasured(cases: Sequence[Case], results: Path) -> list[Case]:
    rows = read_rows(results, Row)
    done = {(row.problem, row.variant) for row in rows}
    left = [case for case in cases if (case.problem, case.variant) not in done]
    return [case for case in left if not any(_copy_invariant_row(row, case, results) for row in rows)]


def _copy_invariant_row(row: Row, case: Case, results: Path) -> bool:
    """Writes a float32 row again for a variant of its problem that cannot differ, and says whether it did."""
    alike = row.invariant and case.variant in ("tf32", "vendor-keep")
    if stands := alike and (row.problem, row.variant) == (case.problem, "float32"):
        append_row(results, structs.replace(row, variant=case.variant, device_s=0.0))
    return stands
