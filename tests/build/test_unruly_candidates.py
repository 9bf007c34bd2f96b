"""Real builds among whose candidates are some that hang, crash or run out of memory."""

import json

import pytest
import torch
from msgspec.structs import replace
from worker_jobs import python

import kopt
from kopt import rules
from kopt.pipeline.stages import survey
from kopt.workers.pool import Pool

KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(y):
    {}

def run(x, weight, bias):
    y = x.new_zeros(x.shape[0])
    kernel[(1,)](y)
    return y
"""
WILD = KERNEL.format("tl.store(y + 2**44, 1.0)")
# It waits, as a relay's programs do, for a word that nobody posts.
SPINNING = KERNEL.format("while tl.load(y, volatile=True) == 0:  # endless\n        tl.debug_barrier()")
LOOPING = "def run(x, weight, bias):\n    for _ in range(10**18):  # endless\n        pass\n    return x.sum(-1)\n"
GREEDY = "def run(x, weight, bias):\n    return x.new_empty(2**48)[: x.shape[0]]\n"


class Pooled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(-1)


def build_among(sources, device, endless_seconds, workers, folder, monkeypatch):
    """Why each of these failed, in a build that must still keep the rule's own candidate."""
    propose, run = survey.propose, Pool.run

    def with_unruly(graph, environment, faults, only):
        (good,) = (one for one in propose(graph, environment) if one.rule == "reduce_first")
        return [*(replace(good, source=source) for source in sources), good]

    async def impatient(pool, job, affinity=None):
        return await run(pool, job, affinity, endless_seconds if "endless" in getattr(job, "source", "") else None)

    monkeypatch.setattr(survey, "propose", with_unruly)
    monkeypatch.setattr(Pool, "run", impatient)
    inputs = (torch.randn(64, 32, device=device),)
    options = {"work_dir": folder, "workers": workers, "speed_gate": False, "quiet": True}
    built = kopt.build(Pooled(32, 64).to(device).eval(), inputs, folder / "model.kopt", **options)
    assert [gate.status for gate in built.evidence[0].gates] == ["passed", "passed", "passed", "skipped"]
    records = map(json.loads, (folder / "journal/journal.jsonl").read_text().splitlines())
    gates = [gate for record in records if record["kind"] == "trial" for gate in record["value"]["gates"]]
    failures = [gate["detail"] for gate in gates if gate["status"] == "failed"]
    assert len(failures) == len(sources), failures
    return "\n".join(failures)


def test_a_build_goes_on_past_a_loop_a_crash_and_a_lack_of_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    failures = build_among([LOOPING, WILD, GREEDY], "cpu", 2, 1, tmp_path, monkeypatch)
    assert "ran past its limit" in failures and "SIGSEGV" in failures and "allocate memory" in failures


def test_a_build_goes_on_past_a_rule_that_raises(tmp_path, monkeypatch, capfd):
    def broken(graph):
        raise KeyError("no such node")

    monkeypatch.setattr(rules, "RULES", {"broken": broken, **rules.RULES})
    options = {"work_dir": tmp_path, "workers": 1, "speed_gate": False, "quiet": True}
    built = kopt.build(Pooled(32, 64).eval(), (torch.randn(64, 32),), tmp_path / "model.kopt", **options)
    assert built.stitch.replacements
    (note,) = (note for note in built.build.notes if "KeyError('no such node')" in note)
    assert capfd.readouterr().err.count(note) == 1


@pytest.mark.gpu
def test_a_build_goes_on_past_an_illegal_address_an_endless_kernel_and_a_full_gpu(tmp_path, monkeypatch):
    """With two workers, so that one waits for the lock that the endless kernel holds."""
    failures = build_among([SPINNING, WILD, GREEDY], "cuda", 25, 2, tmp_path, monkeypatch)
    assert "ran past its limit" in failures and "illegal memory access" in failures and "out of memory" in failures


@pytest.mark.gpu
def test_after_an_illegal_address_in_the_model_s_process_no_other_candidate_is_blamed():
    code = """
import torch
from kopt.errors import ResourceError
from kopt.workers.device import require_usable
device = torch.device("cuda")
require_usable(device)
torch.zeros(4, device=device)[torch.tensor([99], device=device)]
try:
    require_usable(device)
except ResourceError as error:
    print(error)
"""
    assert "Run again in a new process" in python(code).communicate()[0]
