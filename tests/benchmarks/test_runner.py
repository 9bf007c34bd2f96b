"""Admission, the rolling pool and a case's steps, with stand-ins for the processes."""

import asyncio
import math
import os
import signal
from types import SimpleNamespace

import msgspec
import pytest
from bundles import sample_bundle
from msgspec import structs

from benchmarks.jsonl import read_rows
from benchmarks.speed.measurement import Measurement, Setup
from benchmarks.speed.rows import Machine, Row, Times
from benchmarks.speed.runner import run_queue
from benchmarks.speed.schedule import GB, Size, Task, next_task
from benchmarks.speed.sets import Case
from kopt.bundle.writer import write_bundle
from kopt.spec import SpecRef

MACHINE = Machine("A card", 16, "2.11", "3.6")


def task(problem, gigabytes=0, rank=0, variant="float32", graphs=None):
    """It holds 3 GB and twice `gigabytes`."""
    size = Size(inputs=2 * gigabytes * GB, weights=0, outputs=0, largest=0, ops=1, distinct=1, pointwise=True)
    return Task(Case(problem, variant, SpecRef("model.py", "cuda"), graphs), size, rank)


def test_bulky_cases_go_first_and_each_fits_where_the_last_one_was():
    small, bulky, bulkier = task("a", 1), task("b", 30, 1), task("c", 35, 2)
    assert next_task([small, bulky, bulkier], [], 80 * GB, math.inf) is bulkier
    assert next_task([small, bulky], [bulkier], 80 * GB, math.inf) is small
    assert next_task([task("d"), bulky], [small], 80 * GB, math.inf) is bulky


def test_bulky_cases_crowd_out_neither_deep_networks_nor_all_the_rest():
    small, (*running, bulky) = task("a", 1), (task(name, 24, rank) for rank, name in enumerate("bcd"))
    deep = structs.replace(small, size=structs.replace(small.size, distinct=200))
    assert next_task([deep, bulky], [], 80 * GB, math.inf) is deep
    assert next_task([small, bulky], running, 150 * GB, math.inf) is small
    assert next_task([small, bulky], running[:1], 150 * GB, math.inf) is bulky


def test_a_case_that_needs_the_whole_device_holds_up_no_other():
    long, huge, small = task("a"), task("b", 100, 1), task("c", 1, 2)
    assert next_task([huge, small], [long], 80 * GB, math.inf) is small


def test_a_case_too_large_for_the_estimate_runs_alone():
    huge = task("a", 100)
    assert next_task([huge], [], 80 * GB, math.inf) is huge
    assert next_task([task("b")], [huge], 80 * GB, math.inf) is None


def test_what_cannot_finish_in_time_or_would_share_a_cache_waits():
    long, again, short = task("a", 10), task("b", variant="tf32"), task("c")
    assert next_task([long, again, short], [task("b")], 80 * GB, short.seconds) is short


def test_a_later_variant_waits_for_the_first_even_if_only_it_would_fit():
    first, later = task("a", 35), task("a", rank=1, variant="vendor-keep")
    assert next_task([first, later], [task("b", 10)], 80 * GB, math.inf) is None


def test_the_variants_of_a_deep_problem_run_at_once_and_each_starts_cold(tmp_path):
    size = msgspec.structs.replace(task("a").size, distinct=200)
    first, later = (Task(task("a", variant=variant).case, size) for variant in ("float32", "tf32"))
    assert next_task([later], [first], 80 * GB, math.inf) is later
    rows = [
        asyncio.run(Measurement(one, Setup(MACHINE, tmp_path, tmp_path, limit=1e-3)).measure())
        for one in (first, later)
    ]
    assert [row.cold for row in rows] == [True, True]
    same_baseline = Task(task("a", variant="vendor-keep").case, size)
    assert next_task([same_baseline], [first], 80 * GB, math.inf) is None


@pytest.mark.parametrize(
    ("ops", "inputs", "conv", "guess"),
    [(40, 10**7, 4e11, True), (40, 10**9, 4e11, False), (40, 10**7, 4e12, False), (3, 10**3, 0, False)],
)
def test_cuda_graphs_are_the_guess_for_many_short_launches_on_small_inputs(ops, inputs, conv, guess):
    assert Size(inputs, 0, 0, 0, ops, ops, {"conv": int(conv)}).likes_cuda_graphs == guess


class Scripted:
    """A measurement that awaits `script(task)`, which says whether memory ran out."""

    def __init__(self, task, script):
        self.task, self.script = task, script

    async def measure(self):
        self.short_of_memory = await self.script(self.task)
        return Row(problem=self.task.case.problem, variant="float32", outcome="fallback", machine=MACHINE)


def run_pool(results, problems, script, jobs=2):
    queue = [task(problem, rank=rank) for rank, problem in enumerate(problems)]
    pool = run_queue(queue, lambda task: Scripted(task, script), results, jobs, 80 * GB, math.inf)
    return asyncio.run(asyncio.wait_for(pool, 60))


def test_the_pool_rolls_past_a_slow_case_and_a_signal_loses_no_finished_row(tmp_path):
    results = tmp_path / "results.jsonl"

    async def script(task):
        if task.case.problem == "d":
            assert [row.problem for row in read_rows(results, Row)] == ["b", "c"]
            os.kill(os.getpid(), signal.SIGTERM)
        if task.case.problem in "ad":
            await asyncio.Event().wait()

    assert run_pool(results, "abcde", script) == ["a.float32", "d.float32", "e.float32"]
    assert [(row.problem, row.side_by_side) for row in read_rows(results, Row)] == [("b", 2), ("c", 2)]


