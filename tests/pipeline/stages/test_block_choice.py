"""Candidates are timed and chosen inside their block, and equal blocks are searched once."""

import functools

import pytest
import torch
from msgspec import structs
from pretend import LAUNCH_MS, Device, Troubled, in_session, source, timing

from kopt.bundle.schema import GateResult
from kopt.errors import Cause
from kopt.graph.trace import trace_function
from kopt.pipeline.device import jobs
from kopt.pipeline.stages import block_choice
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.proof import prove_calls
from kopt.pipeline.stages.survey import survey_model


@functools.cache
def layered(layers):
    def model(x, *weights):
        for first, second in zip(weights[::2], weights[1::2], strict=True):
            x = x + ((x.softmax(1) @ first).cumsum(0) @ second).tanh()
        return x

    weights = [torch.empty(shape) for _ in range(layers) for shape in ((64, 32), (32, 64))]
    return trace_function(model, [torch.empty(64, 64), *weights], weights=len(weights))


def device_with(layers, kind=Device, *args):
    device = kind(*args)
    device.graph = layered(layers)
    device.ops = [i for i, node in enumerate(device.graph.nodes) if not node.is_input]
    return device


def prove(folder, device, *offers, **options):
    """Each offer is the op to replace, a source and perhaps a rule. Gives the proof, and the sites of each kept."""

    async def work(session):
        survey = await survey_model(session)
        tried = []
        for ops, text, *rule in offers:
            if isinstance(ops, str):
                region = next(region for region in survey.regions if region.ops == (ops,))
            else:
                (region,) = {survey.add(0, 0, survey.cutters[0, 0].cut(nodes)) for nodes in ops}
            tried.append(await try_source(session, region, text, f"rule:{''.join(rule) or len(tried)}", ""))
        (proof,) = await prove_calls(session, survey, tried)
        return proof, {tried.index(choice.candidate): len(choice.sites) for choice in proof.kept}

    return in_session(work, folder, device, **options)


def count(device, kind):
    return sum(isinstance(job, kind) for job in device.jobs)


@pytest.mark.parametrize("layers", [3, 30])
def test_gains_that_the_block_bears_out_cost_one_timing_at_any_depth(tmp_path, layers):
    device = device_with(layers)
    _, kept = prove(tmp_path, device, ("cumsum", source(2.0)), ("tanh", source(4.0)))
    assert kept == {0: layers, 1: layers}
    assert [count(device, kind) for kind in (jobs.TimeBlock, jobs.GateModel, jobs.GateSpeed)] == [1, 1, 1]


def test_a_block_is_timed_with_its_neighbours(tmp_path):
    prove(tmp_path, device := device_with(5), ("cumsum", source(2.0)))
    (job,) = (job for job in device.jobs if isinstance(job, jobs.TimeBlock))
    nodes = job.region.graph.nodes
    layer = ["_softmax", "mm", "cumsum", "mm", "tanh", "add"]
    assert [node.name for node in nodes if not node.is_input] == [*layer[3:], *layer, *layer[:2]]
    ((site,),) = (placed.sites for placed in job.placed)
    assert [nodes[i].name for i in (*site.inputs, *site.outputs)] == ["mm", "cumsum"]


def test_the_best_in_its_block_beats_the_best_alone(tmp_path):
    offers = ("cumsum", source(9.0, "SLOWS")), ("cumsum", source(2.0)), ("tanh", source(9.0, "HURTS"))
    proof, kept = prove(tmp_path, device := device_with(4), *offers, ("_softmax", source(3.0)))
    assert kept == {1: 4, 3: 4}
    assert [gate.detail for gate in proof.dropped.values()] == ["Its block is no slower without it."]
    assert count(device, jobs.GateModel) == count(device, jobs.GateSpeed) == 1


@pytest.mark.parametrize(("words", "kept"), [("", {0: 4, 1: 4}), ("HURTS", {1: 4})])
def test_one_that_loses_alone_but_may_overlap_is_kept_only_if_its_block_gains(tmp_path, words, kept):
    class Overlapping(Device):
        def TryCandidate(self, job):
            if "CHAINED" not in job.source:
                return super().TryCandidate(job)
            return structs.replace(super().TryCandidate(job), timing=timing(10.0, 10.4), overlap_ms=1.0)

    offers = ("cumsum", source(1.06, "CHAINED", words)), ("tanh", source(2.0))
    assert prove(tmp_path, device_with(4, Overlapping), *offers)[1] == kept


def test_the_prediction_is_what_the_blocks_measured(tmp_path):
    proof, _ = prove(tmp_path, device_with(4), ("cumsum", source(9.0, "SLOWS")), ("tanh", source(2.0)))
    timing = proof.gates[-1].timing
    assert timing.predicted == pytest.approx(6 / (6 - 0.1 - 0.5)) == pytest.approx(timing.speedup)


