"""What a build tells its user: what became of each region, and why."""

from dataclasses import dataclass, field

from kopt.bundle.schema import BuildRecord, Decision, LlmUse
from kopt.pipeline.baseline import displaced, profiles
from kopt.pipeline.candidates import Candidate
from kopt.pipeline.lineage import Branch, lineage
from kopt.pipeline.proof import Proof, why_dropped
from kopt.pipeline.survey import Region, Survey

_MAX_OPS = 64


@dataclass
class Findings:
    """All that a search found. `proofs` has one entry a call; `fruitless` says why agents brought a region nothing."""

    candidates: list[Candidate]
    proofs: list[Proof]
    fruitless: dict[Region, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    llm: LlmUse | None = None
    branches: list[Branch] = field(default_factory=list)


def build_record(survey: Survey, findings: Findings) -> BuildRecord:
    decisions = []
    for region in survey.regions:
        replacement, reason = _outcome(survey, region, findings)
        ms, floor = round(region.ms, 5), round(region.floor_ms, 5)
        ops = region.ops[:_MAX_OPS]
        decisions.append(Decision(region.fingerprint, ops, region.count, ms, floor, reason, replacement))
    notes = [*survey.trace.warnings, *sorted(survey.faults), *findings.notes]
    if not survey.regions:
        notes.append("torch.compile launches nothing for this model that a replacement could stand in for.")
    tried, left_out = lineage(survey, findings.candidates, findings.branches, findings.proofs)
    if left_out:
        notes.append(f"The record of the search is full, so it leaves out the last {left_out} candidates.")
    kept = [choice for proof in findings.proofs for choice in proof.kept]
    return BuildRecord(tuple(decisions), tuple(notes), findings.llm, profiles(survey), displaced(survey, kept), tried)


def _outcome(survey: Survey, region: Region, findings: Findings) -> tuple[str | None, str]:
    kept = [choice for proof in findings.proofs for choice in proof.kept]
    if winner := next((choice.candidate for choice in kept if choice.candidate.region is region), None):
        return winner.id, winner.outcome
    tried = sorted((c for c in findings.candidates if c.region is region), key=lambda c: -c.gain_ms)
    for candidate in tried:
        if failure := next((proof.dropped[candidate] for proof in findings.proofs if candidate in proof.dropped), None):
            return None, f"{candidate.origin} {why_dropped(failure)}"
    if region in findings.fruitless:
        return None, findings.fruitless[region]
    for choice in kept:
        if any(survey.overlap(ours, theirs) for ours in region.occurrences for theirs in choice.places):
            return None, f"overlaps {choice.candidate.id}"
    if tried:
        best = max(tried, key=lambda c: c.trial.failure is None)
        if best.gain_ms > 0 and best.prepared_bytes and survey.max_extra_memory is not None:
            return None, f"{best.outcome}, but its prepared weights do not fit --max-extra-memory"
        return None, f"{best.origin}: {best.outcome}" if best.trial.failure else f"not faster: {best.outcome}"
    return None, survey.why_untried(region)
