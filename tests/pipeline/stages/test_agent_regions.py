"""What the agents work on, whatever the analyst says."""

import pytest
from pretend import Device, survey_of

from kopt.agents.roles.analyst import Group
from kopt.pipeline.stages.agent_regions import AgentRegions


def chain(x):
    return x.cumsum(0).sin().tanh()


def layers(x):
    return x.cumsum(0).sin().tanh().cumsum(0).sin()


def pick(model, *groups):
    """Groups name regions by their op. Returns the ops and the count of each region that is assigned."""
    device = Device(model)
    survey = survey_of(device.TraceModel(None), device.ProfileModel(None))
    ids = {region.ops[0]: region.id for region in survey.regions}
    assigned = AgentRegions(survey, []).assign([Group([ids.get(op, op) for op in group]) for group in groups])
    return sorted((survey[one.region].ops, survey[one.region].count) for one in assigned)


def test_a_group_is_fused_in_every_layer():
    assert pick(layers, ["cumsum", "sin"]) == [(("cumsum", "sin"), 2), (("tanh",), 1)]


def test_a_group_that_overlaps_an_earlier_one_is_left_out():
    assert pick(chain, ["tanh", "sin"], ["cumsum", "sin"]) == [(("cumsum",), 1), (("sin", "tanh"), 1)]


@pytest.mark.parametrize(
    "group", [[], ["sin"], ["sin", "sin"], ["cumsum", "tanh"], ["sin", "tanh", "made up"], ["sin", "tanh"] * 50_000]
)
def test_a_group_that_makes_no_region_leaves_each_to_itself(group):
    assert pick(chain, group) == [(("cumsum",), 1), (("sin",), 1), (("tanh",), 1)]