def test_an_invariant_row_spares_the_variants_that_are_still_waiting(tmp_path):
    results, built = tmp_path / "results.jsonl", []

    def start(task):
        async def measure():
            problem, variant = task.case.problem, task.case.variant
            built.append(task.case.name)
            return Row(problem=problem, variant=variant, outcome="fallback", invariant=problem == "a", machine=MACHINE)

        return SimpleNamespace(measure=measure, short_of_memory=False)

    cases = [(problem, variant) for variant in ("float32", "tf32", "full") for problem in "ab"]
    queue = [task(problem, rank=rank, variant=variant) for rank, (problem, variant) in enumerate(cases)]
    assert asyncio.run(run_queue(queue, start, results, 2, 80 * GB, math.inf)) == []
    assert sorted(built) == ["a.float32", "a.full", "b.float32", "b.full", "b.tf32"]
    assert sorted((row.problem, row.variant) for row in read_rows(results, Row)) == sorted(cases)


def test_cases_split_the_time_that_they_share_and_a_second_try_adds_to_the_first(tmp_path, monkeypatch):
    now, retried = [0.0], asyncio.Event()
    monkeypatch.setattr("benchmarks.speed.runner.time", SimpleNamespace(monotonic=lambda: now[0]))

    async def script(task):
        if task.case.problem == "b":
            await retried.wait()
            return False
        now[0] += 4 if task.is_retry else 10
        if task.is_retry:
            retried.set()
        return not task.is_retry

    run_pool(tmp_path / "results.jsonl", "ab", script)
    assert {row.problem: row.device_s for row in read_rows(tmp_path / "results.jsonl", Row)} == {"a": 7, "b": 7}


def test_a_case_that_ran_out_of_memory_beside_others_gets_one_more_try(tmp_path):
    tries = []

    async def script(task):
        tries.append((task.case.problem, task.is_retry))
        return task.case.problem == "a"

    assert run_pool(tmp_path / "results.jsonl", "abc", script) == []
    assert sorted(tries) == [("a", False), ("a", True), ("b", False), ("c", False)]
    assert sorted(row.problem for row in read_rows(tmp_path / "results.jsonl", Row)) == ["a", "b", "c"]


@pytest.mark.parametrize(("other_ms", "builds"), [(None, [False]), (1.98, [False]), (1.0, [False, True])])
def test_the_bundle_is_built_again_if_the_baseline_is_faster_with_cuda_graphs(tmp_path, other_ms, builds):
    built = []

    class Pretending(Measurement):
        async def _python(self, step, module, *arguments):
            if step == "build":
                built.append("--compile-option=triton.cudagraphs=true" in arguments)
                write_bundle(sample_bundle(), arguments[arguments.index("-o") + 1])
                return b""
            ms, other = (other_ms, None) if built[-1] else (2.0, other_ms)
            return msgspec.json.encode(Times(ms, 0.5, ms / 0.5, (0, 9), 0, other_baseline_ms=other))

    row = asyncio.run(Pretending(task("a", 1), Setup(MACHINE, tmp_path, tmp_path, 60)).measure())
    assert built == builds
    assert (row.cuda_graphs, row.speedup) == (builds[-1], 2 if builds[-1] else 4)


@pytest.mark.parametrize(
    ("variant", "replaced", "tries_other"),
    [("vendor-keep", False, []), ("vendor-keep", True, [False]), ("tf32", False, [True])],
)
def test_what_the_float32_row_settled_is_not_timed_again(tmp_path, variant, replaced, tries_other):
    asked, times = [], Times(2.0, 1.0, 2.0, (1, 3), 0)

    class Pretending(Measurement):
        async def _build(self, graphs):
            self._found |= {"cuda_graphs": graphs, "rules": ("a_rule",) * replaced}

        async def _time(self, try_other):
            asked.append(try_other)
            return times

    usual = Row(problem="a", variant="float32", outcome="optimised", cuda_graphs=True, times=times, machine=MACHINE)
    steps = Pretending(task("a", 1, variant=variant), Setup(MACHINE, tmp_path, tmp_path, 60), usual)
    row = asyncio.run(steps.measure())
    assert asked == tries_other
    assert (row.cuda_graphs, row.outcome) == (True, "optimised" if replaced else "fallback")


def test_a_long_case_gets_more_time_the_more_cases_it_waits_for(tmp_path):
    long = task("a", 100)
    limits = [Measurement(long, Setup(MACHINE, tmp_path, tmp_path, None, jobs=jobs))._limit for jobs in (1, 4, 12)]
    assert limits == [round(times * long.seconds) for times in (4, 4, 12)]


def test_a_time_out_and_a_failure_are_rows_and_name_no_folder(tmp_path):
    late = asyncio.run(Measurement(task("a"), Setup(MACHINE, tmp_path, tmp_path, limit=1e-3)).measure())
    assert (late.outcome, late.cause, late.cold) == ("timeout", "build: past the limit of 0.001 s", True)
    missing = Task(Case("a", "tf32", SpecRef(str(tmp_path / "gone.py"), "cpu")), task("a").size)
    failed = asyncio.run(Measurement(missing, Setup(MACHINE, tmp_path, tmp_path, limit=300)).measure())
    assert (failed.outcome, failed.speedup, failed.cold) == ("failed", 1, False)
    assert failed.cause.startswith("build exited with 2: kopt: The SPEC file gone.py does not exist")
