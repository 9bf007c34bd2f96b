"""What a build tells its user: what became of each region, and why."""

from collections.abc import Sequence

from kopt.agents.team import Report
from kopt.bundle.schema import BuildRecord, Decision
from kopt.gates.candidate import Candidate, why_dropped
from kopt.pipeline.breakdown import block_profiles
from kopt.pipeline.record.cache_notes import cache_notes
from kopt.pipeline.record.launches import MAX_PART_BYTES, displaced, fitting, profiles
from kopt.pipeline.record.reuse_notes import reuse_notes
from kopt.pipeline.record.search_tree import search_tree
from kopt.pipeline.region import Region
from kopt.pipeline.stages.proof import Proof, dropped_at, kept_choices
from kopt.pipeline.stages.reuse import Reuse
from kopt.pipeline.stages.survey import Survey

_MAX_OPS = 64


def build_record(
    survey: Survey, given: Sequence[Candidate], proofs: Sequence[Proof], agents: Report, reuse: Reuse | None
) -> BuildRecord:
    """`given` holds the candidates that the agents did not write."""
    candidates, kept = [*given, *agents.candidates], kept_choices(proofs)
    decisions = []
    for region in survey.regions:
        name = region.fingerprint
        if winner := next((choice.candidate for choice in kept if choice.candidate.region == name), None):
            reason = winner.outcome
        else:
            own = [candidate for candidate in candidates if candidate.region == name]
            reason = _why_unchanged(survey, region, own, proofs, agents.gave_up.get(name))
        ms, floor = round(region.ms, 5), round(region.floor_ms, 5)
        replacement = winner.id if winner else None
        decisions.append(Decision(name, region.ops[:_MAX_OPS], region.count, ms, floor, reason, replacement))
    notes = [*survey.trace.warnings, *survey.faults, *agents.notes, *cache_notes(survey)]
    if reuse:
        notes += reuse_notes(survey, reuse, proofs)
    if not survey.regions:
        notes.append("torch.compile launches nothing for this model that a replacement could stand in for.")
    tried, left_out = search_tree(survey, given, agents.branches, proofs)
    if left_out:
        notes.append(f"The record of the search is full, so it leaves out the last {left_out} candidates.")
    blocks = block_profiles(survey)
    readings = profiles(survey), displaced(survey, kept), tried, blocks[: fitting(blocks, MAX_PART_BYTES)]
    return BuildRecord(tuple(decisions), tuple(notes), agents.llm, *readings)


def _why_unchanged(
    survey: Survey, region: Region, candidates: Sequence[Candidate], proofs: Sequence[Proof], gave_up: str | None
) -> str:
    tried = sorted(candidates, key=lambda c: -c.gain_ms)
    for candidate in tried:
        if failure := dropped_at(proofs, candidate):
            return f"{candidate.origin} {why_dropped(failure)}"
    if gave_up:
        return gave_up
    for choice in kept_choices(proofs):
        if survey.overlap(region.sites, choice.sites):
            return f"overlaps {choice.candidate.id}"
    if not tried:
        return survey.why_untried(region)
    best = max(tried, key=lambda c: c.trial.failure is None)
    if best.gain_ms > 0 and best.prepared_bytes and survey.options.max_extra_memory is not None:
        return f"{best.outcome}, but its prepared weights do not fit --max-extra-memory"
    return f"{best.origin}: {best.outcome}" if best.trial.failure else f"not faster: {best.outcome}"
