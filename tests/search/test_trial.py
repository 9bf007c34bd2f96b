"""What a trial says of a candidate, and what it leaves for the next."""

import pytest
import torch

from kopt.graph.environment import environment
from kopt.graph.replacement import Program
from kopt.graph.trace import trace_function
from kopt.workers import jobs, tensors
from kopt.workers.trial import bench_for, try_candidate

CPU = torch.device("cpu")


@pytest.fixture
def region(tmp_path):
    inputs = [torch.ones(4), torch.full((4,), 0.7319)]
    files = tuple(str(tmp_path / name) for name in "xw")
    for tensor, file in zip(inputs, files, strict=True):
        tensors.write(tensors.raw_bytes(tensor), file)
    graph = trace_function(lambda x, w: x * w, inputs, weights=1)
    return jobs.RegionInputs(jobs.Target(environment(CPU), 0), jobs.Settings({}, 0, None), graph, files)


def preparing(line):
    return f"import torch\n\ndef prepare(w):\n    {line}\n    return w\n\ndef run(x, w):\n    return x * w\n"


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("torch.ops.aten.t.default([w, w])", "aten::t()"),
        ("assert w.dim() == 2, f'{w} has {len(w)} values'", "has 4 values"),
        ("raise ValueError(f'the first is {w[0]}')", "Line 4, in prepare: ValueError: the first is"),
    ],
)
def test_an_error_quotes_no_value_of_a_weight(region, line, kept):
    detail = try_candidate(jobs.TryCandidate(region, preparing(line))).failure.detail
    assert kept in detail and "731" not in detail


def test_a_slower_candidate_that_must_win_is_spared_gate_2(region, monkeypatch):
    monkeypatch.setattr("kopt.workers.trial.device_times", lambda *_, **__: ([1.0] * 7, [2.0] * 7))
    source = preparing("w = w + 0")
    lost = try_candidate(jobs.TryCandidate(region, source, must_win=True))
    assert ([gate.gate for gate in lost.gates], lost.timing) == (["static", "speed"], None)
    assert try_candidate(jobs.TryCandidate(region, source)).timing.prepared_bytes == 16


def test_timing_a_config_cannot_change_the_weights_of_later_candidates(region):
    bench = bench_for(region, CPU)
    bench.eager_ms(Program(preparing("w.zero_()")))
    assert bench.inputs[1].all()
