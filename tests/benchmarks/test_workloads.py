"""The harness of the benchmark of whole workloads, with a stand-in for each step."""

from click.testing import CliRunner
from msgspec import structs

from benchmarks.serving import workloads

MS = {"live": 2.0, "frozen": 1.5, "eager": 9.0, "compile": 4.0, "compile-graphs": 3.0}


def test_a_run_resumes_retries_failures_and_compares_with_the_fastest_baseline(tmp_path, monkeypatch):
    steps, failing = [], {"build"}

    def run_step(row, run):
        steps.append(row.step)
        if row.step in failing:
            raise RuntimeError("no luck")
        if row.step == "build":
            run.bundle(row).touch()
        return structs.replace(row, ms=(MS[row.step],) if row.step in MS else ())

    def run():
        steps.clear()
        flags = f"--case bert --device cpu --tiny --commit abc --work-dir {tmp_path}"
        return CliRunner().invoke(workloads.main, [str(tmp_path / "rows.jsonl"), *flags.split()])

    monkeypatch.setattr(workloads, "run_step", run_step)
    monkeypatch.setattr(workloads, "_in_new_process", workloads._guarded)
    first = run()
    assert (first.exit_code, sorted(steps)) == (1, ["build", "compile", "compile-graphs", "eager"])
    assert "build failed" in first.stdout and "no luck" in (tmp_path / "rows.jsonl").read_text()
    failing.clear()
    second = run()
    assert (second.exit_code, steps[0], sorted(steps[1:])) == (0, "build", ["frozen", "live", "verify"])
    assert "live speedup 1.50x, frozen speedup 2.00x" in second.stdout
    assert (run().exit_code, steps) == (0, [])
