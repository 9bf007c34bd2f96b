import json
import tomllib
from pathlib import Path

import pytest

from kopt.pipeline import doctor


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a shell script on an otherwise empty PATH."""
    for variable in ("PATH", "CUDA_HOME", "KOPT_LOCK_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_a_machine_that_runs_the_tests_can_build(kopt):
    done = kopt("doctor", "--json")
    statuses = {finding["name"]: finding["status"] for finding in json.loads(done.out)["findings"]}
    assert done.code == 0
    assert [statuses[name] for name in ("torch", "triton", "C++ compiler")] == ["ok"] * 3


def test_a_missing_compiler_is_a_problem_and_a_missing_ncu_is_not(kopt, tool):
    done = kopt("doctor")
    assert done.code == 5
    assert "g++ was not found" in done.out
    assert doctor.nsight_compute(None).status == "warning"


def test_a_compiler_without_python_s_headers_is_a_problem(tool):
    tool("g++", "echo 'fatal error: Python.h: No such file or directory'; echo terminated; exit 1")
    finding = doctor.compiler()
    assert finding.status == "problem" and "No such file" in finding.detail


@pytest.mark.parametrize(
    ("version", "status"),
    [("2.9.1", "problem"), ("2.11.0+cu128", "ok"), ("2.16.0a0+git1", "ok"), ("2.17.0.dev1", "problem")],
)
def test_versions_are_judged_by_their_minor_number(version, status):
    assert doctor.version_finding("torch", version).status == status


@pytest.mark.parametrize(
    ("script", "status", "detail"),
    [
        ("""echo '"0","fill","sm__cycles_elapsed.max","cycle","2493"'""", "ok", "counters permitted"),
        ("echo '==ERROR== ERR_NVGPUCTRPERM - no permission'; exit 1", "warning", "not permitted"),
        ("echo '==WARNING== No kernels were profiled.'", "warning", "No kernels were profiled"),
    ],
)
def test_counters_count_as_permitted_only_if_one_was_read(tool, script, status, detail):
    tool("ncu", script)
    finding = doctor.nsight_compute("test")
    assert finding.status == status and detail in finding.detail


def test_the_supported_versions_are_those_that_pip_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, (low, high) in doctor.SUPPORTED.items():
        assert f"{name}>={low[0]}.{low[1]},<{high[0]}.{high[1] + 1}" in project["dependencies"]
