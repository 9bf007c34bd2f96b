"""Gates 3 and 4 over several candidates and calls, and what the journal does with failures that are the machine's."""

import itertools
from unittest import mock

import pytest
import torch
from msgspec import structs
from pretend import Device, Troubled, build, in_session, matmul_then_scan, source, speedup, timing

from kopt.bundle.schema import GateResult
from kopt.errors import Cause, IncompatibleBundle
from kopt.gates.candidate import Candidate, best_first
from kopt.gates.trial import Trial
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.proof import prove_calls
from kopt.pipeline.stages.rule_candidates import try_rules
from kopt.pipeline.stages.survey import survey_model
from kopt.rules import Proposal


def four_passes(x):
    return x.cumsum(0).softmax(1).cumprod(0).tanh()


def prove(folder, *sources, device=None, **options):
    """`sources` go to the regions in turn. For each call: the numbers of those kept, and the gate of each dropped."""

    async def work(session):
        survey = await survey_model(session)
        pairs = zip(itertools.cycle(survey.regions), sources)
        tried = [await try_source(session, region, text, "file:test", "") for region, text in pairs]
        return [
            (
                sorted(tried.index(choice.candidate) for choice in proof.kept),
                {tried.index(candidate): failure.gate for candidate, failure in proof.dropped.items()},
            )
            for proof in await prove_calls(session, survey, tried)
        ]

    return in_session(work, folder, device or Device(four_passes), **options)


@pytest.mark.parametrize(("word", "gate"), [("DRIFTS", "model"), ("RACES", "speed"), ("HURTS", "speed")])
def test_exactly_the_candidates_at_fault_are_dropped(tmp_path, word, gate):
    for faulty in itertools.product((False, True), repeat=4):
        sources = [source(2.0 + i, word * fault) for i, fault in enumerate(faulty)]
        kept = [i for i, fault in enumerate(faulty) if not fault]
        assert prove(tmp_path, *sources) == [(kept, {i: gate for i in range(4) if i not in kept})]


def test_a_float32_convolution_is_suspected_first(tmp_path):
    def stem(x):
        return four_passes(torch.conv1d(x, torch.ones(64, 64, 1)))

    async def work(session):
        survey = await survey_model(session)
        texts = {region: source(2.0, "DRIFTS" * ("convolution" in region.ops)) for region in survey.regions}
        tried = [await try_source(session, region, text, "file:test", "") for region, text in texts.items()]
        return survey, (await prove_calls(session, survey, tried))[0]

    survey, proof = in_session(work, tmp_path, device := Device(stem))
    assert len(proof.kept) >= 4 and ["convolution" in survey[c.region].ops for c in proof.dropped] == [True]
    assert sum(isinstance(job, jobs.GateModel) for job in device.jobs) == 2


def test_a_dropped_candidate_leaves_its_place_to_the_next_best(tmp_path):
    sources = source(9.0, "DRIFTS"), *[source(2.0)] * 3, source(3.0)
    assert prove(tmp_path, *sources) == [([1, 2, 3, 4], {0: "model"})]


def test_a_set_that_is_slower_only_in_the_whole_model_costs_one_compilation_and_keeps_the_baseline(tmp_path):
    device = Device(four_passes)
    sources = *[source(3.0, "DRAGS")] * 4, source(2.0)
    assert prove(tmp_path, *sources, device=device) == [([], dict.fromkeys(range(4), "speed"))]
    assert [type(job) for job in device.jobs if hasattr(job, "staged")] == [jobs.GateModel, jobs.GateSpeed]


