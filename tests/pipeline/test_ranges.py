"""Declaring a range of sizes, writing candidates for it, and gating them across it."""

import functools

import pytest
import torch
from msgspec import structs
from pretend import Device, in_session, source, survey_of, timing
from proposals import range_proposals
from torch.export import Dim

from kopt import Call, Spec, SpecError
from kopt._torch.serving.symbolic_shapes import trace_open
from kopt.bundle.schema import Bound, GateResult, Launch
from kopt.capture.dynamic_shapes import range_from_shapes
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Sample, Settings
from kopt.gates.static import gate_open_sizes
from kopt.graph.replacement import LoadedReplacement
from kopt.pipeline.stages.agent_regions import AgentRegions
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.proof import prove_calls
from kopt.pipeline.stages.survey import survey_model
from kopt.profile.roofline import Ceilings
from kopt.profile.schema import Profile

BATCH, LENGTH = Dim("batch", max=8), Dim("length", min=4, max=40)


def attend(x, extra=None, mask=None):
    return x


def test_every_spelling_of_dynamic_shapes_gives_the_same_range():
    call = Call(torch.ones(2, 6, 5), mask=torch.ones(6, 2).T)
    spellings = [
        {"x": {0: BATCH, 1: LENGTH}, "mask": {0: BATCH, -1: LENGTH}},
        ((BATCH, LENGTH, None), [BATCH, LENGTH]),
        {"x": [BATCH, LENGTH, Dim.STATIC], "mask": (BATCH, LENGTH)},
    ]
    (found,) = {range_from_shapes(spelling, attend, call) for spelling in spellings}
    assert found.bounds == (Bound("batch", 1, 8), Bound("length", 4, 40))
    assert [one.tensor.stride for one in found.arguments] == [("5*length", 5, 1), (1, "batch")]
    nested = range_from_shapes(
        {"extra": {"past": [{0: 2 * BATCH + 1}]}, "x": [BATCH]}, attend, Call(torch.ones(2), {"past": [torch.ones(5)]})
    )
    assert nested.arguments[1].tensor.shape == ("2*batch+1",)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"y": {0: BATCH}}, "names 'y'"),
        ({"x": {0: Dim("open")}}, "no upper bound"),
        ({"x": {0: Dim.AUTO}}, "no name"),
        ({"x": {2: BATCH}}, "does not fit it"),
        ({"x": BATCH}, "does not fit it"),
        ({"x": {0: LENGTH}}, "4 <= length <= 40"),
        ({"x": {0: BATCH, 1: BATCH}}, "share a name"),
        ({"x": {0: BATCH, 1: Dim("batch", max=9)}}, "two sets of bounds"),
        ({"x": {0: 2 * BATCH}}, "by itself"),
        ([None, None], "each of the 1"),
    ],
)
def test_a_bad_declaration_names_its_fault(shapes, words):
    with pytest.raises(SpecError, match=words):
        range_from_shapes(shapes, attend, Call(torch.ones(2, 6)))


class Pooled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu() @ self.weight + super().forward(x).mean(1, keepdim=True)


@functools.cache
def traced():
    spec = Spec(Pooled(32, 32), (torch.randn(3, 10, 32),), dynamic_shapes=[{0: BATCH, 1: LENGTH}])
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    return captured, captured.trace()


def test_a_batch_of_one_is_a_call_of_its_own_and_the_rules_serve_both():
    captured, trace = traced()
    assert [{sample.sizes["batch"] == 1 for sample in call.samples} for call in trace.calls] == [{False}, {True}]
    for number, call in enumerate(trace.calls):
        proposals = range_proposals(call, trace.target.environment)
        assert {"reduce_first", "split_matmul"} <= {proposal.rule for proposal in proposals}
        for proposal in proposals:
            for config in LoadedReplacement(proposal.source).configs[:2]:
                assert (
                    gate_open_sizes(captured, number, proposal.source, (config, {}), [proposal.site]).status == "passed"
                )


