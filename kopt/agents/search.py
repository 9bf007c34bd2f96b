"""The agents' search on one region: a first replacement, then iterations of plans on a beam."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kopt.agents.beam import Beam, Entry, has_collapsed
from kopt.agents.brief import Brief
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.memory.experience import Experience, worth_keeping
from kopt.agents.memory.recall import Memory
from kopt.agents.memory.tracker import Outcome
from kopt.agents.prompting import one_line, prompt
from kopt.agents.protocols import Evaluator
from kopt.agents.roles import writers
from kopt.agents.roles.planner import Plan, Planner, Situation
from kopt.agents.roles.summariser import summarise
from kopt.agents.trajectories import save_trajectory
from kopt.bundle.schema import GateResult
from kopt.gates.candidate import Candidate, best_first, why_dropped
from kopt.options import Options
from kopt.progress import Progress
from kopt.workers.concurrency import gather_parts

_SUCCESS = 1.05


@dataclass(frozen=True)
class Assignment:
    """A region to work on. `root` is the rules' best candidate for it.

    Where the analyst fused it, `members` holds the ops of each region that went into it, and `reason` says why.
    """

    region: str
    label: str
    brief: Brief
    root: Candidate | None
    members: tuple[str, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class Branch:
    """One agent's work on one plan. `candidate` is None if no attempt passed; `stopped` means a budget ended it."""

    slot: Slot
    parent: Candidate | None
    plan: Plan
    candidate: Candidate | None
    rejected: tuple[GateResult, ...]
    stopped: bool

    @property
    def conclusive(self) -> bool:
        """A plan that was cut short says nothing of its direction, and a rerun may yet finish it."""
        return bool(self.candidate or (self.rejected and not self.stopped))


