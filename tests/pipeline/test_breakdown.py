"""A call's time by region and by block."""

import math
import random

import pretend
import pytest
import torch
from msgspec import structs

from kopt.bundle.schema import Launch
from kopt.capture.schema import TracedGraph
from kopt.graph.printing import op_names
from kopt.graph.trace import trace_function
from kopt.pipeline.breakdown import block_profiles
from kopt.profile.attribution import does_work
from kopt.profile.roofline import Ceilings
from kopt.profile.schema import Profile

SQUARE = 64 * 64 * 4
# A square takes 1 ms to move, and a product of two 1.5 ms.
CEILINGS = Ceilings(SQUARE, 4 * 64**3, 0.01)


def graph_of(fn, weights=0):
    return trace_function(fn, [torch.ones(64, 64) for _ in range(fn.__code__.co_argcount)], weights)


def survey_of(graph, *launched, inlined=(), runs=1, ceilings=CEILINGS):
    """Each launch is its time and its nodes."""
    trace = pretend.Device().TraceModel(None)
    trace = structs.replace(trace, calls=(structs.replace(trace.calls[0], graphs=(TracedGraph("", graph, runs),)),))
    named = [(op_names(graph, nodes), ms, tuple(nodes)) for ms, nodes in launched]
    launches = tuple(Launch("x", "vendor" if "mm" in ops else "triton", ms, nodes, ops) for ops, ms, nodes in named)
    return pretend.survey_of(trace, Profile(((launches,),), (({},),), ceilings, ((inlined,),)), rules=())


def times(survey):
    return {" ".join(region.ops): pytest.approx((region.ms, region.floor_ms)) for region in survey.regions}


def layers(x, weight):
    x = x + torch.rand_like(x)
    for _ in range(3):
        x = x + ((x.softmax(1) @ weight.sin()).relu() @ weight.t()).max(1, keepdim=True).values
    return x.cumsum(0)


@pytest.mark.parametrize("seed", range(20))
def test_groups_and_blocks_add_up_to_the_call_however_ops_are_fused_and_no_floor_is_above_its_time(seed):
    graph, rng = graph_of(layers, weights=1), random.Random(seed)
    ops = [i for i in range(len(graph.nodes)) if does_work(graph, i)]
    launched = [(10 ** rng.uniform(-3, 2), sorted(rng.sample(ops, rng.randrange(4)))) for _ in range(rng.randrange(30))]
    survey = survey_of(graph, *launched, runs=2)
    for start in ops:
        if site := survey.cutters[0, 0].cut(range(start, min(start + 5, len(graph.nodes)))):
            survey.add(0, 0, site)
    sites, blocks = [site for region in survey.regions for site in region.sites], block_profiles(survey)
    grouped, outside = sum(site.ms for site in sites if site.is_group), sum(block.outside_ms for block in blocks)
    assert [grouped + outside, sum(block.ms for block in blocks)] == pytest.approx(2 * survey.call_ms, abs=1e-3)
    homeless = (ms for ms, nodes in launched if not nodes or any(map(graph.stays, nodes)))
    assert outside <= 2 * math.fsum(homeless) + 1e-3
    assert all(site.floor_ms <= site.ms for site in sites)


def test_blocks_come_by_what_is_left_in_all_their_repeats_with_their_regions_likewise():
    graph = graph_of(layers, weights=1)
    ms = {"rand_like": 5.0, "mm": 3.0, "relu": 10.0, "cumsum": 20.0}
    survey = survey_of(graph, *((ms[node.name], [i]) for i, node in enumerate(graph.nodes) if node.name in ms))
    layer, end, start = block_profiles(survey)
    assert (layer.ops, layer.repeats, layer.ms, end.ms, start.ms, start.outside_ms) == (("mm", "mm"), 3, 48, 20, 5, 5)
    assert [(survey[one.region].ops[-1], one.count) for one in layer.regions] == [("relu", 3), ("mm", 3), ("mm", 3)]


def test_a_library_call_belongs_to_its_product_and_a_weight_s_transform_to_its_readers():
    graph = graph_of(lambda x, weight: (x @ (made := weight.sin()) + x) * made, weights=1)
    survey = survey_of(graph, (4.0, [2]), (30.0, [3, 4]), (10.0, [5]))
    assert [region.ms for region in survey.regions] == [32, 12]
    assert survey.add(0, 0, survey.cutters[0, 0].cut([3])).ms == 32


def test_the_launches_of_one_op_are_one_region():
    survey = survey_of(graph_of(lambda x: x.sin().softmax(1).cos()), (3.0, [1, 2]), (1.0, [2]), (4.0, [2, 3]))
    assert times(survey) == {"sin _softmax cos": (8, 2.01)}


def test_part_of_a_fused_kernel_is_at_its_floor_only_if_the_kernel_is():
    graph = graph_of(lambda x: x.sin().cumsum(0).cos())
    for ms, objection in (2.1, "at its floor"), (4.5, None):
        survey = survey_of(graph, (ms, [1, 2, 3]), inlined=(1, 2))
        part = survey.add(0, 0, survey.cutters[0, 0].cut([2]))
        assert (part.ms, survey.objection(part)) == (pytest.approx(ms / 3), objection)


def test_a_value_that_inductor_never_stores_adds_nothing_to_a_floor():
    graph = graph_of(lambda x: ((made := x.sin()).sum(), made.amax()))
    floors = [
        survey_of(graph, (9.0, [1, 2]), (1.0, [3]), inlined=inlined).regions[0].floor_ms for inlined in ((), (1,))
    ]
    assert floors == pytest.approx([2.01, 1.01], abs=0.001)


def test_a_region_that_refutes_its_floor_is_not_taken_for_finished():
    survey = survey_of(graph_of(lambda x: x.sin()), (1.0, [1]))
    (region,) = survey.regions
    assert (region.floor_ms, region.floor_known, survey.objection(region)) == (0.01, False, None)
    assert not block_profiles(survey)[0].regions[0].floor_known


def test_a_library_call_that_beats_the_measured_rate_raises_it_for_the_others():
    graph, ceilings = graph_of(lambda x: x @ x @ x.t()), structs.replace(CEILINGS, bytes=1e12)
    survey = survey_of(graph, (0.75, [1]), (1.5, [3]), ceilings=ceilings)
    assert [(region.floor_ms, region.floor_known) for region in survey.regions] == [(0.76, True), (0.75, True)]


def test_a_build_records_its_blocks(tmp_path):
    (block,) = pretend.build(tmp_path, llm_model=None).build.blocks
    assert (block.ms, len([one for one in block.regions if not one.overlaps])) == (2 * pretend.LAUNCH_MS, 2)