@pytest.mark.parametrize(
    "body", ["x.view(30, 32) @ w.T + b", "x @ w.T + b if x.shape[0] > 20 else x + b", "x[: len(x)] + b"]
)
def test_a_candidate_that_assumes_a_size_fails_gate_1(body):
    captured, trace = traced()
    call = trace.calls[0]
    proposals = range_proposals(call, trace.target.environment)
    site = min((proposal.site for proposal in proposals if len(proposal.site.inputs) == 3), key=lambda s: len(s.nodes))
    assert (
        gate_open_sizes(captured, 0, "def run(x, w, b):\n    return x @ w.T + b\n", ({}, {}), [site]).status == "passed"
    )
    result = gate_open_sizes(captured, 0, f"def run(x, w, b):\n    return {body}\n", ({}, {}), [site])
    assert result.status == "failed" and "every size in the bounds" in result.detail


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        (lambda rows, length: length < rows * length * ((length + 127) // 128), True),  # torch's, of a packed mask
        (lambda rows, length: rows * length != length + 1, True),
        (lambda rows, length: (length + 127) // 128 * 128 >= length, True),
        (lambda rows, length: rows * length != 7 * 4001, False),
        (lambda rows, length: length < 8192, False),
        (lambda rows, length: length % 16 == 0, False),
    ],
)
def test_a_condition_on_sizes_is_an_assumption_only_if_some_size_in_the_bounds_breaks_it(condition, holds):
    def fn(rows, length, x):
        return x + bool(condition(rows, length))

    ranges = {"rows": (4, 2, 64), "length": (128, 16, 8192)}
    _, assumed = trace_open(fn, ranges, lambda *sizes: [torch.empty(sizes)])
    assert (not assumed) == holds


def test_the_agents_are_told_the_bounds_and_which_inputs_vary():
    _, trace = traced()
    products = [[i for i, node in enumerate(call.graphs[0].graph.nodes) if node.name == "mm"] for call in trace.calls]
    launches = tuple(((Launch("mm", "vendor", 1.0, tuple(nodes), ("mm",)),),) for nodes in products)
    profile = Profile(launches, (({"mm": ""},),) * 2, Ceilings(1e6, 1e9, 0.001))
    texts = [one.brief.text() for one in AgentRegions(survey_of(trace, profile)).assign([])]
    varying = next(text for text in texts if "`size_batch=3`, `size_length=10`" in text).partition("sizes vary")[2]
    assert "1 <= batch <= 8 and 4 <= length <= 40" in varying
    assert "[320, 32]" in varying and "[32, 32]" not in varying


def test_a_graph_break_is_refused_with_the_way_out():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    with pytest.raises(SpecError, match="captures 2 graphs"):
        CapturedModel(Spec(broken, (torch.ones(2),), dynamic_shapes=[[BATCH]]), Settings({}, 0, None, None)).trace()


class Ranged(Device):
    """Samples of 16 (the example), 64, 33, 9 and 2. A source says at which of them it goes wrong."""

    SIZES = (16, 64, 33, 9, 2)

    def TraceModel(self, job):
        trace = super().TraceModel(job)
        samples = tuple(Sample({"n": n}, self.graph) for n in self.SIZES)
        call = structs.replace(trace.calls[0], bounds=(Bound("n", 2, 64),), samples=samples)
        return structs.replace(trace, calls=(call,))

    def GateOpenSizes(self, job):
        return GateResult("static", "failed" if "FIXED" in job.source else "passed")

    def TryCandidate(self, job):
        size = job.pinned and job.pinned[0].get("size_n")
        return super().TryCandidate(structs.replace(job, source=job.source.replace(f"OFF AT size_n {size}\n", "WRONG")))

    def GateModel(self, job):
        fails = any(f"STRAYS AT {self.SIZES[job.sample]}\n" in text for text in job.staged.sources.values())
        return GateResult("model", "failed" if fails else "passed")

    def GateSpeed(self, job):
        slow = any(f" SLOW{self.SIZES[job.sample]} " in text for text in job.staged.sources.values())
        return GateResult("speed", "passed", timing=timing(2.0, 3.0 if slow else 1.0))


def proved(folder, words):
    async def work(session):
        survey = await survey_model(session)
        text = source(2.0, words).replace("*inputs", "*inputs, size_n=16")
        candidate = await try_source(session, survey.regions[0], text, "file:test", "")
        return (await prove_calls(session, survey, [candidate]))[0]

    return in_session(work, folder, Ranged())


def test_every_gate_runs_at_every_sample(tmp_path):
    proof = proved(tmp_path, "")
    at = {name: [gate.sizes["n"] for gate in proof.gates if gate.gate == name] for name in ("region", "model", "speed")}
    assert at == {"region": [64, 33, 9, 2], "model": [16, 64, 33, 9, 2], "speed": [16, 64, 33, 9, 2]}
    assert proof.least == 0


@pytest.mark.parametrize(
    ("words", "gate"),
    [("FIXED", "static"), ("OFF AT size_n 33", "region"), ("STRAYS AT 2", "model"), ("SLOW64 .", "speed")],
)
def test_a_fault_at_one_size_drops_the_candidate(tmp_path, words, gate):
    proof = proved(tmp_path, words)
    assert (proof.kept, [failure.gate for failure in proof.dropped.values()]) == ([], [gate])


def test_a_set_that_gains_nothing_at_the_largest_size_is_spared_gate_3(tmp_path, monkeypatch):
    monkeypatch.setattr(Ranged, "GateModel", lambda *_: pytest.fail("gate 3 ran"))
    (failure,) = proved(tmp_path, "SLOW64 .").dropped.values()
    assert (failure.gate, failure.sizes) == ("speed", {"n": 64})


@pytest.mark.parametrize(("words", "least"), [("SLOW2 .", 9), ("SLOW9 .", 16), ("SLOW16 SLOW2 .", 33)])
def test_the_baseline_keeps_the_sizes_below_the_last_gain(tmp_path, words, least):
    proof = proved(tmp_path, words)
    assert proof.kept and proof.least == least
    assert min(gate.sizes["n"] for gate in proof.gates if gate.gate == "speed") == least
