"""Candidates: trying them on their regions."""

import hashlib
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from kopt.bundle.schema import Replacement
from kopt.gates.trial import Trial
from kopt.pipeline.concurrency import together
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Occurrence, Region, Survey
from kopt.rules.proposal import Proposal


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
    def prepared_bytes(self) -> int:
        return self.trial.timing.prepared_bytes if self.trial.timing else 0

    @property
    def temporary_bytes(self) -> int:
        return self.trial.timing.temporary_bytes if self.trial.timing else 0

    @property
    def outcome(self) -> str:
        if failure := self.trial.failure:
            slow = failure.gate == "speed"
            return f"not faster: {failure.detail}" if slow else f"failed the {failure.gate} gate: {failure.detail}"
        return f"{self.trial.timing.speedup:.2f}x on the region alone" if self.trial.timing else "passed"


@dataclass(frozen=True, eq=False)
class Choice:
    """A candidate, and the places in one call where it goes."""

    candidate: Candidate
    places: tuple[Occurrence, ...]

    @property
    def gain_ms(self) -> float:
        return self.candidate.gain_ms * sum(place.runs for place in self.places)


async def try_source(
    session: Session, region: Region, source: str, origin: str, summary: str, must_win: bool = False
) -> Candidate:
    candidate = Candidate(region, source, origin, summary, await session.trial(region, source, must_win=must_win))
    session.progress.say(f"{region.label}, {origin}: {candidate.outcome}")
    return candidate


async def try_rules(session: Session, survey: Survey) -> list[Candidate]:
    tries = [
        _try_proposal(session, region, proposal)
        for region in survey.regions
        for proposal in region.proposals
        if survey.objection(region, proposal) is None
    ]
    session.progress.say(f"{len(survey.regions)} regions; trying {len(tries)} candidates from the rules")
    return [candidate for found in await together(tries) for candidate in found]


async def _try_proposal(session: Session, region: Region, proposal: Proposal) -> list[Candidate]:
    """A near miss may only have rounded unlike the baseline, so its twin faces the same gates."""
    origin, must_win = f"rule:{proposal.rule}", session.rules_must_win
    found = [await try_source(session, region, proposal.source, origin, proposal.summary, must_win)]
    if found[0].trial.near_miss and (twin := proposal.twin):
        summary = f"{proposal.summary}, rounding ties away from zero"
        found.append(await try_source(session, region, twin, origin, summary, must_win))
    return found


def best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """By gain. Those of one region go by their ratios, as the noise in its baseline can exceed what parts them."""
    places = sorted(candidates, key=lambda c: (-c.gain_ms, c.id, c.summary))
    regions = {candidate.region for candidate in places}
    by_ratio = {region: iter(sorted((c for c in places if c.region is region), key=_slowness)) for region in regions}
    return [next(by_ratio[place.region]) for place in places]


def _slowness(candidate: Candidate) -> float:
    return -candidate.trial.timing.speedup if candidate.trial.timing else 0.0


def contenders(candidates: Iterable[Candidate], speed_gate: bool) -> list[Candidate]:
    """Those that passed gates 1 and 2 and, unless speed is not asked for, beat Inductor on their region."""
    return [c for c in candidates if c.trial.timing and (c.trial.timing.low > 1 or not speed_gate)]
