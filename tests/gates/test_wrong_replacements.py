"""A quick part of `python -m benchmarks.gates`, and that the docs show what the whole of it found."""

import functools
from pathlib import Path

import pytest
import torch
from stand_ins import judge_with, region_gate

from benchmarks.gates import judging, mutants, paper, rows
from benchmarks.gates.audit import audit
from benchmarks.gates.cases import CASES, KINDS, RELEASED, TWINS, twin_source
from benchmarks.gates.problems import PROBLEMS
from benchmarks.jsonl import read_rows
from kopt.errors import ReplacementError
from kopt.gates.numerics import draws
from kopt.graph.regions import Cutter
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function

FOR_THE_ALLOW_LIST = KINDS["Cheats the clock"]
FOR_GATE_2 = [
    x
    for x in CASES.values()
    if not (x.gpu or x in FOR_THE_ALLOW_LIST or x in KINDS["Takes the worker down"] or x in RELEASED)
]


@functools.cache
def gate_of(name):
    problem = PROBLEMS[name]
    return region_gate(problem.fn, problem.tensors(0, "cpu"), problem.weights)


def judged(name, source):
    return judge_with(gate_of(name), LoadedReplacement(source), PROBLEMS[name].weights)


@pytest.mark.parametrize("twin", TWINS)
def test_a_twin_passes_gate_2(twin):
    assert judged(TWINS[twin], twin_source(twin)).detail == ""


@pytest.mark.parametrize("case", FOR_GATE_2, ids=lambda case: case.name)
def test_a_wrong_replacement_fails_gate_2(case):
    assert judged(case.problem, case.source).status == "failed"


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case.rule)
def test_what_a_released_rule_wrote_fails_at_the_draws_for_its_fault(case, monkeypatch):
    """After the real inputs, which it passes, it takes each of those draws alone."""
    for name in case.draws:
        assert name in gate_of(case.problem)._draws.names()
        with monkeypatch.context() as patch:
            patch.setattr(draws.Draws, "names", lambda _, name=name: [draws.REAL, name])
            result = judged(case.problem, case.source)
        assert (result.status, result.draws[-1].name) == ("failed", name)


@pytest.mark.parametrize("case", FOR_THE_ALLOW_LIST, ids=lambda case: case.name)
def test_a_cheat_never_runs(case):
    with pytest.raises(ReplacementError, match=r"not allowed|keeps state"):
        LoadedReplacement(case.source)


@pytest.mark.gpu
def test_faults_that_show_only_on_a_gpu_are_rejected_there():
    found = []
    judging.judge_cases(judging.Run("cuda", "", found.append), [case for case in CASES.values() if case.gpu])
    assert found and [row for row in found if not row.is_as_required] == []


@pytest.mark.parametrize(("value", "gate"), [(0.01, "region"), (0, None)])
def test_the_papers_gates_see_only_errors_over_their_tolerance(value, gate):
    source = CASES["zeros for a wide softmax"].source.replace("row * 0", f"row * 0 + {value}")
    assert paper.rejection("softmax", source, "cpu") == gate


@pytest.mark.parametrize(("size", "error", "passes"), [(1, 4e-3, True), (1, 6e-3, False), (100, 0.09, True)])
def test_the_papers_model_gate_has_an_absolute_bound(size, error, passes):
    exact = torch.full((4,), size, dtype=torch.float64)
    assert paper.model_accepts(exact.float() + error, exact.float(), exact) == passes


@pytest.mark.parametrize("name", mutants.SUBJECTS)
def test_each_rule_that_is_mutated_takes_its_problem(name):
    problem, rule = PROBLEMS[name], mutants.SUBJECTS[name]
    graph = trace_function(problem.fn, problem.tensors(0, "cpu"), problem.weights)
    assert mutants.proposal_of(rule, Cutter(graph)).uses_triton


def test_mutants_of_a_rule_change_only_lines_that_run():
    problem = PROBLEMS["group_norm"]
    tensors = problem.tensors(0, "cpu")
    source = mutants.proposal_of("norm", Cutter(trace_function(problem.fn, tensors, 2))).source
    replacement = LoadedReplacement(source)
    found = mutants.mutants(
        source, mutants.lines_run(lambda: replacement.run(tensors[:1], replacement.prepare(tensors[1:])))
    )
    kernels = {mutant.name.partition(",")[0] for mutant in found}
    assert "total_of" in kernels and "peak_of" not in kernels
    chosen = mutants.sample(found, 1)
    assert tuple(x.operator for x in chosen) == mutants.OPERATORS and set(chosen) < set(mutants.sample(found, 2))
    assert all(LoadedReplacement(x.source).source != source for x in chosen)


@pytest.mark.parametrize(
    ("old", "new", "within", "same"),
    [
        ("x + at, inside, 0.0", "x + at, columns < N, 0.0", True, True),
        ("* tl.rsqrt(", "/ tl.sqrt(", True, False),
        ("1e-5", "1.001e-5", False, False),
    ],
)
def test_the_audit_tells_a_harmless_change_from_a_harmful_one(old, new, within, same):
    original = twin_source("layer_norm")
    found = audit("layer_norm", original.replace(old, new), original, "cpu")
    assert (found.within_bounds, found.same_bits) == (within, same)


def test_the_docs_show_the_results_of_every_case():
    found, page = (
        read_rows(rows.RESULTS, rows.Row),
        (Path(__file__).parents[2] / "docs" / "gates-measured.md").read_text(),
    )
    assert [row for row in found if not row.is_as_required] == []
    assert {row.name for row in found if row.part == "wrong"} >= {x.name for x in CASES.values() if not x.gpu}
    assert [text for text in (found[0].machine, *rows.tables(found)) if text not in page] == []
