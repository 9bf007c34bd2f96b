"""The search as a tree, for `kopt report`: every candidate with its parent, its plan and what became of it."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from kopt.agents.search import Branch
from kopt.bundle.schema import GateResult, Tried
from kopt.gates.candidate import Candidate, why_dropped
from kopt.gates.errors import shorten
from kopt.pipeline.record.launches import MAX_PART_BYTES, fitting
from kopt.pipeline.stages.proof import Proof, kept_choices
from kopt.pipeline.stages.survey import Survey
from kopt.progress import printable


def search_tree(
    survey: Survey, given: Sequence[Candidate], branches: Sequence[Branch], proofs: Sequence[Proof]
) -> tuple[tuple[Tried, ...], int]:
    """Parents before their children, whatever the order of the replies; and how many did not fit."""
    by_region = defaultdict[str, list[Candidate | Branch]](list)
    for candidate in given:
        by_region[candidate.region].append(candidate)
    for branch in sorted(branches, key=lambda b: (b.slot.role == "repair", b.slot.iteration, b.slot.plan)):
        by_region[branch.slot.region].append(branch)
    tree = _Tree(proofs)
    for region in survey.regions:
        for entry in by_region[region.fingerprint]:
            tree.add(entry)
    count = fitting(tree.tried, MAX_PART_BYTES)
    return tuple(tree.tried[:count]), len(tree.tried) - count


class _Tree:
    """It goes by ids: two agents may write the same source, and which copy went on to the model is chance."""

    def __init__(self, proofs: Sequence[Proof]) -> None:
        self.tried: list[Tried] = []
        self._first: dict[str, int] = {}
        self._kept = {choice.candidate.id for choice in kept_choices(proofs)}
        self._dropped = {candidate.id: gate for proof in proofs for candidate, gate in proof.dropped.items()}

    def add(self, entry: Candidate | Branch) -> None:
        tried = self._judged(entry) if isinstance(entry, Candidate) else self._grown(entry)
        if tried.id:
            self._first.setdefault(tried.id, len(self.tried))
        self.tried.append(tried)

    def _grown(self, branch: Branch) -> Tried:
        region, origin = branch.slot.region, f"agent:{branch.slot.role}"
        if branch.candidate:
            tried = self._judged(branch.candidate)
        elif branch.stopped:
            tried = Tried(region, origin, "unfinished", detail="The agents stopped early.")
        else:
            detail = "No attempt passed." if branch.rejected else "It submitted no replacement."
            tried = Tried(region, origin, "failed", detail=detail)
        return structs.replace(
            tried,
            parent=self._first.get(branch.parent.id) if branch.parent else None,
            iteration=branch.slot.iteration if branch.slot.role == "executor" else 0,
            direction=_text(branch.plan.direction),
            plan=_text(branch.plan.plan),
            rejected=tuple(map(_failure, branch.rejected)),
        )

    def _judged(self, candidate: Candidate) -> Tried:
        failure = candidate.trial.failure
        timing = failure.timing if failure else candidate.trial.timing
        speedup = round(timing.speedup, 4) if timing else None
        region, summary = candidate.region, _text(candidate.summary)
        tried = Tried(region, candidate.origin, "unused", candidate.id, summary, speedup=speedup)
        if candidate.id in self._first:
            return structs.replace(tried, detail="The same source as an earlier candidate.")
        if candidate.id in self._kept:
            return structs.replace(tried, outcome="kept")
        if candidate.id in self._dropped:
            gate = self._dropped[candidate.id]
            return structs.replace(tried, outcome="dropped", detail=_failure(gate), cause=gate.cause)
        if failure and failure.gate != "speed":
            return structs.replace(tried, outcome="failed", detail=_failure(failure), cause=failure.cause)
        return (
            structs.replace(tried, outcome="slower") if failure or (timing and not candidate.trial.may_win) else tried
        )


def _failure(gate: GateResult) -> str:
    why = why_dropped(gate)
    return _text(why[0].upper() + why[1:])


def _text(text: str) -> str:
    return shorten("\n".join(map(printable, text.strip().splitlines())))
