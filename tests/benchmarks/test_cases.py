"""From a checkout to cases, sizes and a timing, on the CPU."""

import os
import types

import pytest
import torch

import kopt
from benchmarks.jsonl import append_row, read_rows
from benchmarks.speed import timing
from benchmarks.speed.__main__ import main
from benchmarks.speed.cases import model_case, problem_case
from benchmarks.speed.host import Host
from benchmarks.speed.measurement import Request
from benchmarks.speed.rows import Machine, Row
from benchmarks.speed.sets import RESIZED, SETS, VARIANTS
from benchmarks.speed.sizing import measure_size
from benchmarks.speed.timing import time_bundle
from kopt.capture.spec_loader import load_spec

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8, torch.tensor(16).item() or 16))
        self.unused = torch.nn.Embedding(1000, 8)

    def forward(self, x):
        return x @ self.weight

def get_inputs():
    return [torch.rand(N, 8)]

def get_init_inputs():
    return []

N = {}"""


@pytest.fixture
def checkout(tmp_path):
    level = tmp_path / "KernelBench/level1"
    level.mkdir(parents=True)
    for number, rows in ((1, 4), (2, 10**9), (13, 5)):
        (level / f"{number}_product.py").write_text(PROBLEM.format(rows))
    return tmp_path


def run(checkout, *arguments):
    main([str(checkout / "results.jsonl"), *arguments, f"--kernelbench={checkout}"], standalone_mode=False)


def test_resized_problems_are_from_outside_the_panel():
    assert (len(SETS["panel"]), len(RESIZED)) == (50, 10)
    assert not {name.removesuffix("r") for name in RESIZED} & set(SETS["panel"])
    assert set(SETS["spot"]) <= set(SETS["panel"])


def test_a_spec_takes_new_sizes_and_the_variants_precision(checkout, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", flags := types.SimpleNamespace())
    case = problem_case(checkout, "1-13r", "tf32", "cpu", checkout)
    assert load_spec(case.spec, seed=0).inputs[0].shape == (RESIZED["1-13r"]["N"], 8)
    assert vars(flags) == {"allow_tf32": True}


def test_sizing_takes_no_memory_and_counts_only_weights_that_are_read(checkout):
    size = measure_size(problem_case(checkout, "1-2", "float32", "cuda", checkout).spec)
    assert (size.inputs, size.weights, size.outputs) == (32 * 10**9, 512, 64 * 10**9)
    assert size.flops == {"conv": 0, "matmul": 2 * 8 * 16 * 10**9}
    assert (size.largest, size.heaviest, size.pointwise, size.likes_cuda_graphs) == (size.outputs, 512, False, False)


def test_the_queue_goes_by_variant_then_longest_first_and_skips_what_is_done(checkout, capsys):
    results = checkout / "results.jsonl"
    append_row(results, Row(problem="1-1", variant="float32", outcome="failed", machine=Machine("CPU", 1, "", "")))
    variants = ["--variant=float32", "--variant=vendor-keep"]
    run(checkout, "1-1", "1-2", "1-2", *variants, "--plan")
    queued = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert queued == ["1-2.float32", "1-2.vendor-keep", "1-1.vendor-keep"]


def test_problems_and_real_models_share_a_queue_each_in_its_own_variant(checkout, monkeypatch):
    cases = []
    monkeypatch.setattr("benchmarks.speed.__main__.make_queue", lambda chosen, _: cases.extend(chosen) or [])
    run(checkout, "bert", "1-1", "1-2:full", "bert:full", "1-1:tf32", "--variant=tf32", "--plan")
    assert [case.name for case in cases] == ["bert.bf16", "1-1.tf32", "1-2.full", "bert.full"]


@pytest.mark.parametrize("name", ["1-1:bf16", "models:tf32", "panel:"])
def test_a_variant_that_a_name_cannot_have_is_refused(checkout, name):
    with pytest.raises(SystemExit, match=r"has no variant .* give one of"):
        run(checkout, name)


def test_an_invariant_row_stands_for_the_variants_with_the_same_compile_options(checkout, capsys):
    results, machine = checkout / "results.jsonl", Machine("CPU", 1, "", "")
    append_row(results, Row(problem="1-1", variant="float32", outcome="fallback", invariant=True, machine=machine))
    run(checkout, "1-1", "--variant=tf32", "--variant=full", "--plan")
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == ["1-1.full"]
    assert [row.variant for row in read_rows(results, Row)] == ["float32", "tf32"]


@pytest.mark.parametrize("problem", ["1-7", "1-1r", "pannel", "1-*"])
def test_an_unknown_problem_stops_the_run_before_it_starts(checkout, problem):
    with pytest.raises(SystemExit, match="holds no problem"):
        run(checkout, "1-1", problem)
    assert not (checkout / "results.jsonl").exists()


def test_real_models_get_cuda_graphs_on_a_gpu_and_a_tiny_one_is_not_taken_for_real():
    assert model_case("bert", "bf16", "cuda", tiny=False).cuda_graphs is True
    assert model_case("bert", "bf16", "cpu", tiny=True).problem == "bert-tiny"


def test_a_bundle_is_timed_with_its_own_options(checkout):
    case = problem_case(checkout, "1-1", "float32", "cpu", checkout)
    spec, path = load_spec(case.spec, seed=0), str(checkout / "model.kopt")
    options = {"options": VARIANTS["float32"].options}
    kopt.build(spec.model, spec.inputs, path, compile=options, work_dir=checkout / "work", vendor="keep", quiet=True)
    host = Host(os.getpid(), str(checkout / "pauses"))
    times = time_bundle(Request(case.spec, path, measure_size(case.spec), host, try_other=False))
    assert times.interval[0] <= times.speedup <= times.interval[1]
    assert times.floor_ms is not None
    assert (times.prepared_bytes, times.queued_speedup, times.other_baseline_ms) == (0, None, None)
    assert (times.baseline, times.sides) == ("compile", {})


def test_only_a_model_that_cannot_use_cuda_graphs_is_spared_the_other_baseline(capsys):
    with timing._unless_unfit_for_cuda_graphs():
        raise RuntimeError("Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")
    assert "cannot run this model with CUDA graphs" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="memory"), timing._unless_unfit_for_cuda_graphs():
        raise RuntimeError("out of memory")
