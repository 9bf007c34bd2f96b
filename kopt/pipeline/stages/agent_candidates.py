"""Candidates from the agents: their search, then gates 3 and 4, with repairs for what fails there."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence

from kopt.agents.roles.analyst import choose_fusions
from kopt.agents.team import Report, Team, open_team
from kopt.bundle.schema import GateResult
from kopt.errors import BatchPending
from kopt.gates.candidate import Candidate
from kopt.gates.errors import shorten
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.agent_regions import AgentRegions
from kopt.pipeline.stages.block_choice import choose_in_blocks
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.gate_4_speed import time_model
from kopt.pipeline.stages.proof import Proof, prove_calls
from kopt.pipeline.stages.selection import contenders
from kopt.pipeline.stages.stitching import stitch
from kopt.pipeline.stages.survey import Survey
from kopt.profile.schema import Counters
from kopt.workers.concurrency import gather_parts
from kopt.workers.job import JobFailed

_REPAIRS = 2
_FINALISTS = 2  # for each region: every one that the model gates see costs a compilation


@contextlib.asynccontextmanager
async def start_agents(session: Session, endpoint_checked: bool) -> AsyncIterator[Team | None]:
    """None if the build has no LLM."""
    options, journal = session.options, session.journal
    if not options.llm_model or journal is None:
        yield None
        return
    try:
        async with open_team(options, journal, session.scope, session.progress, endpoint_checked) as team:
            yield team
    except BatchPending as replies:
        gpu = "Some steps need the GPU. Copy the work folder back, and run the same command there."
        raise BatchPending(f"{replies}\n{gpu if session.waits_for_gpu else ''}".strip()) from None


class SessionEvaluator:
    """The agents' `Evaluator`."""

    def __init__(self, session: Session, survey: Survey) -> None:
        self._session, self._survey = session, survey
        self._uncounted: set[str] = set()  # why some profiles have no hardware counters
        self._any_counted = False

    async def try_source(self, region: str, source: str, origin: str, summary: str) -> Candidate:
        inherited = bool(self._session.options.start_from)  # an agent may have edited an old replacement
        # The answer stands even if the machine was at fault: an agent has heard it, and its replies are paid for.
        return await try_source(
            self._session, self._survey[region], source, origin, summary, final=True, inherited=inherited
        )

    async def profile(self, region: str, candidate: Candidate | None) -> Counters:
        session, ncu = self._session, self._session.options.ncu
        source = candidate.source if candidate else None
        pinned = (candidate.trial.config, candidate.trial.autotune) if candidate else None

        async def run() -> Counters:
            try:
                return await session.on_region(self._survey[region], lambda x: jobs.CountRegion(x, source, pinned, ncu))
            except JobFailed as failed:
                return Counters("compiler", (), shorten(str(failed)))

        counters = await session.once("counters", (region, source, pinned, ncu), Counters, run)
        if counters.source == "ncu":
            self._any_counted = True
            return counters
        first = not self._uncounted
        self._uncounted.add(shorten(counters.note))
        if first:
            session.progress.say(*self.notes())
        return counters

    async def saved_in_block(self, candidate: Candidate) -> float | None:
        session, sites = self._session, self._survey[candidate.region].sites
        if not session.options.speed_gate or candidate.gain_ms <= 0 or sum(x.call == sites[0].call for x in sites) < 2:
            return None
        selection = await choose_in_blocks(session, self._survey, sites[0].call, [candidate])
        return next((choice.each_ms for choice in selection.choices), 0.0)

    def notes(self) -> list[str]:
        """The same words in whatever order the profiles were taken."""
        if not self._uncounted:
            return []
        scope = " for some candidates" if self._any_counted else ""
        return [f"The agents had timing and the roofline, and no hardware counters{scope}: {min(self._uncounted)}"]


