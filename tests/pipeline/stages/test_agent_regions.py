"""What the agents work on, whatever the analyst says."""

import pytest
from pretend import Device, source, survey_of, timing

from kopt.agents.roles.analyst import Group
from kopt.gates.candidate import Candidate
from kopt.gates.trial import Trial
from kopt.pipeline.stages.agent_regions import AgentRegions
from kopt.pipeline.stages.selection import everywhere


def chain(x):
    return x.cumsum(0).sin().tanh()


def layers(x):
    return x.cumsum(0).sin().tanh().cumsum(0).sin()


def pick(model, *groups):
    """Groups name regions by their op. Returns the ops and the count of each region that is assigned."""
    device = Device(model)
    survey = survey_of(device.TraceModel(None), device.ProfileModel(None))
    ids = {region.ops[0]: region.id for region in survey.regions}
    assigned = AgentRegions(survey).assign([Group([ids.get(op, op) for op in group]) for group in groups])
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


def test_a_block_may_be_taken_whole_and_its_brief_names_the_rules_parts():
    def model(x, first, second):
        for _ in range(3):
            x = x + ((x @ first).cumsum(0) @ second).tanh()
        return x

    device = Device(model)
    survey = survey_of(device.TraceModel(None), device.ProfileModel(None))
    scan = next(region for region in survey.regions if region.ops == ("cumsum",))
    rule = Candidate(scan.fingerprint, source(2.0), "rule:scan", "one pass", Trial((), {"B": 8}, timing=timing(10, 4)))
    regions = AgentRegions(survey, [rule], everywhere(survey, 0, [rule]))
    (block,) = (listing for listing in regions.listings() if listing.holds)
    assert (block.count, block.ms) == (3, pytest.approx(3 * 44)) and scan.id in block.holds
    (whole,) = regions.assign([Group([block.id])])
    assert survey[whole.region].count == 3 and whole.root is None
    text = whole.brief.parts_text()
    assert "take 44 ms" in text and "`part0_run` makes (t4) from the data (t3) and the weights (), in 4 ms" in text
