"""Choosing candidates by what they gain inside their block.

A gain on a region alone is only an estimate: beside its real neighbours a candidate may break a fusion, or need a copy
to another layout. So the most promising set is timed in the block. If it falls short, the members that may be at fault
are left out in turn, which corrects their estimates, and the set that then promises most is timed next.
"""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from kopt.bundle.schema import GateResult, Timing
from kopt.gates.candidate import Candidate, gain_ms
from kopt.gates.errors import shorten
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.contests import Contest, contests
from kopt.pipeline.stages.selection import Choice, Packer, everywhere, saved_ms
from kopt.pipeline.stages.survey import Survey
from kopt.workers.concurrency import gather_parts
from kopt.workers.job import JobFailed

_ROUNDS = 3
_MOST_DOUBTED = 8  # in one round
_WORTH = 0.003  # of its block's time, which a replacement must save to be worth its place
_NOISE = 0.01  # of a block's time


@dataclass
class Selection:
    """What a call's blocks are fastest with, and the candidates that some block was no faster with."""

    choices: list[Choice]
    useless: dict[Candidate, GateResult] = field(default_factory=dict)


async def choose_in_blocks(session: Session, survey: Survey, call: int, candidates: Sequence[Candidate]) -> Selection:
    packer, offers = Packer(survey), everywhere(survey, call, candidates)
    # Gate 4 judges a lone site as quickly, unless the gain from replay would hide its loss.
    if not session.options.speed_gate or sum(len(offer.sites) for offer in offers) < 2 - session.replays(call):
        return Selection(packer.best(offers))
    holding = []
    if sum(offer.candidate.prepared_bytes * offer.runs for offer in offers) > packer.cap:
        # The room is given out first, so that whatever the blocks choose fits.
        holding = [choice for choice in packer.best(offers) if choice.candidate.prepared_bytes]
        offers = _ranked([*holding, *(offer for offer in offers if not offer.candidate.prepared_bytes)])
    searches = [_BlockSearch(session, packer, contest) for contest in contests(survey, offers)]
    session.progress.say(f"Call {call}: timing {len(offers)} candidates inside {len(searches)} blocks")
    winners = await gather_parts(search.winners() for search in searches)
    # A site that reaches into another block may have won in one and be overlapped in the other.
    choices = _merged(packer.best(_ranked([choice for some in winners for choice in some])))
    kept = {choice.candidate for choice in choices}
    blamed = (pair for search in searches for pair in search.useless.items())
    useless = {one: structs.replace(why, call=call) for one, why in blamed if one not in kept}
    if idle := {choice.candidate for choice in holding} - kept:  # their room goes to the next best
        again = await choose_in_blocks(session, survey, call, [one for one in candidates if one not in idle])
        if saved_ms(again.choices) > saved_ms(choices):
            return Selection(again.choices, {x: why for x, why in useless.items() if x in idle} | again.useless)
    return Selection(choices, useless)