class AgentSearch:
    """`given` holds the candidates that the agents start from: the rules', and an old bundle's."""

    def __init__(self, session: Session, survey: Survey, team: Team, given: Sequence[Candidate]) -> None:
        self._session, self._survey, self._team, self._given = session, survey, team, given
        self._evaluator = SessionEvaluator(session, survey)
        self._notes: list[str] = []

    async def write_candidates(self) -> None:
        session, survey = self._session, self._survey
        contending, calls = contenders(self._given, session.options.speed_gate), range(len(session.trace.calls))
        by_rules = await gather_parts(choose_in_blocks(session, survey, call, contending) for call in calls)
        regions = AgentRegions(survey, self._given, [choice for one in by_rules for choice in one.choices])
        groups = await choose_fusions(self._team.llm, regions.listings())
        await self._team.search(regions.assign(groups), self._evaluator)

    async def prove_against(self, by_rules: Sequence[Proof]) -> list[Proof]:
        """For each call, the better of the rules' proof and one with the agents' candidates."""
        pairs = zip(await self._prove_with_repairs(), by_rules, strict=True)
        return [await self._better(call, *pair) for call, pair in enumerate(pairs)]

    def finish(self) -> Report:
        report = self._team.finish()
        return dataclasses.replace(report, notes=[*report.notes, *self._notes, *self._evaluator.notes()])

    async def _prove_with_repairs(self) -> list[Proof]:
        """Where a region's best candidate fails gate 3 or 4, its executor hears why and tries again."""
        entered = {search: search.ranked()[:_FINALISTS] for search in self._team.searches}
        latest = {search: finalists[0] for search, finalists in entered.items() if finalists}
        for round_ in range(1, _REPAIRS + 2):
            candidates = [*self._given, *(candidate for some in entered.values() for candidate in some)]
            proofs = await prove_calls(self._session, self._survey, candidates)
            if round_ > _REPAIRS:
                break
            failed = {search: gate for search, candidate in latest.items() if (gate := _failure(candidate, proofs))}
            repaired = await gather_parts(
                search.repair(latest[search], gate, round_) for search, gate in failed.items()
            )
            latest = {search: new for search, new in zip(failed, repaired, strict=True) if new}
            if not latest:
                break
            for search, candidate in latest.items():
                entered[search].append(candidate)
        return proofs

    async def _better(self, call: int, proof: Proof, by_rules: Proof) -> Proof:
        """The agents' result stays only if it beats the rules' in the whole model, timed side by side."""
        session, failure = self._session, "The model is no faster than with the rules alone."
        if written := [choice.candidate for choice in proof.kept if choice.candidate not in self._given]:
            if not session.options.speed_gate:
                self._notes.append(f"Call {call} keeps {len(written)} of the agents' replacements, untimed.")
                return proof
            if (gain := await self._gain(call, proof, by_rules)) > 1:
                self._notes.append(f"Call {call} is {gain:.2f}x as fast with the agents as with the rules alone.")
                return proof
            proof.dropped |= dict.fromkeys(written, GateResult("speed", "failed", failure, call=call))
        self._notes.append(f"The agents added nothing to the rules' result for call {call}.")
        return dataclasses.replace(by_rules, dropped=proof.dropped | by_rules.dropped)

    async def _gain(self, call: int, proof: Proof, by_rules: Proof) -> float:
        """1 unless it is beyond the noise."""
        if not (by_rules.kept or self._session.replays(call)):  # then gate 4 has made this comparison
            return proof.speedup
        ours, theirs = (stitch(self._session, call, one.kept) for one in (proof, by_rules))
        timing = (await time_model(self._session, call, ours, theirs)).timing
        return timing.speedup if timing and timing.low > 1 else 1.0


def _failure(candidate: Candidate, proofs: Sequence[Proof]) -> GateResult | None:
    """The gate that it failed, if no call kept it."""
    if any(choice.candidate is candidate for proof in proofs for choice in proof.kept):
        return None
    verdicts = (proof.dropped[candidate] for proof in proofs if candidate in proof.dropped)
    return next((gate for gate in verdicts if gate.status == "failed"), None)