class RegionSearch:
    """Regions do not wait for each other, so each has its own experience, which grows between iterations."""

    def __init__(
        self,
        assignment: Assignment,
        evaluator: Evaluator,
        llm: Llm,
        memory: Memory,
        options: Options,
        progress: Progress,
    ) -> None:
        self.region = assignment.region
        self.branches: list[Branch] = []
        self.gave_up = ""  # why there is no first candidate
        self._assignment, self._brief = assignment, assignment.brief
        self._evaluator, self._llm, self._options, self._progress = evaluator, llm, options, progress
        self._memory = memory.for_region(assignment.brief.graph)
        self._history: list[Branch] = []  # the executors' branches, in an order that no reply's timing changes
        self._baseline_ms = 0.0

    async def run(self) -> None:
        iterations = self._options.iterations
        if not iterations:
            await self._root()
            return
        # The baseline's profile needs no reply, so it is taken while the first one is awaited.
        _, root = await gather_parts([self._evaluator.profile(self.region, None), self._root()])
        if not isinstance(root, Entry):
            return
        beam = Beam(root, self._options.beam_width, self._options.plans)
        expansions = beam.expand()
        for iteration in range(1, iterations + 1):
            branches = await self._iterate(iteration, expansions)
            beam.advance([Entry(self._ms(x.candidate), x.slot.chain, x.candidate) for x in branches if x.candidate])
            self._report(f"after iteration {iteration} of {iterations}", beam.best.candidate)
            self._history += branches
            if beam.finished or iteration == iterations:
                break
            expansions = beam.expand()
            # Measured before the summariser is asked, so that with batch files the planners can follow without a GPU.
            parents = dict.fromkeys(parent.candidate for parent, _ in expansions)
            await gather_parts(map(self._evaluator.saved_in_block, parents))
            if self._options.memory:
                await self._learn(branches)

    async def repair(self, candidate: Candidate, failure: GateResult, round_: int) -> Candidate | None:
        """A new try after the whole model failed gate 3 or 4."""
        task = prompt("repair", gate=failure.gate, detail=failure.detail)
        writer = writers.executor(self._llm, Slot("repair", self.region, round_), self._brief, candidate.source, task)
        plan = Plan(f"repair after the {failure.gate} gate", failure.detail)
        return (await self._write(writer, candidate, plan)).candidate

    def ranked(self) -> list[Candidate]:
        """One candidate for each source, the best first, whatever the order in which the replies came."""
        distinct: dict[str, Candidate] = {}
        for candidate in best_first(branch.candidate for branch in self.branches if branch.candidate):
            distinct.setdefault(candidate.source, candidate)
        return list(distinct.values())

    def outcomes(self) -> list[Outcome]:
        """Whether each plan helped, under an id that a replay gives again."""
        llm = self._llm
        return [
            Outcome(
                llm.journal.key(llm.scope, llm.model, branch.slot, branch.plan)[:32],
                self._memory.kind,
                branch.plan.direction,
                self._speedup(branch) >= _SUCCESS,
            )
            for branch in self._history
            if branch.conclusive
        ]

    async def _root(self) -> Entry | None:
        given, root = self._assignment, self._assignment.root
        if root is None:
            if given.members:
                writer = writers.fusion(self._llm, self.region, self._brief, given.members, given.reason)
            else:
                writer = writers.synthesis(self._llm, self.region, self._brief)
            root = (await self._write(writer, None, Plan("", given.reason))).candidate
            self.gave_up = "" if root else f"the {writer.conversation.slot.role} agent gave up: {writer.gave_up}"
        if root is None or root.trial.timing is None:
            return None
        self._baseline_ms = statistics.median(root.trial.timing.baseline_ms)
        self._report("at the start", root)
        if self._options.iterations:
            await self._evaluator.profile(self.region, root)
        return Entry(self._ms(root), 0, root)

    async def _iterate(self, iteration: int, expansions: Sequence[tuple[Entry, int]]) -> list[Branch]:
        """One planner for each parent, so that its plans differ; then one executor for each plan."""
        executors: dict[Entry, list[Slot]] = {}
        for number, (parent, chain) in enumerate(expansions):
            executors.setdefault(parent, []).append(Slot("executor", self.region, iteration, chain, number))

        async def expand(parent: Entry, slots: list[Slot]) -> list[Branch]:
            slot = Slot("planner", self.region, iteration, parent.chain, slots[0].plan)
            planner = Planner(self._llm, slot, await self._situation(parent.candidate), len(slots))
            plans = await planner.plan()
            save_trajectory(planner.conversation)
            pairs = zip(slots, plans, strict=False)
            return await gather_parts(self._execute(slot, parent.candidate, plan) for slot, plan in pairs)

        return [branch for some in await gather_parts(expand(*pair) for pair in executors.items()) for branch in some]

    async def _execute(self, slot: Slot, parent: Candidate, plan: Plan) -> Branch:
        task = f"Carry out this plan, {plan.direction}:\n\n{plan.plan}"
        branch = await self._write(writers.executor(self._llm, slot, self._brief, parent.source, task), parent, plan)
        if branch.candidate and slot.iteration < self._options.iterations:  # no planner would read the last profiles
            await self._evaluator.profile(self.region, branch.candidate)
        return branch

    async def _write(self, writer: writers.Writer, parent: Candidate | None, plan: Plan) -> Branch:
        candidate = await writer.write(self._evaluator, self._options.attempts)
        save_trajectory(writer.conversation, writer.attempts)
        rejected = tuple(failure for attempt in writer.attempts if (failure := attempt.trial.failure))
        branch = Branch(writer.conversation.slot, parent, plan, candidate, rejected, writer.stopped)
        self.branches.append(branch)
        return branch

    async def _learn(self, branches: Sequence[Branch]) -> None:
        async def experience(branch: Branch) -> Experience:
            assert branch.parent and branch.candidate
            slot = Slot("summariser", self.region, branch.slot.iteration, branch.slot.chain, branch.slot.plan)
            before, after = branch.parent.source, branch.candidate.source
            lesson = await summarise(self._llm, slot, branch.plan.plan, before, after, self._effect(branch))
            return Experience(self._memory.kind, branch.plan.direction, self._speedup(branch), lesson)

        notable = [branch for branch in branches if branch.candidate and worth_keeping(self._speedup(branch))]
        for found in await gather_parts(map(experience, notable)):
            self._memory.queue.add(found)

    async def _situation(self, candidate: Candidate) -> Situation:
        recent, config = [branch.plan.direction for branch in self._history[-6:]], candidate.trial.config
        return Situation(
            self._brief,
            candidate.source + (f"\n# The config in use: {config}" if config else ""),
            self._ms(candidate),
            await self._evaluator.profile(self.region, candidate),
            await self._evaluator.profile(self.region, None),
            [f"{branch.plan.direction}: {self._effect(branch)}" for branch in self._history if branch.conclusive],
            list(dict.fromkeys(recent)) if has_collapsed(recent) else [],
            self._memory,
            await self._evaluator.saved_in_block(candidate),
        )

    def _report(self, when: str, best: Candidate) -> None:
        time = f"{self._ms(best):.4g} ms ({best.speedup:.2f}x Inductor's speed, by {best.origin})"
        tokens = f"{self._llm.tokens(self.region):,} tokens here, {self._llm.tokens():,} in all"
        self._progress.say(f"{self._assignment.label}: {when}, the best takes {time}; {tokens}")

    def _ms(self, candidate: Candidate) -> float:
        """Through the ratio to the baseline timed beside it, which cancels drift between trials."""
        return self._baseline_ms / candidate.speedup

    def _speedup(self, branch: Branch) -> float:
        """Over the candidate that it started from."""
        return self._ms(branch.parent) / self._ms(branch.candidate) if branch.parent and branch.candidate else 0.0

    def _effect(self, branch: Branch) -> str:
        if branch.parent and branch.candidate:
            return f"{self._ms(branch.parent):.4g} ms became {self._ms(branch.candidate):.4g} ms"
        return one_line(why_dropped(branch.rejected[-1]), 200)
