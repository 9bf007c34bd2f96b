import json
import re

import msgspec
import pytest
from bundles import ENVIRONMENT, sample_bundle, sample_gates
from msgspec.structs import replace

from kopt.bundle.schema import BuildRecord, Bundle, Evidence, GateResult, Stitch, StitchedGraph
from kopt.bundle.writer import write_bundle
from kopt.pipeline.inspection import inspect


@pytest.fixture
def shown(kopt, library, tmp_path):
    """What `inspect` or `build` prints for a bundle."""

    def show(command, bundle, *flags):
        path = tmp_path / "model.kopt"
        write_bundle(bundle, path)
        library("build", inspect(path))
        done = kopt(command, path, *flags)
        assert done.code == 0
        return done.out

    return show


@pytest.mark.parametrize("command", ["build", "inspect"])
def test_the_table_says_what_was_replaced_what_was_not_and_the_speedup(shown, command):
    out = shown(command, sample_bundle(calls=2))
    assert re.search(r"Replaced\n.*\n +bbbbbbbb +mm, sum +3 .* sum-first +sums the weight", out)
    assert re.search(r"Not replaced\n.*\n +cccccccc +relu .* at its floor", out)
    assert out.count("2.00x (95% interval 1.90 to 2.10)") == 2
    assert "Warning" not in out


def test_the_stitch_map_folds_equal_layers_and_keeps_others_apart(shown):
    bundle = sample_bundle(layers=12)
    (call,) = bundle.stitch.calls
    *equal, last = call.graphs[0].placements
    graph = StitchedGraph("a" * 32, (*equal, replace(last, displaces=last.displaces[:1])))
    out = shown("inspect", replace(bundle, stitch=replace(bundle.stitch, calls=(replace(call, graphs=(graph,)),))))
    assert "11 sites; each displaces" in out and "1 site; displaces" in out
    assert (out.count("extern_kernels.mm"), out.count("triton_red_fused_sum")) == (2, 1)


def test_inspect_lists_every_environment(shown):
    bundle = sample_bundle()
    other = Evidence(replace(ENVIRONMENT, name="NVIDIA A100", arch="sm_80"), 5, sample_gates())
    out = shown("inspect", replace(bundle, evidence=(*bundle.evidence, other)))
    assert "Evidence on NVIDIA H100 (sm_90), torch 2.11.0+cu128" in out and "NVIDIA A100 (sm_80)" in out


@pytest.mark.parametrize("command", ["build", "inspect"])
@pytest.mark.parametrize("speed", [[GateResult("speed", "skipped", call=0)], []])
def test_weaker_evidence_is_called_out(shown, command, speed):
    region = GateResult("region", "passed", replacement="sum-first", blind=True)
    gates = (region, GateResult("model", "passed", call=0, sliced=True), *speed)
    out = shown(command, replace(sample_bundle(), evidence=(Evidence(ENVIRONMENT, 0, gates, 1e-4),)))
    for warning in ("speed gate was skipped", "tolerance 0.0001", "sum-first is blind", "call 0 is sliced"):
        assert re.search(f"Warning: .*{warning}", out)


@pytest.mark.parametrize("command", ["build", "inspect"])
def test_a_bundle_that_keeps_the_baseline_says_why(shown, command):
    call = replace(sample_bundle().stitch.calls[0], graphs=())
    evidence = Evidence(ENVIRONMENT, 0, (GateResult("speed", "skipped", call=0),))
    bundle = Bundle(Stitch("m.py", {}, (call,), ()), {}, (evidence,), BuildRecord(notes=("Nothing was faster.",)))
    out = shown(command, bundle)
    assert "loads as plain torch.compile" in out and "Nothing was faster." in out
    assert "Warning" not in out


@pytest.mark.parametrize("command", ["build", "inspect"])
def test_text_from_a_bundle_cannot_control_the_terminal(shown, command):
    text = msgspec.json.encode(sample_bundle()).decode()
    for word in ("example", "H100", "rule:", "sums", "relu", "its floor", "extern_", "reduce-", "float32", "False"):
        text = text.replace(word, word + r"\u001b[2J\u009b\u202e\r\nPassed.")
    bundle = msgspec.json.decode(text, type=Bundle)
    for flags in ((), ("--json",)):
        lines = shown(command, bundle, *flags).split("\n")
        assert all(line.isprintable() and not line.startswith("Passed") for line in lines)
    assert json.loads("\n".join(lines))["stitch"]["model"] == bundle.stitch.model
