"""What became of each replacement of the old bundle that a build started from."""

import os
from collections.abc import Sequence

from kopt.gates.candidate import Candidate, why_dropped
from kopt.pipeline.region import first_ops
from kopt.pipeline.stages.proof import Proof, dropped_at, kept_choices
from kopt.pipeline.stages.reuse import OldReplacement, Reuse
from kopt.pipeline.stages.survey import Survey


def reuse_notes(survey: Survey, reuse: Reuse, proofs: Sequence[Proof]) -> list[str]:
    stitch, now = reuse.old.bundle.stitch, survey.options.compile
    kept = {choice.candidate for choice in kept_choices(proofs)}
    carried, left = [], []
    for old in reuse.replacements:
        one = old.replacement
        if names := sorted({candidate.id for candidate in old.tried if candidate in kept}):
            renamed = "" if names == [one.id] else f", now {', '.join(names)}"
            carried.append(f"Carried over: {one.id} ({one.origin}){renamed}")
        else:
            best = max(old.tried, key=lambda candidate: candidate.trial.failure is None, default=None)
            why = _why_lost(survey, best, proofs) if best else _why_untried(old)
            left.append(f"Not carried over: {one.id} ({one.origin}): {why}")
    name = f"{os.path.basename(reuse.old.path)} (sha256 {reuse.old.sha256[:12]})"
    notes = [f"Started from {name}: {len(carried)} of its {len(stitch.replacements)} replacements carried over."]
    if stitch.compile != now:
        notes.append(f"Its torch.compile arguments were {stitch.compile}, and this build's are {now}.")
    return [*notes, *carried, *left]


def _why_untried(old: OldReplacement) -> str:
    if old.regions:
        return f"not tried: {old.objection}"
    region = f"its region ({first_ops(old.ops)})" if old.ops else "its region"
    if old.lookalike:
        return f"the ops of {region} occur only with other shapes, strides, dtypes, devices or constants"
    return f"{region} does not occur in the model's graphs"


def _why_lost(survey: Survey, candidate: Candidate, proofs: Sequence[Proof]) -> str:
    timing, sites = candidate.trial.timing, survey[candidate.region].sites
    if failure := dropped_at(proofs, candidate):
        return why_dropped(failure)
    if timing is None:
        return candidate.outcome
    if rivals := {choice.candidate.id for choice in kept_choices(proofs) if survey.overlap(sites, choice.sites)}:
        return f"{candidate.outcome}, and its place went to {', '.join(sorted(rivals))}"
    if not candidate.trial.may_win and survey.options.speed_gate:
        return f"not faster: {candidate.outcome}"
    if candidate.prepared_bytes and survey.options.max_extra_memory is not None:
        return f"{candidate.outcome}, but its prepared weights do not fit --max-extra-memory"
    return f"{candidate.outcome}, but it cannot stand beside those that were kept"