@pytest.mark.parametrize(("word", "kept", "timings"), [("", [0, 1], 1), ("DRAGS", [], 3)])
def test_replays_gain_does_not_carry_replacements_that_lose_and_is_part_of_the_prediction(
    tmp_path, word, kept, timings
):
    class Replaying(Device):
        def GateSpeed(self, job):
            theirs, ours = self.model_ms(job.against), self.model_ms(job.staged)
            if job.against:
                return super().GateSpeed(job)
            both = structs.replace(timing(theirs + 20, ours + 5), device_ms=(theirs, ours))
            return GateResult("speed", "passed", timing=both)

    async def work(session):
        survey = await survey_model(session)
        tried = [await try_source(session, one, source(2.0, word), "file:test", "") for one in survey.regions[:2]]
        (proof,) = await prove_calls(session, survey, tried)
        return sorted(tried.index(choice.candidate) for choice in proof.kept), proof.gates[-1].timing

    device = Replaying(four_passes)
    found, last = in_session(work, tmp_path, device, compile={"mode": "reduce-overhead"}, frozen=True)
    assert found == kept and sum(isinstance(job, jobs.GateSpeed) for job in device.jobs) == timings
    assert last.predicted == (pytest.approx(last.speedup) if kept else None)


def test_a_gain_that_could_not_pass_gate_4_costs_no_compilation(tmp_path):
    device = Device(four_passes)
    assert prove(tmp_path, source(1.02), device=device) == [([], {0: "speed"})]
    assert not any(hasattr(job, "staged") for job in device.jobs)


def test_of_one_regions_candidates_the_best_ratio_goes_first_whatever_its_baseline_read():
    timings = {"slow": ("one", 3.1, 0.06), "quick": ("one", 3.0, 0.05), "apart": ("other", 4.0, 1.0)}
    candidates = [
        Candidate(region, "", "file:test", name, Trial((), timing=timing(baseline_ms, ms)))
        for name, (region, baseline_ms, ms) in timings.items()
    ]
    assert [candidate.summary for candidate in best_first(candidates)] == ["quick", "apart", "slow"]


def test_a_gain_under_three_percent_keeps_the_baseline_unless_speed_is_not_asked_for(tmp_path):
    assert prove(tmp_path, source(1.1)) == [([], {0: "speed"})]  # 40 ms become 39.1 ms
    assert prove(tmp_path, source(1.1), speed_gate=False) == [([0], {})]


@pytest.mark.parametrize(("cap", "kept"), [(None, [0, 1, 2, 3]), ("1kB", [1, 2, 3]), (400, [1, 3]), (0, [3])])
def test_the_memory_cap_keeps_the_most_gain_that_fits(tmp_path, cap, kept):
    sources = source(9.0, "HOLDS 1000"), source(3.0, "HOLDS 400"), source(2.0, "HOLDS 400"), source(2.0)
    assert prove(tmp_path, *sources, max_extra_memory=cap) == [(kept, {})]


@pytest.mark.parametrize(("cap", "kept"), [(1400, [0, 1, 2, 3]), (800, [1, 2, 3]), (400, [1, 2]), (399, [])])
def test_what_a_live_model_prepares_within_a_call_counts_once_towards_the_cap(tmp_path, cap, kept):
    brief = (source(speed, f"HOLDS {size} BRIEFLY") for speed, size in ((9.0, 1000), (3.0, 400), (2.5, 400)))
    assert prove(tmp_path, *brief, source(2.0, "HOLDS 400"), max_extra_memory=cap) == [(kept, {})]


def test_each_example_call_is_judged_alone(tmp_path):
    class DriftsOnOneCall(Device):
        def GateModel(self, job):
            return super().GateModel(job) if job.call else GateResult("model", "passed")

    device = DriftsOnOneCall(four_passes, calls=2)
    assert prove(tmp_path, source(2.0), source(2.0, "DRIFTS"), device=device) == [([0, 1], {}), ([0], {1: "model"})]


JOBS = [jobs.ExportTensors, jobs.TryCandidate, jobs.GateModel, jobs.GateSpeed]


@pytest.mark.parametrize("near", [False, True])
def test_a_variant_is_tried_only_after_a_near_miss(tmp_path, near):
    class Missing(Device):
        def TryCandidate(self, job):
            return structs.replace(super().TryCandidate(job), near_miss=near)

    async def work(session):
        survey = await survey_model(session)
        region = survey.regions[0]
        for other in survey.regions:
            other.proposals.clear()
        even, away = (
            Proposal("test", region.sites[0], f"{source(2.0)}\nTIES_AWAY = {value}\n", "", uses_triton=True)
            for value in (False, True)
        )
        region.proposals.append(structs.replace(even, variant=away))
        return ["TIES_AWAY = True" in candidate.source for candidate in await try_rules(session, survey)]

    assert in_session(work, tmp_path, Missing(four_passes)) == [False, True][: 1 + near]


