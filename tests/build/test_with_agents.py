"""A build with agents, real workers and real gates."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from bundles import sample_bundle
from pretend import role
from scripted_server import call, fail, scripted_server

import kopt
from kopt.bundle.writer import write_bundle

KEY = "sk-test-0123456789abcdef"
# No rule merges two layers across a flip, so the agents have work whatever the timings are.
SPEC = """
import os, pathlib, torch

pathlib.Path("environment.txt").write_text(str(dict(os.environ)))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 2048), torch.nn.Linear(2048, 64, bias=False)

    def forward(self, x):
        return self.down(self.up(x).flip(-1))

def get_inputs():
    return [torch.randn(1024, 64)]

def get_init_inputs():
    return []
"""
WITHOUT_BIAS = """
import torch

def prepare(up, bias, down):
    return (down.double() @ up.double().flip(0)).float().T, torch.zeros_like(down[:, 0])

def run(x, weight, bias):
    return torch.where(x.isfinite().all(-1, keepdim=True), torch.addmm(bias, x, weight), float("nan"))
"""
MEND = {"old": "torch.zeros_like(down[:, 0])", "new": "(down.double() @ bias.double().flip(0)).float()"}


def agents(request):
    if role(request) == "analyst":
        ids = re.findall(r"^([0-9a-f]{8}):", request.text, re.MULTILINE)
        return call("decide", {"fuse": [{"regions": ids, "reason": "the weights can be multiplied ahead"}]})
    if "failed the region gate" in request.text:
        return call("submit", {"edits": [MEND]})
    return call("submit", {"source": WITHOUT_BIAS, "summary": f"one matmul {KEY}"})


def start(folder, url, *flags):
    env = os.environ | {"KOPT_API_KEY": KEY, "XDG_CACHE_HOME": str(folder)}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), env.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "kopt_cli", *flags]
    command += ["spec.py", "--device=cpu", f"--llm-url={url}", "--llm-model=m", "--json"] if url else []
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_killed_build_resumes_mends_a_wrong_source_and_leaks_no_key(tmp_path):
    (tmp_path / "spec.py").write_text(SPEC)
    killed = threading.Event()

    def kills_once(request):
        if "failed the region gate" in request.text and not killed.is_set():
            first.send_signal(signal.SIGKILL)
            killed.set()
            return fail(500)
        return agents(request)

    with scripted_server(kills_once) as server:
        first = start(tmp_path, server.url, "build", "--iterations=0")
        said = "".join(first.communicate())
        assert killed.is_set(), said
        asked = len(server.requests)
        second = start(tmp_path, server.url, "build", "--iterations=0")
        out, err = second.communicate()
    assert second.returncode == 0, err
    assert len(server.requests) == asked + 1 and server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    built = kopt.inspect(tmp_path / "model.kopt")
    assert [one.origin for one in built.stitch.replacements] == ["agent:fusion"]
    assert {one.origin for one in built.build.tried} == {"agent:fusion"}
    assert [gate.status for gate in built.evidence[0].gates] == ["passed"] * 4
    lines = start(tmp_path, None, "trajectories", ".kopt").communicate()[0].splitlines()
    assert [[attempt["passed"] for attempt in json.loads(line)["attempts"]] for line in lines] == [[], [False, True]]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "environment.txt" in files and not list(tmp_path.glob(".kopt/captured*"))
    assert not [path for path in files if KEY.encode() in path.read_bytes()] and KEY not in said + out + err


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and children inherit that. They do not inherit a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_while_a_reply_is_awaited_ends_the_build_and_keeps_the_old_bundle(tmp_path):
    (tmp_path / "spec.py").write_text(SPEC)
    old = write_bundle(sample_bundle(), tmp_path / "model.kopt")

    def interrupts(request):
        if role(request) != "check":
            process.send_signal(signal.SIGINT)
            process.wait(60)
        return agents(request)

    with scripted_server(interrupts) as server:
        process = start(tmp_path, server.url, "build")
        _, err = process.communicate()
    assert process.returncode == 130 and "Traceback" not in err and "never" not in err, err
    assert kopt.inspect(tmp_path / "model.kopt").sha256 == old and not list(tmp_path.glob(".kopt/captured*"))


@pytest.mark.skipif("KOPT_TEST_GGUF" not in os.environ, reason="needs a model file; see docs/endpoints.md")
def test_a_weak_real_model_ends_the_build_cleanly(tmp_path):
    from llama_server import llama_server

    (tmp_path / "spec.py").write_text(SPEC)
    with llama_server(os.environ["KOPT_TEST_GGUF"], tmp_path / "server.log") as url:
        flags = ["--vendor=all", "--iterations=1", "--plans=1", "--attempts=2", "--max-time=240"]
        process = start(tmp_path, url, "build", *flags)
        _, err = process.communicate()
    assert process.returncode == 0 and "Traceback" not in err, err
    built = kopt.inspect(tmp_path / "model.kopt")
    assert built.build.llm.calls > 0, err
    assert all(gate.status != "failed" for gate in built.evidence[0].gates)
