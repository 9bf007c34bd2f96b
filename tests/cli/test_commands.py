import json
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from bundles import ENVIRONMENT, sample_bundle, sample_gates, sample_placement

from kopt import errors
from kopt.bundle.schema import BlockProfile, DrawResult, Evidence, GateResult, RegionCost
from kopt.bundle.stamp import Stamp
from kopt.bundle.writer import write_bundle
from kopt.options import Options
from kopt.pipeline.results import CheckResult, Explanation, GraphLaunches, Inspection, RegionProfile, Verification
from kopt.spec import SpecRef
from kopt_cli.commands import cli

ROOT = Path(__file__).parents[2]
BUNDLE = sample_bundle()
REGIONS = (
    RegionProfile("ab12", ("mm", "sum"), 3, 1.5, 0.5, ("sum_first",), "", "def run(x):\n    return x.sum()\n"),
    RegionProfile("ab34", ("relu",), 1, 0.1, 0.1, (), "at its floor", "def run(x):\n    return x.relu()\n"),
)
BLOCK = BlockProfile(0, 0, ("mm",), 3, 2.0, 1.0, 0.5, (RegionCost("ab12", 3, 1.5, 0.5),))
RESULTS = {
    "build": Inspection("model.kopt", "f" * 64, 1, BUNDLE.stitch, BUNDLE.evidence, BUNDLE.build),
    "verify": Verification(True, BUNDLE.evidence[0]),
    "check": CheckResult(True, "ab12", {"N": 64}, ENVIRONMENT, sample_gates()),
    "explain": Explanation(
        "m.py", ENVIRONMENT, (GraphLaunches(0, "a" * 32, sample_placement(0).displaces * 3),), REGIONS, (BLOCK,)
    ),
}
OPERANDS = {"build": ["m.py"], "verify": ["m.kopt", "m.py"], "check": ["m.py", "new.py"], "explain": ["m.py"]}


def test_build_passes_on_every_flag(kopt, library):
    calls = library("build", RESULTS["build"])
    flags = """m.py:make -o out.kopt --device cpu --arg n=3 --arg name=a=b --arg shape=[1,2] --arg text="3" --seed 7
        --work-dir w --workers 2 --job-timeout 9 --quiet --mode default --compile-option triton.cudagraphs=true
        --vendor keep --tolerance 1e-4 --require-speedup 1.5"""
    assert kopt("build", *flags.split()).code == 0
    spec = SpecRef("m.py:make", "cpu", {"n": 3, "name": "a=b", "shape": [1, 2], "text": "3"})
    shared = {"seed": 7, "work_dir": "w", "workers": 2, "job_timeout": 9, "quiet": True}
    arguments = {"mode": "default", "options": {"triton.cudagraphs": True}}
    options = Options(compile=arguments, vendor="keep", tolerance=1e-4, require_speedup=1.5, **shared)
    assert calls == [(spec, "out.kopt", options)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("build m.py", ("model.kopt", Options())),
        ("verify m.kopt m.py", ("m.kopt", Options(), False, None)),
        ("verify m.kopt m.py --accuracy-only --stamp -o new.kopt", ("m.kopt", Options(), True, Stamp("new.kopt"))),
        ("check m.py new.py", ("new.py", None, Options())),
        ("check m.py new.py --region ab12 --no-speed-gate", ("new.py", "ab12", Options(speed_gate=False))),
        ("explain m.py --vendor all", (Options(vendor="all"),)),
    ],
)
def test_flags_that_are_not_given_keep_the_library_s_defaults(kopt, library, line, expected):
    command = line.split()[0]
    calls = library(command, RESULTS[command])
    assert kopt(*line.split()).code == 0
    assert calls == [(SpecRef("m.py"), *expected)]


@pytest.mark.parametrize("command", RESULTS)
def test_with_json_stdout_holds_only_the_result(kopt, library, command):
    library(command, RESULTS[command])
    done = kopt(command, *OPERANDS[command], "--json")
    assert msgspec.json.decode(done.out, type=type(RESULTS[command])) == RESULTS[command]
    assert "the model's own output" in done.err


