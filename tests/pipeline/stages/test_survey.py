"""Ranking regions, and which of them get a budget."""

import pretend
import pytest
from msgspec import structs
from pretend import LAUNCH_MS, Device, matmul_then_scan

from kopt import rules


def repeated(x):
    return x.cumsum(0).softmax(1).cumsum(0).softmax(1).tanh()


def survey_of(model, calls=1, times=None, **options):
    """`times` gives the launches of some ops another time."""
    device = Device(model, calls=calls)
    profile = device.ProfileModel(None)
    launches = tuple(structs.replace(x, ms=(times or {}).get(x.name, x.ms)) for x in profile.launches[0][0])
    profile = structs.replace(profile, launches=((launches,),) * calls)
    return pretend.survey_of(device.TraceModel(None), profile, **options)


def named(survey, op):
    return next(region for region in survey.regions if region.ops == (op,))


def test_equal_regions_are_one_across_layers_and_calls():
    survey = survey_of(repeated, calls=2)
    assert [region.count for region in survey.regions] == [4, 4, 2]
    assert named(survey, "cumsum").ms == 4 * LAUNCH_MS and survey.whole_graph() is None


def test_regions_are_ranked_by_their_time_above_the_floor():
    survey = survey_of(repeated, times={"tanh": 15.0, "cumsum": 5.0})
    assert [region.ops for region in survey.regions] == [("_softmax",), ("tanh",), ("cumsum",)]


@pytest.mark.parametrize(
    ("ms", "reason"), [(0.0, "at its floor"), (0.1, "could save under 0.5% of the time"), (1.0, None)]
)
def test_a_region_with_little_to_give_gets_no_budget(ms, reason):
    survey = survey_of(repeated, times={"tanh": ms})
    assert survey.objection(named(survey, "tanh")) == reason


@pytest.mark.parametrize(
    ("vendor", "ms", "tried"), [("keep", 10.0, False), ("auto", 10.0, True), ("auto", 0.0, False), ("all", 0.0, True)]
)
def test_the_vendor_option_decides_on_library_calls(vendor, ms, tried):
    survey = survey_of(matmul_then_scan, times={"mm": ms}, vendor=vendor)
    assert (survey.objection(named(survey, "mm")) is None) == tried


def test_only_the_chosen_rules_are_run(monkeypatch):
    run = []
    monkeypatch.setattr(rules, "RULES", {name: lambda graph, name=name: run.append(name) or () for name in "abc"})
    survey = survey_of(repeated, rules=("c", "a"))
    survey_of(repeated, rules=())
    assert run == ["a", "c"] and "--rules" in survey.why_untried(named(survey, "cumsum"))


def raising(error):
    def rule(graph):
        raise error

    return rule


def test_a_rule_that_raises_is_reported_with_its_line(monkeypatch):
    assert not survey_of(matmul_then_scan).faults
    monkeypatch.setitem(rules.RULES, "broken", raising(AssertionError()))
    (fault,) = survey_of(repeated).faults
    assert "raised AssertionError() at test_survey.py:" in fault


@pytest.mark.parametrize("error", [MemoryError(), OSError(24, "Too many open files")])
def test_a_shortage_on_the_host_is_not_blamed_on_a_rule(monkeypatch, error):
    monkeypatch.setitem(rules.RULES, "broken", raising(error))
    with pytest.raises(type(error)):
        survey_of(repeated)
