"""Candidates: trying them on their regions, and choosing among those that overlap."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kopt.bundle.schema import Replacement
from kopt.graph.regions import Site
from kopt.search.session import Session
from kopt.search.survey import Occurrence, Region, Survey
from kopt.search.together import together
from kopt.workers.jobs import Trial


@dataclass(frozen=True, eq=False)
class Candidate:
    region: Region
    source: str
    origin: str
    summary: str
    trial: Trial

    @property
    def id(self) -> str:
        name = re.sub(r"[^a-z0-9_]+", "_", self.origin.partition(":")[2].lower())[:24]
        return f"{name}-{hashlib.sha256((self.region.fingerprint + self.source).encode()).hexdigest()[:8]}"

    @property
    def replacement(self) -> Replacement:
        config, autotune = self.trial.config, self.trial.autotune
        return Replacement(self.id, self.region.fingerprint, self.origin, self.summary, config, autotune)

    @property
    def gain_ms(self) -> float:
        """Device time saved each time the region runs, measured on the region alone."""
        timing = self.trial.timing
        return statistics.median(timing.baseline_ms) * (1 - 1 / timing.speedup) if timing else 0.0

    @property
    def outcome(self) -> str:
        if failure := self.trial.failure:
            return f"failed the {failure.gate} gate: {failure.detail}"
        return f"{self.trial.timing.speedup:.2f}x on the region alone" if self.trial.timing else "passed"


@dataclass(frozen=True, eq=False)
class Choice:
    """A candidate, and the places in one call where it goes."""

    candidate: Candidate
    places: tuple[Occurrence, ...]

    @property
    def gain_ms(self) -> float:
        return self.candidate.gain_ms * sum(place.runs for place in self.places)


async def try_source(session: Session, region: Region, source: str, origin: str, summary: str) -> Candidate:
    candidate = Candidate(region, source, origin, summary, await session.trial(region, source))
    session.progress.say(f"{region.label}, {origin}: {candidate.outcome}")
    return candidate


async def try_rules(session: Session, survey: Survey) -> list[Candidate]:
    tries = [
        try_source(session, region, proposal.source, f"rule:{proposal.rule}", proposal.summary)
        for region in survey.regions
        for proposal in region.proposals
        if survey.objection(region, proposal) is None
    ]
    session.progress.say(f"{len(survey.regions)} regions; trying {len(tries)} candidates from the rules")
    return await together(tries)


def contenders(candidates: Iterable[Candidate], speed_gate: bool) -> list[Candidate]:
    """Those that passed gates 1 and 2 and, unless speed is not asked for, beat Inductor on their region."""
    return [c for c in candidates if c.trial.timing and (c.trial.timing.low > 1 or not speed_gate)]


def choose(survey: Survey, call: int, candidates: Sequence[Candidate]) -> list[Choice]:
    """The largest gains first, unless the candidates that one of them shuts out gain more together."""
    best = _greedy(survey, call, candidates)
    for large in [choice.candidate for choice in best]:
        region = large.region
        others = [c for c in candidates if c.region is not region]
        placed = {id(place) for choice in best for place in choice.places}
        shut_out = (p for c in others for p in c.region.occurrences if id(p) not in placed and p.call == call)
        if any(survey.overlap(ours, theirs) for theirs in shut_out for ours in region.occurrences):
            without = _greedy(survey, call, others)
            if sum(choice.gain_ms for choice in without) > max(0.0, sum(choice.gain_ms for choice in best)):
                best, candidates = without, others
    return best


def _greedy(survey: Survey, call: int, candidates: Sequence[Candidate]) -> list[Choice]:
    """Each in order of gain, wherever it does not overlap an earlier one."""
    taken: dict[int, list[Site]] = defaultdict(list)
    choices = []
    for candidate in sorted(candidates, key=lambda c: (-c.gain_ms, c.id)):
        places = []
        for place in candidate.region.occurrences:
            if place.call == call and survey.cutters[call, place.graph].compatible([*taken[place.graph], place.site]):
                taken[place.graph].append(place.site)
                places.append(place)
        if places:
            choices.append(Choice(candidate, tuple(places)))
    return choices
