"""The agents' part of a build: rules' candidates -> targets -> explorations -> gates 3-4, with repairs."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from kopt.agents import trajectories
from kopt.agents.endpoint.batch import REQUESTS, RESULTS
from kopt.agents.endpoint.llm import Llm, check_endpoint
from kopt.agents.exploration import Exploration
from kopt.agents.memory.recall import Recall
from kopt.agents.roles.analyst import Analyst
from kopt.bundle.schema import GateResult, LlmUse
from kopt.errors import BatchPending, ResourceError, UsageError
from kopt.options import Options
from kopt.pipeline.agent_targets import Targets
from kopt.pipeline.assemble import assemble
from kopt.pipeline.candidates import Candidate, contenders
from kopt.pipeline.concurrency import together
from kopt.pipeline.journal import Journal, journal_key
from kopt.pipeline.proof import Proof, prove_calls
from kopt.pipeline.record import Findings
from kopt.pipeline.selection import choose
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Survey
from kopt.pipeline.workdir import DEFAULT, JOURNAL, why_unwritable

_REPAIRS = 2
_FINALISTS = 2  # for each region: every one that the model gates see costs a compilation


def check_endpoint_first(options: Options) -> bool:
    """Fails before any long work, unless the journal may make the endpoint needless. True if it was checked."""
    folder = Path(options.work_dir or DEFAULT, JOURNAL)
    if options.llm_batch and (cause := why_unwritable(Path(options.llm_batch))):
        raise UsageError(f"Cannot write to {options.llm_batch}: {cause}. Give --llm-batch a writable folder.")
    if not options.llm_url:
        return False
    if folder.is_dir():
        with Journal(folder) as journal:
            searched: list[str] = list(journal.entries("search", str))
            if options.llm_model in searched:
                return False
    check_endpoint(options.llm_url, str(options.llm_model))
    return True


@contextlib.asynccontextmanager
async def hire(session: Session, endpoint_checked: bool) -> AsyncIterator["Team"]:
    options, journal, model = session.options, session.journal, str(session.options.llm_model)
    assert journal is not None

    async def begin() -> str:
        if options.llm_url and not endpoint_checked:
            await asyncio.to_thread(check_endpoint, options.llm_url, model)
        return model

    await journal.once(journal_key(session.scope, "search", model), "search", str, begin)
    recall = await Recall.open(session)
    async with Llm(
        model=model,
        url=options.llm_url or None,
        batch=options.llm_batch or None,
        journal=journal,
        scope=session.scope,
        concurrency=options.concurrency,
        max_tokens=options.max_tokens,
        max_seconds=options.max_time,
        progress=session.progress,
    ) as llm:
        try:
            yield Team(session, llm, recall)
        except BatchPending:
            raise BatchPending(_waiting(str(options.llm_batch), llm.flush(), session.steps_for_gpu)) from None
        except ResourceError:
            # The error may say to submit the file again. One that is there is whole, and this run's is only a part.
            if options.llm_batch and not Path(options.llm_batch, REQUESTS).exists():
                llm.flush()
            raise
        if options.llm_batch:
            llm.flush()


def _waiting(folder: str, requests: int, steps_for_gpu: int) -> str:
    lines = []
    if requests:
        lines.append(
            f"Waiting for replies to the {requests} in {Path(folder, REQUESTS)}. "
            f"Put them in {Path(folder, RESULTS)}, and run the same command again."
        )
    if steps_for_gpu:
        lines.append("Some steps need the GPU. Copy the work folder back, and run the same command there.")
    return "\n".join(lines)


class Team:
    def __init__(self, session: Session, llm: Llm, recall: Recall) -> None:
        self._session, self._llm, self._recall = session, llm, recall
        self._explorations: list[Exploration] = []

    async def search(self, survey: Survey, rules: Sequence[Candidate]) -> Findings:
        session = self._session
        by_rules, _ = await together([prove_calls(session, survey, rules), self._explore(survey, rules)])
        assert by_rules is not None
        findings = Findings([*rules], await self._prove(survey, rules))
        for call, proof in enumerate(by_rules):
            await self._hold_against(findings, call, proof, rules)
        for exploration in self._explorations:
            findings.candidates += exploration.ranked()
            findings.branches += exploration.branches
            if exploration.failure:
                findings.fruitless[exploration.target.region] = exploration.failure
        self._recall.record([outcome for exploration in self._explorations for outcome in exploration.outcomes])
        stopped = self._llm.stopped and f"The agents stopped early: {self._llm.stopped}"
        findings.notes += filter(None, (stopped, session.without_ncu))
        used = self._llm.usage
        tokens = used.prompt_tokens, used.completion_tokens, used.largest_prompt_tokens
        model = str(session.options.llm_model)  # A local server may know its model by a path, which no bundle holds.
        findings.llm = LlmUse(Path(model).name if model.startswith("/") else model, used.calls, *tokens)
        return findings

    async def _explore(self, survey: Survey, rules: Sequence[Candidate]) -> None:
        session = self._session
        assert session.journal is not None
        contending = contenders(rules, session.options.speed_gate)
        chosen = [choice for call in range(len(session.trace.calls)) for choice in choose(survey, call, contending)]
        targets = Targets(survey, chosen, [candidate for candidate in rules if candidate.trial.timing])
        groups = []
        if regions := targets.for_analyst():
            analyst = Analyst(self._llm, regions)
            groups = await analyst.decide()
            session.report_refusal(analyst.conversation.refusal)
            trajectories.keep(session.journal, str(session.options.llm_model), analyst.conversation)
        self._explorations = [Exploration(session, self._llm, self._recall, target) for target in targets.pick(groups)]
        labels = ", ".join(exploration.target.region.label for exploration in self._explorations)
        session.progress.say(f"The agents work on {labels}" if labels else "No region is worth the agents' time")
        await together(exploration.run() for exploration in self._explorations)

    async def _prove(self, survey: Survey, rules: Sequence[Candidate]) -> list[Proof]:
        """Gates 3 and 4. Where a region's best candidate falls there, its executor hears why and tries again."""
        entered = {exploration: exploration.ranked()[:_FINALISTS] for exploration in self._explorations}
        latest = {exploration: finalists[0] for exploration, finalists in entered.items() if finalists}
        for round_ in range(1, _REPAIRS + 2):
            proofs = await prove_calls(self._session, survey, [*rules, *(c for some in entered.values() for c in some)])
            fallen = {e: (c, failure) for e, c in latest.items() if (failure := _fell(c, proofs))}
            if round_ > _REPAIRS:
                break
            repaired = await together(e.repair(c, failure, round_) for e, (c, failure) in fallen.items())
            latest = {exploration: new for exploration, new in zip(fallen, repaired, strict=True) if new}
            if not latest:
                break
            for exploration, candidate in latest.items():
                entered[exploration].append(candidate)
        return proofs

    async def _hold_against(self, findings: Findings, call: int, by_rules: Proof, given: Sequence[Candidate]) -> None:
        """The agents' result stays only if it beats the rules' in the whole model, timed side by side."""
        session, proof = self._session, findings.proofs[call]
        theirs = [choice.candidate for choice in proof.kept if choice.candidate not in given]
        if theirs and not (by_rules.kept and session.options.speed_gate):
            return
        if theirs:
            ours, rules = (assemble(session, {call: one.kept}) for one in (proof, by_rules))
            timing = (await session.gate_speed(call, ours, rules)).timing
            if timing and timing.low > 1:
                findings.notes.append(f"Call {call} is {timing.speedup:.2f}x as fast as with the rules alone.")
                return
            failure = GateResult("speed", "failed", "The model is no faster than with the rules alone.", call=call)
            proof.dropped |= dict.fromkeys(theirs, failure)
        findings.proofs[call] = dataclasses.replace(by_rules, dropped=proof.dropped | by_rules.dropped)


def _fell(candidate: Candidate, proofs: Sequence[Proof]) -> GateResult | None:
    if any(choice.candidate is candidate for proof in proofs for choice in proof.kept):
        return None
    verdicts = (proof.dropped[candidate] for proof in proofs if candidate in proof.dropped)
    return next((gate for gate in verdicts if gate.status == "failed"), None)
