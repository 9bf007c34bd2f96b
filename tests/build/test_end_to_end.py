"""Whole builds, with real workers and Inductor. Each takes many seconds, so tests share them."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kopt

ROOT = Path(__file__).parents[2]
POOLED = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(384, 768)

    def forward(self, x):
        return self.linear(x).sum(-1)

def get_inputs():
    return [torch.randn(4, 200, 384)]

def get_init_inputs():
    return []
"""


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def cli(folder, *arguments):
    return python(folder, "-m", "kopt_cli", *arguments)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "pooled.py").write_text(POOLED)
    done = cli(folder, "build", "pooled.py", "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)


def test_a_build_passes_all_four_gates_and_maps_what_it_displaced(built):
    folder, result = built
    assert [one["origin"] for one in result["stitch"]["replacements"]] == ["rule:reduce_first"]
    gates = {gate["gate"]: gate["status"] for gate in result["evidence"][0]["gates"]}
    assert gates == dict.fromkeys(["static", "region", "model", "speed"], "passed")
    (placement,) = result["stitch"]["calls"][0]["graphs"][0]["placements"]
    assert [(x["kind"], x["ops"]) for x in placement["displaces"]] == [("vendor", ["addmm"]), ("cpp", ["sum"])]
    assert not list((folder / ".kopt").glob("captured*"))
    assert str(folder).encode() not in (folder / "model.kopt").read_bytes()


def test_the_bundle_serves_other_weights_in_another_process(built):
    namespace = {}
    exec(POOLED, namespace)
    model, (x,) = namespace["Model"]().eval(), namespace["get_inputs"]()
    fast = kopt.load(model, built[0] / "model.kopt", strict=True, on_miss="raise")
    with torch.no_grad():
        assert_close(fast(x), model(x), atol=1e-3, rtol=1e-4)
    assert kopt.status(fast).calls["optimised"] == 1


def test_a_second_build_replays_to_the_same_bytes(built):
    folder, first = built
    again = cli(folder, "build", "pooled.py", "--device", "cpu", "--json", "-o", "again.kopt")
    assert json.loads(again.stdout)["sha256"] == first["sha256"]
    assert "from the journal" in again.stderr


def test_a_failed_build_leaves_the_old_bundle(built):
    folder, first = built
    done = cli(folder, "build", "pooled.py", "--device", "cpu", "--require-speedup", "1e6")
    assert done.returncode == 4 and "no bundle was written" in done.stderr
    assert kopt.inspect(folder / "model.kopt").sha256 == first["sha256"]


def test_verify_stamps_a_copy(built):
    folder, _ = built
    done = cli(folder, "verify", "model.kopt", "pooled.py", "--device", "cpu", "--stamp", "-o", "stamped.kopt")
    assert done.returncode == 0, done.stdout + done.stderr
    _, added = kopt.inspect(folder / "stamped.kopt").evidence
    assert [gate.status for gate in added.gates] == ["passed"] * 4


def test_a_frozen_build_is_timed_and_verified_frozen(built):
    folder, live = built
    done = cli(folder, "build", "pooled.py", "--device", "cpu", "--frozen", "-o", "frozen.kopt")
    assert done.returncode == 0 and "frozen weights" in done.stdout, done.stderr
    done = cli(folder, "verify", "frozen.kopt", "pooled.py", "--device", "cpu", "--json")
    found = []
    for evidence in (live["evidence"][0], json.loads(done.stdout)["evidence"]):
        timing = evidence["gates"][-1]["timing"]
        assert timing["prepared_bytes"] > 0
        found.append((evidence["environment"]["frozen"], timing["temporary_bytes"] > 0))
    assert found == [(False, True), (True, False)]


def test_verify_refuses_another_model(built):
    with pytest.raises(kopt.IncompatibleBundle, match="graphs"):
        kopt.verify(nn.Linear(384, 768).eval(), (torch.randn(4, 200, 384),), built[0] / "model.kopt", quiet=True)


def test_check_names_the_draw_that_a_wrong_candidate_fails(built):
    folder, _ = built
    (folder / "wrong.py").write_text("def run(x, weight, bias):\n    return (x * weight.sum(0)).sum(-1)\n")
    done = cli(folder, "check", "pooled.py", "wrong.py", "--device", "cpu", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"]) == (1, False)
    assert [(gate["gate"], gate["status"]) for gate in result["gates"]] == [("static", "passed"), ("region", "failed")]


def test_a_script_without_a_main_guard_builds_triton_under_the_interpreter(tmp_path):
    """With a graph break, a keyword argument, repeated layers, and an event loop running as in a notebook."""
    script = """
        import asyncio, torch, kopt

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(24, 24) for _ in range(3))

            def forward(self, x, *, shift):
                x = self.layers[1](self.layers[0](x).flip(0))
                torch._dynamo.graph_break()
                return self.layers[2](x + shift)

        model, call = Model().eval(), kopt.Call(torch.randn(9, 24), shift=torch.randn(24))

        async def cell():
            return kopt.build(model, call, "m.kopt", speed_gate=False)

        built = asyncio.run(cell())
        (replacement,) = built.stitch.replacements
        assert replacement.origin == "rule:split_matmul"
        assert [len(graph.placements) for graph in built.stitch.calls[0].graphs] == [2, 1]
        assert built.evidence[0].gates[-1].status == "skipped"
        fast = kopt.load(model, "m.kopt", on_miss="raise")
        assert kopt.warmup(fast, call).applied == (replacement.id,)
        with torch.no_grad():
            torch.testing.assert_close(fast(*call.args, **call.kwargs), model(*call.args, **call.kwargs))
        assert kopt.verify(model, call, "m.kopt", accuracy_only=True).passed
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = python(tmp_path, "script.py")
    assert done.returncode == 0, done.stderr


def test_a_model_with_nothing_to_gain_keeps_the_baseline_and_says_why(tmp_path):
    x = torch.randn(64, 64)
    built = kopt.build(nn.ReLU().eval(), (x,), tmp_path / "m.kopt", work_dir=tmp_path / "work", quiet=True)
    assert built.stitch.replacements == ()
    assert [(d.ops, d.replacement, bool(d.reason)) for d in built.build.decisions] == [(("relu",), None, True)]
    assert torch.equal(kopt.load(nn.ReLU(), tmp_path / "m.kopt", strict=True)(x), x.relu())
    assert kopt.verify(nn.ReLU().eval(), (x,), tmp_path / "m.kopt", quiet=True).passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "does not exist"),
        (["pooled.py", "-o", "absent/m.kopt"], "absent"),
        (["raises.py"], "fails on its own example inputs: RuntimeError"),
    ],
)
def test_bad_input_gives_one_message(tmp_path, arguments, message):
    (tmp_path / "pooled.py").write_text(POOLED)
    (tmp_path / "raises.py").write_text(POOLED.replace("200, 384", "200, 5"))
    done = cli(tmp_path, "build", *arguments, "--quiet", "--device", "cpu")
    assert done.returncode == 2 and message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and not (tmp_path / "model.kopt").exists()


@pytest.mark.gpu
def test_the_example_builds_with_cuda_graphs(tmp_path):
    from kopt.examples import encoder

    with torch.device("cuda"):
        model, inputs = encoder.Model(*encoder.get_init_inputs()).eval(), tuple(encoder.get_inputs())
    built = kopt.build(model, inputs, tmp_path / "m.kopt", compile={"mode": "reduce-overhead"}, work_dir=tmp_path)
    assert {one.origin for one in built.stitch.replacements} == {"rule:reduce_first", "rule:split_matmul"}, built.build
    fast = kopt.load(model, tmp_path / "m.kopt", strict=True)
    kopt.warmup(fast, inputs)
    with torch.no_grad():
        assert_close(fast(*inputs), model(*inputs))