def test_winners_that_all_lose_in_place_cost_no_compilation_of_the_model(tmp_path):
    offers = [(op, source(1.5, "HURTS")) for op in ("cumsum", "tanh", "_softmax")]
    proof, kept = prove(tmp_path, device := device_with(4), *offers)
    assert not kept and len(proof.dropped) == 3 and count(device, jobs.GateModel) == 0


def test_candidates_of_one_layout_are_chosen_together(tmp_path):
    class Copying(Device):
        def saved_ms(self, placed):
            layouts = {"LAST" in text for text, _ in placed}
            return super().saved_ms(placed) - LAUNCH_MS * len(placed) * (len(layouts) > 1)

    last = [("cumsum", source(3.0, "LAST"), "last"), ("tanh", source(2.5, "LAST"), "last")]
    first = [("cumsum", source(2.0), "first"), ("tanh", source(3.0), "first")]
    assert prove(tmp_path, device_with(3, Copying), *last, *first)[1] == {0: 3, 1: 3}


@pytest.mark.parametrize(("words", "kept"), [("", {0: 1}), ("SLOWS", {1: 3})])
def test_a_candidate_over_several_blocks_must_beat_theirs_in_place(tmp_path, words, kept):
    device = device_with(3)
    assert prove(tmp_path, device, ([device.ops[:-1]], source(2.0, words)), ("cumsum", source(9.0)))[1] == kept


def test_a_baseline_that_drifts_between_two_trials_does_not_favour_the_slower(tmp_path):
    class Drifting(Device):
        def TryCandidate(self, job):
            trial = super().TryCandidate(job)
            ms = trial.timing.baseline_ms[0] * (1.1 if "DRIFTED" in job.source else 1)
            return structs.replace(trial, timing=timing(ms, ms / trial.timing.speedup))

    device = device_with(12, Drifting)
    offers = ([device.ops[:-1]], source(36.0)), ([device.ops[:-1]], source(17.0, "DRIFTED"))
    assert prove(tmp_path, device, *offers)[1] == {0: 1}


def test_rivals_for_nearly_a_whole_model_are_not_timed_again(tmp_path):
    device = device_with(12)
    assert prove(tmp_path, device, *(([device.ops[:-1]], source(speed)) for speed in (2.0, 3.0)))[1] == {1: 1}
    assert count(device, jobs.TimeBlock) == 0


def test_a_site_may_reach_into_the_next_block(tmp_path):
    device = device_with(4)
    adds = [i for i in device.ops[:-1] if device.graph.nodes[i].name == "add"]
    _, kept = prove(tmp_path, device, ([(i, i + 1) for i in adds], source(2.0)), ("_softmax", source(1.5)))
    assert kept == {0: 3, 1: 1}


def test_a_block_that_cannot_be_timed_is_left_to_the_gates(tmp_path):
    class Failing(Device):
        def TimeBlock(self, job):
            return GateResult("speed", "failed", "It did not compile.")

    crashing = device_with(3, Troubled, jobs.TimeBlock, 9, lambda x: x + 1, Cause.CRASH)
    for number, device in enumerate((device_with(3, Failing), crashing)):
        (folder := tmp_path / str(number)).mkdir()
        assert prove(folder, device, ("cumsum", source(2.0)), ("tanh", source(2.0, "DRIFTS")))[1] == {0: 3}


def test_a_repeated_build_times_no_block_again(tmp_path):
    offers = ("cumsum", source(9.0, "SLOWS")), ("cumsum", source(2.0))
    assert prove(tmp_path, device_with(3), *offers)[1] == prove(tmp_path, again := device_with(3), *offers)[1] == {1: 3}
    assert count(again, jobs.TimeBlock) == 0


def test_with_agents_a_timing_that_the_machine_spoiled_is_not_made_again(tmp_path):
    offer, killed = ("cumsum", source(2.0)), device_with(3, Troubled, jobs.TimeBlock, 9)
    prove(tmp_path, killed, offer)
    for options, timings in (({"llm_model": "m", "llm_batch": tmp_path}, 0), ({}, 1)):
        prove(tmp_path, again := device_with(3), offer, **options)
        assert count(again, jobs.TimeBlock) == timings


@pytest.mark.parametrize(("word", "cap"), [("SLOWS", 10_000), ("HURTS", 300)])
def test_a_cap_on_memory_leaves_the_next_best_its_chance(tmp_path, word, cap):
    offers = ("cumsum", source(9.0, word, "HOLDS 100")), ("cumsum", source(2.0, "HOLDS 100"))
    assert prove(tmp_path, device_with(3), *offers, max_extra_memory=cap)[1] == {1: 3}


def test_the_member_at_fault_is_found_among_more_than_one_round_doubts(tmp_path, monkeypatch):
    monkeypatch.setattr(block_choice, "_MOST_DOUBTED", 2)
    offers = ("cumsum", source(1.2)), ("_softmax", source(1.3)), ("tanh", source(1.4, "HURTS"))
    assert prove(tmp_path, device_with(3), *offers)[1] == {0: 3, 1: 3}