class _BlockSearch:
    def __init__(self, session: Session, packer: Packer, contest: Contest) -> None:
        self.useless: dict[Candidate, GateResult] = {}
        self._session, self._packer, self._contest = session, packer, contest
        self._offers = contest.offers  # with the estimates so far
        self._corrected: set[Candidate] = set()
        self._timed: list[tuple[list[Choice], Timing]] = []

    async def winners(self) -> list[Choice]:
        """At their sites in all the equal blocks, each with its share of the measured gain."""
        for round_ in range(_ROUNDS):
            if not (chosen := self._packer.best(self._offers)):
                break
            if (timing := await self._time(chosen)) is None:
                if not self._timed:  # gates 3 and 4 will find a candidate that is at fault
                    return list(map(self._contest.repeated, chosen))
                break
            if round_ == _ROUNDS - 1 or not await self._correct(chosen, timing, with_layouts=round_ == 0):
                break
        best, timing = max(self._timed, key=lambda pair: _score(*pair))
        if _score(best, timing) <= 0:
            self._blame(best, timing)
            return []
        scale = gain_ms(timing) / _promise(best)
        return [self._contest.repeated(dataclasses.replace(one, each_ms=one.each_ms * scale)) for one in best]

    async def _correct(self, chosen: list[Choice], timing: Timing, with_layouts: bool) -> bool:
        """Measures what each doubted member adds to the others. False if no other set could beat this one."""
        block_ms = statistics.median(timing.baseline_ms)
        bar = gain_ms(timing) - _NOISE * block_ms

        def without(one: Choice, among: Sequence[Choice]) -> list[Choice]:
            return [other for other in among if other.candidate is not one.candidate]

        doubted = [one for one in chosen if _promise(self._packer.best(without(one, self._offers))) >= bar]
        doubted = sorted(doubted, key=lambda one: (one.candidate in self._corrected, one.gain_ms))[:_MOST_DOUBTED]
        self._corrected.update(one.candidate for one in doubted)
        layouts = [one for one in self._by_one_rule() if _promise(one) >= bar] if with_layouts and doubted else []
        timings = await gather_parts(map(self._time, [*(without(one, chosen) for one in doubted), *layouts]))
        estimates = {offer.candidate: offer.each_ms for offer in self._offers}
        for one, rest in zip(doubted, timings, strict=False):
            if rest or len(chosen) == 1:
                added = gain_ms(timing) - (gain_ms(rest) if rest else 0.0)
                estimates[one.candidate] = added / len(one.sites) * (added > _WORTH * block_ms)
                self._blame([one] * (not estimates[one.candidate]), timing)
        offers = (dataclasses.replace(offer, each_ms=estimates[offer.candidate]) for offer in self._offers)
        self._offers = _ranked([offer for offer in offers if offer.each_ms > 0])
        return bool(doubted)

    def _by_one_rule(self) -> list[list[Choice]]:
        """A rule's candidates share a layout, so they may gain together where each of them loses in a mixed set."""
        sites = Counter(offer.candidate.origin for offer in self._offers for _ in offer.sites)
        return [
            self._packer.in_order(sorted(self._offers, key=lambda offer: offer.candidate.origin != origin))
            for origin, count in sites.items()
            if count > 1
        ]

    async def _time(self, chosen: list[Choice]) -> Timing | None:
        """None for an empty set, or if the block could not be run with it."""
        session, block = self._session, self._contest.block
        if block is None or not chosen:
            return None
        placed, timing = self._contest.placed(chosen), chosen[0].candidate.trial.timing

        async def run() -> GateResult:
            try:
                return await session.on_region(block, lambda inputs: jobs.TimeBlock(inputs, placed))
            except JobFailed as failed:
                return GateResult("speed", "failed", shorten(str(failed)), cause=failed.cause)

        if len(chosen) > 1 or not self._contest.is_filled_by(chosen[0]):
            final = bool(session.options.llm_model)  # another answer would change prompts whose replies are paid for
            result = await session.once("block", (block.fingerprint, placed), GateResult, run, final)
            if (timing := result.timing) is None:
                session.progress.say(f"Block {block.label} could not be timed: {result.detail}")
        if timing and self._timed:  # only the ratio is paired, and the baseline's drift can exceed what parts two sets
            timing = structs.replace(timing, baseline_ms=self._timed[0][1].baseline_ms)
        self._timed += [(chosen, timing)] if timing else []
        return timing

    def _blame(self, choices: Sequence[Choice], timing: Timing) -> None:
        verdict = GateResult("speed", "failed", "Its block is no slower without it.", timing=timing)
        self.useless |= {choice.candidate: verdict for choice in choices}


def _promise(choices: Sequence[Choice]) -> float:
    """For one run of the block."""
    return math.fsum(choice.each_ms * len(choice.sites) for choice in choices)


def _score(choices: Sequence[Choice], timing: Timing) -> float:
    return gain_ms(timing) - _WORTH * statistics.median(timing.baseline_ms) * len(choices)


def _ranked(choices: Sequence[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda choice: -choice.each_ms)


def _merged(choices: Sequence[Choice]) -> list[Choice]:
    """One for each candidate."""
    parts = defaultdict[Candidate, list[Choice]](list)
    for choice in choices:
        parts[choice.candidate].append(choice)
    return [
        Choice(one, tuple(site for x in some for site in x.sites), saved_ms(some) / sum(x.runs for x in some))
        for one, some in parts.items()
    ]
