"""Where a model's time goes, and what a build would try."""

from kopt.graph.printing import as_replacement
from kopt.options import Options
from kopt.pipeline.breakdown import block_profiles
from kopt.pipeline.region import Region
from kopt.pipeline.results import Explanation, GraphLaunches, RegionProfile
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.survey import Survey, survey_model
from kopt.spec import Spec, SpecRef


def explain(spec: Spec | SpecRef, options: Options) -> Explanation:
    return run_session(spec, options, _explain)


async def _explain(session: Session) -> Explanation:
    survey = await survey_model(session)
    trace, profile = survey.trace, survey.profile
    graphs = tuple(
        GraphLaunches(c, trace.calls[c].graphs[g].fingerprint, profile.launches[c][g]) for c, g in survey.cutters
    )
    ranked, blocks = survey.regions, block_profiles(survey)
    regions = [_profile(survey, region) for region in ranked]
    if (whole := survey.whole_graph()) and whole not in ranked:
        regions.append(_profile(survey, whole, "the whole graph, for `kopt check`"))
    return Explanation(trace.name, trace.target.environment, graphs, tuple(regions), blocks)


def _profile(survey: Survey, region: Region, note: str | None = None) -> RegionProfile:
    rules = tuple(dict.fromkeys(p.rule for p in region.proposals if survey.objection(region, p) is None))
    note = note or ("" if rules else survey.why_untried(region))
    source = as_replacement(region.graph)
    return RegionProfile(region.id, region.ops, region.count, region.ms, region.floor_ms, rules, note, source)