@pytest.mark.parametrize(("failed", "code"), [(["speed"], 4), (["region"], 1), (["model", "speed"], 1), ([], 1)])
def test_a_failed_gate_sets_the_exit_code(kopt, library, failed, code):
    draws = (DrawResult("negated", 1, False, rho=float("inf")),)
    gates = tuple(GateResult(gate, "failed", "first line\nsecond line", draws=draws) for gate in failed)
    library("verify", Verification(False, Evidence(ENVIRONMENT, 0, gates)))
    library("check", CheckResult(False, "ab12", {}, ENVIRONMENT, gates))
    for command in ("verify", "check"):
        done = kopt(command, *OPERANDS[command])
        assert done.code == code
        assert done.out.splitlines()[-1].startswith("Failed")
        assert done.out.count("first line\n    second line") == len(failed)
        done = kopt(command, *OPERANDS[command], "--json")
        assert done.code == code
        assert json.loads(done.out, parse_constant=pytest.fail)["passed"] is False


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.IncompatibleBundle("why"), 1),
        (errors.SpecError("why \x1b[2J"), 2),
        (errors.SpeedupNotReached("why"), 4),
        (errors.ResourceError("why"), 5),
        (OSError(28, "No space left on device"), 5),
        (KeyboardInterrupt(), 130),
    ],
)
def test_an_error_is_one_message_and_its_exit_code(kopt, library, error, code):
    library("build", error)
    done = kopt("build", "m.py", "--json")
    assert (done.code, done.out) == (code, "")
    (message,) = done.err.removeprefix("the model's own output").strip().splitlines()
    assert message.startswith("kopt: ") and message.isprintable()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build", "Missing argument 'SPEC'"),
        ("build m.py --arg n", "KEY=VALUE"),
        ("build m.py --device tpu", "'tpu'"),
        ("build m.py --workers 0", "workers"),
        ("build m.py --tolerance nan", "tolerance"),
        ("build m.py --require-speedup 2 --no-speed-gate", "needs the speed gate"),
        ("verify m.kopt m.py --stamp", "go together"),
        ("verify m.kopt m.py -o new.kopt", "go together"),
        ("verify m.kopt m.py --mode default", "No such option"),
        ("inspect absent.kopt", "does not exist"),
        ("biuld", "No such command"),
    ],
)
def test_bad_usage_exits_with_2_before_any_work(kopt, library, line, cause):
    calls = [library(command, result) for command, result in RESULTS.items()]
    done = kopt(*line.split())
    assert (done.code, done.out, any(calls)) == (2, "", False)
    assert cause in done.err and len(done.err.splitlines()) == 1


def test_explain_lists_blocks_regions_and_launches(kopt, library):
    library("explain", RESULTS["explain"])
    out = kopt("explain", "m.py").out
    assert re.search(r"extern_kernels.mm +vendor +3 +1.50 ms", out)
    assert re.search(r"ab12 +mm, sum +3 +1.50 ms +500.0 us +sum_first\n +ops that can enter no region +500", out)
    assert "3 x [mm]: 2.00 ms (100% of the call), 1.00 ms above its floor" in out
    assert re.search(r"Other regions\n.*\n +ab34 .* at its floor", out)


def test_explain_prints_a_region_as_a_file(kopt, library):
    library("explain", RESULTS["explain"])
    assert kopt("explain", "m.py", "--region", "ab3").out == REGIONS[1].source
    assert json.loads(kopt("explain", "m.py", "--region", "ab12", "--json").out)["source"] == REGIONS[0].source
    assert [kopt("explain", "m.py", "--region", prefix).code for prefix in ("ab", "zz")] == [2, 2]


def test_check_says_when_the_looser_rule_judged(kopt, library):
    library("check", RESULTS["check"])
    assert "tolerance 0.001" in kopt("check", "m.py", "new.py", "--tolerance", "1e-3").out


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    write_bundle(BUNDLE, tmp_path / "m.kopt")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kopt_cli", "inspect", tmp_path / "m.kopt"]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_reference_covers_every_command_flag_and_option():
    reference = (ROOT / "docs/reference.md").read_text()
    names = {f"kopt {name}" for name in cli.commands} | {f"`{name}" for name in Options.__struct_fields__}
    for command in cli.commands.values():
        spellings = [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
        flags = {f"`{flag}" for flag in spellings if flag.startswith("-")}
        assert "`--json" in flags
        names |= flags
    assert [name for name in names if name not in reference] == []