def by_rules(folder, device):
    return build(folder, device, llm_model=None)


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_whose_worker_was_killed_gets_a_second_try(tmp_path, kind):
    assert speedup(by_rules(tmp_path, Troubled(kind, 1, matmul_then_scan))) == pytest.approx(4 / 3)


@pytest.mark.parametrize("cause", [Cause.OUT_OF_MEMORY, Cause.TIMEOUT])
@pytest.mark.parametrize("kind", JOBS)
def test_a_transient_failure_does_not_outlive_its_cause(tmp_path, kind, cause):
    first = by_rules(tmp_path, Troubled(kind, 10, matmul_then_scan, cause))
    assert first.stitch.replacements == ()
    assert by_rules(tmp_path, Troubled(kind, 20, matmul_then_scan, cause)) == first
    assert speedup(by_rules(tmp_path, Device(matmul_then_scan))) == pytest.approx(4 / 3)


def test_a_crash_of_the_candidates_own_making_is_not_tried_again(tmp_path):
    first = by_rules(tmp_path, Troubled(jobs.TryCandidate, 1, matmul_then_scan, Cause.CRASH))
    assert first.stitch.replacements == () and by_rules(tmp_path, Device(matmul_then_scan)) == first


@pytest.mark.parametrize(("whole_speed", "kept"), [(1.5, 4), (3.0, 1)])
def test_a_fused_candidate_must_beat_its_parts_together(tmp_path, whole_speed, kept):
    async def work(session):
        survey = await survey_model(session)
        pairs = [*((region, source(2.0)) for region in survey.regions), (survey.whole_graph(), source(whole_speed))]
        tried = [await try_source(session, region, text, "file:test", "") for region, text in pairs]
        return (await prove_calls(session, survey, tried))[0].kept

    assert len(in_session(work, tmp_path, Device(four_passes))) == kept


@pytest.mark.parametrize("sources", [(), (source(2.0, "HURTS"),)])
def test_a_replayed_call_faces_gates_3_and_4_with_nothing_replaced(tmp_path, sources):
    class Wrong(Device):
        def GateModel(self, job):
            return GateResult("model", "failed", "The logits drift.")

    graphs = {"compile": {"mode": "reduce-overhead"}, "frozen": True}
    device = Device(four_passes)
    assert prove(tmp_path, *sources, device=device, **graphs)[0][0] == []
    gated = [(type(job), job.staged.sources) for job in device.jobs if hasattr(job, "staged")]
    assert gated == [(jobs.GateModel, {}), (jobs.GateSpeed, {})]
    with pytest.raises(IncompatibleBundle, match=r"The logits drift.\nBuild and load it with live weights"):
        prove(tmp_path / "wrong", *sources, device=Wrong(four_passes), **graphs)


@pytest.mark.parametrize(("workload", "writes"), [(True, True), (True, False), (False, True)])
def test_with_live_weights_only_a_workloads_step_is_a_replayed_call(workload, writes):
    session = mock.Mock(**{"options.compile": {"mode": "reduce-overhead"}, "trace.workload": workload})
    session.trace.target.environment = mock.Mock(frozen=False, device="cuda")
    session.trace.calls = [mock.Mock(graphs=[mock.Mock(**{"graph.writes": {0: 1} if writes else {}})])]
    assert Session.replays(session, 0) == (workload and writes)


def test_a_fault_of_replay_is_not_blamed_on_each_candidate_in_turn(tmp_path):
    class Wrong(Device):
        def GateModel(self, job):
            return GateResult("model", "failed", "The logits drift.")

    device, sources = Wrong(four_passes), [source(2.0 + i) for i in range(4)]
    with pytest.raises(IncompatibleBundle, match="even with no replacement"):
        prove(tmp_path, *sources, device=device, compile={"mode": "reduce-overhead"}, frozen=True)
    assert [len(job.staged.sources) for job in device.jobs if isinstance(job, jobs.GateModel)] == [4, 2, 1, 0]
