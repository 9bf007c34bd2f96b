"""Candidates from the rules: each proposal that could save time goes through gates 1 and 2."""

from kopt.gates.candidate import Candidate
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import extract
from kopt.options import Options
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import gate_region, try_source
from kopt.pipeline.stages.survey import Matches, Survey
from kopt.profile.roofline import flops
from kopt.rules import Proposal
from kopt.workers.concurrency import gather_parts

# Which to try early. No time is known yet, so the guess goes by arithmetic. A wrong one changes no result.
_LEAST_SHARE = 0.02
_LEAST_FLOPS = 1e9
# Inductor's kernels for a larger region are mostly the model's, and both processes would tune each of them.
_MOST_NODES = 64


def rules_must_win(options: Options) -> bool:
    """Whether a rule's candidate that is slower than Inductor is of no use. The agents can start from one."""
    return options.speed_gate and not options.llm_model


async def try_likeliest_early(session: Session, matches: Matches) -> None:
    """Starts their trials, which then run while Inductor compiles the model."""
    if session.options.vendor == "keep" or session.offline:
        return
    on_gpu = session.trace.target.environment.device == "cuda"
    likely: dict[tuple[str, str], Region] = {}
    for c, call in enumerate(session.trace.calls):
        total = sum(flops(traced.graph, node) * traced.runs for traced in call.graphs for node in traced.graph.nodes)
        work: dict[tuple[str, str], float] = {}
        for g, traced in enumerate(() if call.bounds else call.graphs):
            for proposal in matches.proposals[c, g]:
                if len(proposal.site.nodes) > _MOST_NODES:
                    continue
                content = extract(traced.graph, proposal.site)
                key = fingerprint(content), proposal.source
                work[key] = work.get(key, 0.0) + traced.runs * sum(flops(content, node) for node in content.nodes)
                if (on_gpu or not proposal.uses_triton) and work[key] >= max(_LEAST_FLOPS, _LEAST_SHARE * total):
                    likely.setdefault(key, Region(key[0], content, [ModelSite.of(c, g, proposal.site)]))
    await session.start_early(
        gate_region(session, region, source, must_win=rules_must_win(session.options))
        for (_, source), region in likely.items()
    )


async def try_rules(session: Session, survey: Survey) -> list[Candidate]:
    proposals = [(x, one) for x in survey.regions for one in x.proposals if survey.objection(x, one) is None]
    tries = [session.progress.step("trials", _try_proposal(session, *pair)) for pair in proposals]
    session.progress.recount("trials", len(tries))
    session.progress.say(f"{len(survey.regions)} regions; trying {len(tries)} candidates from the rules")
    started = await session.start_early(tries)
    session.compile_ahead(sorted({site.call for region, _ in proposals for site in region.sites}))
    return [candidate for found in await gather_parts(started) for candidate in found]


async def _try_proposal(session: Session, region: Region, proposal: Proposal) -> list[Candidate]:
    """A near miss may only have rounded unlike the baseline, so its variant faces the same gates."""
    origin, must_win = f"rule:{proposal.rule}", rules_must_win(session.options)
    found = [await try_source(session, region, proposal.source, origin, proposal.summary, must_win)]
    if found[0].trial.near_miss and (variant := proposal.variant):
        found.append(await try_source(session, region, variant.source, origin, variant.summary, must_win))
    return found
