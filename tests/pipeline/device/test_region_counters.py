import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from ncu_report import REPORT

from kopt.capture import tensor_files
from kopt.capture.schema import Settings, Target
from kopt.graph.environment import environment
from kopt.graph.trace import trace_function
from kopt.pipeline.device import region_counters
from kopt.pipeline.device.jobs import CountRegion
from kopt.pipeline.device.schema import RegionInputs
from kopt.profile import ncu
from kopt.workers import job
from kopt.workers.pool import Pool

SOURCE = """
import torch
import triton
import triton.language as tl

CONFIGS = [{"WARPS": 4}, {"WARPS": 2}]

@triton.jit
def plain_copy(x, y, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + i)
    tl.store(y + i, row - tl.max(row, 0))

def run(x, *, WARPS):
    y = torch.empty_like(x)
    plain_copy[(x.shape[0],)](x, y, x.shape[1], num_warps=WARPS)
    return y
"""

# Takes ncu's arguments, really runs the target, and prints the recorded report.
FAKE_NCU = """
import argparse, json, os, pathlib, subprocess, sys

parser = argparse.ArgumentParser()
for flag in "set clock-control profile-from-start launch-count import page print-units print-metric-name".split():
    parser.add_argument("--" + flag)
parser.add_argument("-o")
parser.add_argument("-f", action="store_true")
parser.add_argument("--csv", action="store_true")
parser.add_argument("target", nargs=argparse.REMAINDER)
given = vars(parser.parse_args())
here = pathlib.Path(__file__).parent
assert os.environ["LC_ALL"] == "C"
if given["import"]:
    print(pathlib.Path(given["import"]).read_text())
elif code := subprocess.run(given["target"]).returncode:
    print(f"==ERROR== The application returned an error code ({code}).")
    sys.exit(code)
else:
    (here / "given.json").write_text(json.dumps(given))
    pathlib.Path(given["o"] + ".ncu-rep").write_text((here / "report.csv").read_text())
"""


def request(folder, source=SOURCE, columns=64, use_ncu=True, device="cpu"):
    x = torch.randn(4, columns, device=device)
    tensor_files.write(tensor_files.raw_bytes(x).cpu(), str(folder / "x"))
    graph = trace_function(lambda x: x - x.amax(1, keepdim=True), [x])
    region = RegionInputs(Target(environment(x.device), 0), Settings({}, 0, None), graph, (str(folder / "x"),))
    return CountRegion(region, source, source and ({"WARPS": 2}, {}), use_ncu)


@dataclass
class Waits:
    depth: int = 0
    retired: bool = False

    def waiting(self, change):
        self.depth += change

    def stage(self, name): ...

    def retire(self):
        self.retired = True


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script named ncu first on PATH, and lets a CPU region reach it."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    monkeypatch.setattr(region_counters, "_on_gpu", lambda region: True)
    monkeypatch.setattr(region_counters, "_refusal", "")

    def install(script, interpreter="/bin/sh"):
        (tmp_path / "ncu").write_text(f"#!{interpreter}\n{script}\n")
        (tmp_path / "ncu").chmod(0o755)

    return install


def test_the_target_runs_a_candidate_under_ncu_and_takes_the_lock_itself(tmp_path, install):
    install(FAKE_NCU, sys.executable)
    asked = request(tmp_path)
    (compiled,) = request(tmp_path, use_ncu=False).execute().kernels
    report = REPORT.read_text().replace('"register/thread","18"', f'"register/thread","{compiled.registers}"')
    (tmp_path / "report.csv").write_text(report)
    counters = asked.execute()
    assert (counters.source, counters.note) == ("ncu", "")
    assert [(k.duration_us, k.spilled_bytes) for k in counters.kernels[:2]] == [(127.232, None), (30.816, 0)]
    given = json.loads((tmp_path / "given.json").read_text())
    assert (given["launch_count"], given["profile_from_start"], given["clock_control"]) == ("12", "off", "none")
    assert (tmp_path / "kopt-cpu.lock").exists() and not Path(given["o"]).parent.exists()


