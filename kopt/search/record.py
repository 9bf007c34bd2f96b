"""What a build tells its user: what became of each region, and why."""

from collections.abc import Sequence

from kopt.bundle.schema import BuildRecord, Decision
from kopt.search.candidates import Candidate, Choice
from kopt.search.proof import Proof
from kopt.search.survey import Region, Survey

_MAX_OPS = 64


def build_record(survey: Survey, candidates: Sequence[Candidate], proofs: Sequence[Proof]) -> BuildRecord:
    decisions = []
    for region in survey.regions:
        replacement, reason = _outcome(survey, region, [c for c in candidates if c.region is region], proofs)
        ms, floor = round(region.ms, 5), round(region.floor_ms, 5)
        ops = region.ops[:_MAX_OPS]
        decisions.append(Decision(region.fingerprint, ops, region.count, ms, floor, reason, replacement))
    notes = list(survey.trace.warnings)
    if not survey.regions:
        notes.append("torch.compile launches nothing for this model that a replacement could stand in for.")
    return BuildRecord(tuple(decisions), tuple(notes))


def _outcome(
    survey: Survey, region: Region, tried: Sequence[Candidate], proofs: Sequence[Proof]
) -> tuple[str | None, str]:
    kept = [choice for proof in proofs for choice in proof.kept]
    if winner := next((choice.candidate for choice in kept if choice.candidate.region is region), None):
        return winner.id, winner.outcome
    for candidate in sorted(tried, key=lambda c: -c.gain_ms):
        if failure := next((proof.dropped[candidate] for proof in proofs if candidate in proof.dropped), None):
            return None, f"{candidate.origin} failed the {failure.gate} gate: {failure.detail}"
    for choice in kept:
        if _overlaps(survey, region, choice):
            return None, f"overlaps {choice.candidate.id}"
    if tried:
        best = max(tried, key=lambda c: (c.trial.failure is None, c.gain_ms))
        return None, f"{best.origin} {best.outcome}" if best.trial.failure else f"not faster: {best.outcome}"
    return None, survey.why_untried(region)


def _overlaps(survey: Survey, region: Region, choice: Choice) -> bool:
    return any(
        (ours.call, ours.graph) == (theirs.call, theirs.graph)
        and not survey.cutters[ours.call, ours.graph].core(ours.site).isdisjoint(theirs.site.nodes)
        for ours in region.occurrences
        for theirs in choice.places
    )
