"""The harness of the benchmark of whole workloads, with a stand-in for each step."""

import contextlib

from click.testing import CliRunner
from msgspec import structs

from benchmarks.serving import workload_steps, workloads

MS = {"live": 2.0, "frozen": 1.5, "eager": 9.0, "compile": 4.0, "compile-graphs": 3.0}


def test_a_run_resumes_retries_failures_and_compares_with_the_fastest_baseline(tmp_path, monkeypatch):
    steps, timed, failing = [], [], {"build"}

    def run_step(row, run):
        steps.append(row.step)
        if row.step in failing:
            raise RuntimeError("no luck")
        if row.step == "build":
            run.bundle(row).touch()
        return row

    def time_once(row, run):
        timed.append(row.step)
        return structs.replace(row, ms=(*row.ms, MS[row.step]))

    def run():
        steps.clear()
        timed.clear()
        flags = f"--case bert --device cpu --tiny --commit abc --work-dir {tmp_path}"
        return CliRunner().invoke(workloads.main, [str(tmp_path / "rows.jsonl"), *flags.split()])

    monkeypatch.setattr(workload_steps, "start", run_step)
    monkeypatch.setattr(workload_steps, "time_once", time_once)
    monkeypatch.setattr(workload_steps, "own_process", lambda: contextlib.nullcontext(workload_steps.guarded))
    first = run()
    assert (first.exit_code, sorted(steps)) == (1, ["build", "compile", "compile-graphs", "eager"])
    assert "build failed" in first.stdout and "no luck" in (tmp_path / "rows.jsonl").read_text()
    failing.clear()
    second = run()
    assert (second.exit_code, sorted(steps)) == (0, sorted(["build", "verify", *MS]))
    assert steps.index("build") < min(map(steps.index, ("verify", "live", "frozen")))
    assert sorted(timed[:5]) == sorted(MS) and timed == timed[:5] * 7  # in turn
    assert "live speedup 1.50x, frozen speedup 2.00x" in second.stdout
    assert (run().exit_code, steps) == (0, [])