def test_a_target_that_fails_is_quoted_without_paths(tmp_path, install):
    install(FAKE_NCU, sys.executable)
    asked = request(tmp_path, source=None)
    (tmp_path / "x").unlink()
    counters = asked.execute()
    assert (counters.source, counters.kernels) == ("compiler", ())
    assert "FileNotFoundError" in counters.note and "/" not in counters.note


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo '==ERROR== ERR_NVGPUCTRPERM - The user does not have permission'; exit 1", "ERR_NVGPUCTRPERM"),
        ("echo '==ERROR== Failed to initialize the profiler: LibraryNotLoaded'; exit 9", "LibraryNotLoaded"),
        ("echo '==PROF== Connected'; echo '==WARNING== No kernels were profiled.'", "No kernels were profiled"),
        ("echo '==ERROR== Cannot open /var/lock/nsight-compute-lock'; exit 1", "Cannot open nsight-compute-lock"),
        ("kill -SEGV $$", "no output"),
    ],
)
def test_a_failure_of_ncu_gives_the_compiler_s_figures_and_the_cause(tmp_path, install, script, cause):
    install(script)
    counters = request(tmp_path).execute()
    assert counters.source == "compiler" and cause in counters.note and "/" not in counters.note
    assert [(k.name, k.spilled_bytes, k.block) for k in counters.kernels] == [("plain_copy", 0, "(64, 1, 1)")]


@pytest.mark.parametrize(("message", "runs"), [("ERR_NVGPUCTRPERM", 1), ("LaunchFailed", 2)])
def test_only_a_lasting_refusal_is_remembered(tmp_path, install, message, runs):
    install(f"echo run >> {tmp_path}/runs; echo '==ERROR== {message}'; exit 1")
    asked = request(tmp_path, source=None)
    assert asked.execute() == asked.execute()
    assert (tmp_path / "runs").read_text().count("run") == runs


def test_ncu_has_its_own_limit_and_the_job_s_clock_stops_meanwhile(tmp_path, install, monkeypatch):
    install("exec sleep 60")
    waits, depths, profile = Waits(), [], ncu.profile
    monkeypatch.setattr(job, "_reporter", waits)
    monkeypatch.setattr(region_counters, "_NCU_SECONDS", 0.05)
    monkeypatch.setattr(ncu, "profile", lambda *args: depths.append(waits.depth) or profile(*args))
    assert "did not finish" in request(tmp_path, source=None).execute().note
    assert (depths, waits) == ([1], Waits(0, retired=True))


def test_the_target_s_alarm_ends_it_but_not_while_it_waits_for_the_device():
    script = (
        "import signal, time; from kopt.pipeline.device.ncu_target import Alarm; "
        "alarm = Alarm(0.5); alarm.waiting(+1); "
        "print(signal.getitimer(signal.ITIMER_REAL)[0], flush=True); alarm.waiting(-1); time.sleep(60)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert (done.stdout, done.returncode) == ("0.0\n", -signal.SIGALRM)


def test_each_reason_not_to_run_ncu_is_named(tmp_path):
    assert "turned off" in request(tmp_path, None, use_ncu=False).execute().note
    assert "needs a GPU" in request(tmp_path, None).execute().note
    asked = request(tmp_path, None)
    nowhere = {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path)}
    with mock.patch.object(region_counters, "_on_gpu", lambda region: True), mock.patch.dict(os.environ, nowhere):
        assert "not found" in asked.execute().note


def test_the_compiler_reports_spills_and_shared_memory(tmp_path):
    (kernel,) = request(tmp_path, columns=2**14, use_ncu=False).execute().kernels
    assert kernel.spilled_bytes > 0 and kernel.shared_bytes > 0 and 0 < kernel.registers <= 255


def test_a_candidate_that_does_not_cross_compile_gives_a_note(tmp_path):
    counters = request(tmp_path, columns=63).execute()
    assert counters.kernels == () and "The compiler gave no figures" in counters.note


@pytest.mark.gpu
def test_real_counters_are_read_for_a_candidate_and_for_inductor_s_code(tmp_path):
    if not ncu.find_ncu():
        pytest.skip("needs Nsight Compute")

    async def count():
        async with Pool(2, 300, tmp_path) as pool:
            asked = [request(tmp_path, source, 1024, device="cuda") for source in (SOURCE, None)]
            return await asyncio.gather(*map(pool.run, asked))

    candidate, baseline = asyncio.run(count())
    if "ERR_NVGPUCTRPERM" in candidate.note or "LibraryNotLoaded" in candidate.note:
        pytest.skip(candidate.note)
    assert (candidate.source, baseline.source) == ("ncu", "ncu"), (candidate.note, baseline.note)
    (kernel,) = candidate.kernels
    assert (kernel.name, kernel.grid, kernel.block, kernel.spilled_bytes) == (
        "plain_copy",
        "(4, 1, 1)",
        "(64, 1, 1)",
        0,
    )
    assert kernel.duration_us > 0 and 0 < kernel.memory_sol <= 100 and kernel.advice
    assert [kernel.name[:7] for kernel in baseline.kernels] == ["triton_"]
