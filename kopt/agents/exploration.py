"""The agents' search on one region: a first replacement, then iterations of plans on a beam."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kopt.agents import trajectories
from kopt.agents.beam import Beam, Node, meltdown
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.loop import Conversation
from kopt.agents.memory.experience import Experience, Queue, worth_keeping
from kopt.agents.memory.recall import Recall
from kopt.agents.memory.tracker import Outcome
from kopt.agents.prompting import prompt
from kopt.agents.roles.executor import executor
from kopt.agents.roles.fusion import fusion
from kopt.agents.roles.planner import Plan, Planner, Situation
from kopt.agents.roles.summariser import Summariser
from kopt.agents.roles.synthesis import synthesis
from kopt.agents.roles.writer import Attempt, Writer
from kopt.agents.tools import one_line
from kopt.bundle.schema import GateResult
from kopt.gates.trial import Trial
from kopt.pipeline.agent_targets import Target
from kopt.pipeline.candidates import Candidate, best_first
from kopt.pipeline.concurrency import together
from kopt.pipeline.journal import journal_key
from kopt.pipeline.lineage import Branch
from kopt.pipeline.session import Session
from kopt.profile.schema import Counters

_SUCCESS = 1.05


@dataclass(frozen=True)
class Step:
    """One plan, carried out. `child` is None if no attempt passed, and `failure` then says why."""

    slot: Slot
    parent: Node
    plan: Plan
    child: Node | None
    failure: str

    @property
    def speedup(self) -> float:
        return self.parent.ms / self.child.ms if self.child else 0.0

    @property
    def effect(self) -> str:
        if self.child is None:
            return one_line(self.failure, 200)
        return f"{self.parent.ms:.4g} ms became {self.child.ms:.4g} ms"


class Exploration:
    """Regions do not wait for each other, so each has its own queue of experience, filled between iterations."""

    def __init__(self, session: Session, llm: Llm, recall: Recall, target: Target) -> None:
        self.target = target
        self.candidates: list[Candidate] = []
        self.branches: list[Branch] = []
        self.outcomes: list[Outcome] = []
        self.failure = ""
        self._session, self._llm, self._options = session, llm, session.options
        self._queue = Queue()
        self._recall = recall.for_region(target.region.graph, self._queue)
        self._steps: list[Step] = []
        self._baseline_ms = 0.0

    async def run(self) -> None:
        if not self._options.iterations:
            await self._root()
            return
        # The baseline's profile needs no reply, so it is taken while the first one is awaited.
        _, root = await together([self._counters(None), self._root()])
        if not isinstance(root, Node):
            return
        beam = Beam(root, self._options.beam_width, self._options.plans)
        for iteration in range(1, self._options.iterations + 1):
            steps = await self._iterate(iteration, beam.expand())
            beam.advance([step.child for step in steps if step.child])
            self._session.progress.say(
                f"{self.target.region.label}: after iteration {iteration} the best is {beam.best.payload.outcome}"
            )
            self._steps += steps
            self.outcomes += [self._outcome(step) for step in steps if step.effect]
            if beam.finished or iteration == self._options.iterations:
                break
            await self._learn(steps)

    async def repair(self, candidate: Candidate, failure: GateResult, round_: int) -> Candidate | None:
        """A new try after the whole model failed gate 3 or 4."""
        task = prompt("repair", gate=failure.gate, detail=failure.detail)
        slot = Slot("repair", self.target.region.fingerprint, round_)
        writer = executor(self._llm, slot, self.target.brief, candidate.source, task)
        return await self._write(writer, candidate, Plan(f"repair after the {failure.gate} gate", failure.detail))

    def ranked(self) -> list[Candidate]:
        """One for each source, the best first, whatever the order in which the replies came."""
        distinct: dict[str, Candidate] = {}
        for candidate in best_first(self.candidates):
            distinct.setdefault(candidate.source, candidate)
        return list(distinct.values())

    async def _root(self) -> Node | None:
        target, name = self.target, self.target.region.fingerprint
        root = target.root
        if root is None:
            part = target.part.source if target.part else ""
            if target.members:
                writer = fusion(self._llm, name, target.brief, part, target.members, target.reason)
            else:
                writer = synthesis(self._llm, name, target.brief, part)
            root = await self._write(writer, None, Plan("", target.reason))
            self.failure = "" if root else f"the {writer.conversation.slot.role} agent gave up: {writer.gave_up}"
        if root is None or root.trial.timing is None:
            return None
        self._baseline_ms = statistics.median(root.trial.timing.baseline_ms)
        if self._options.iterations:
            await self._counters(root)
        return Node(self._ms(root), 0, root)

    async def _iterate(self, iteration: int, expansions: Sequence[tuple[Node, int]]) -> list[Step]:
        """One planner for each parent, so that its plans differ; then one executor for each plan."""
        name = self.target.region.fingerprint
        numbered: dict[Node, list[Slot]] = {}
        for number, (parent, chain) in enumerate(expansions):
            numbered.setdefault(parent, []).append(Slot("executor", name, iteration, chain, number))

        async def expand(parent: Node, slots: list[Slot]) -> list[Step]:
            slot = Slot("planner", name, iteration, parent.chain, slots[0].plan)
            planner = Planner(self._llm, slot, await self._situation(parent), len(slots))
            plans = await planner.plan()
            self._keep(planner.conversation)
            return await together(self._execute(slot, parent, plan) for slot, plan in zip(slots, plans, strict=False))

        return [step for steps in await together(expand(*entry) for entry in numbered.items()) for step in steps]

    async def _execute(self, slot: Slot, parent: Node, plan: Plan) -> Step:
        task = f"Carry out this plan, {plan.direction}:\n\n{plan.plan}"
        writer = executor(self._llm, slot, self.target.brief, parent.payload.source, task)
        candidate = await self._write(writer, parent.payload, plan)
        if candidate is None:
            # A plan that was cut short says nothing of its direction, and a rerun may yet finish it.
            return Step(slot, parent, plan, None, writer.gave_up if writer.attempts and not writer.stopped else "")
        if slot.iteration < self._options.iterations:  # no planner would read the last iteration's
            await self._counters(candidate)
        child = Node(self._ms(candidate), slot.chain, candidate, (*parent.directions, plan.direction))
        return Step(slot, parent, plan, child, "")

    async def _write(self, writer: Writer, parent: Candidate | None, plan: Plan) -> Candidate | None:
        region, slot = self.target.region, writer.conversation.slot
        origin = f"agent:{slot.role}"

        async def judge(source: str) -> Trial:
            trial = await self._session.trial(region, source, final=True)
            outcome = Candidate(region, source, "", "", trial).outcome
            self._session.progress.say(f"{region.label}, {origin}: {outcome}")
            return trial

        attempt = await writer.write(judge, self._options.attempts)
        self._keep(writer.conversation, writer.attempts)
        candidate = None
        if attempt:
            candidate = Candidate(region, attempt.source, origin, attempt.summary or "no summary", attempt.trial)
            self.candidates.append(candidate)
        rejected = tuple(failure for each in writer.attempts if (failure := each.trial.failure))
        self.branches.append(Branch(region, slot, parent, plan, candidate, rejected, writer.stopped))
        return candidate

    async def _learn(self, steps: Sequence[Step]) -> None:
        async def lesson(step: Step) -> Experience:
            assert step.child is not None
            slot = Slot("summariser", step.slot.region, step.slot.iteration, step.slot.chain, step.slot.plan)
            before, after = step.parent.payload.source, step.child.payload.source
            summariser = Summariser(self._llm, slot, step.plan.plan, before, after, step.effect)
            text = await summariser.summarise()
            self._keep(summariser.conversation)
            return Experience(self._recall.kind, step.plan.direction, step.speedup, text)

        notable = [step for step in steps if self._options.memory and step.child and worth_keeping(step.speedup)]
        for experience in await together(map(lesson, notable)):
            self._queue.add(experience)

    async def _situation(self, node: Node) -> Situation:
        recent = [step.plan.direction for step in self._steps[-6:]]
        return Situation(
            self.target.brief,
            node.payload.source + (f"\n# The config in use: {config}" if (config := node.payload.trial.config) else ""),
            node.ms,
            await self._counters(node.payload),
            await self._counters(None),
            [f"{step.plan.direction}: {step.effect}" for step in self._steps if step.effect],
            self._recall.overview(),
            list(dict.fromkeys(recent)) if meltdown(recent) else [],
            self._recall.search,
        )

    async def _counters(self, candidate: Candidate | None) -> Counters:
        if candidate is None:
            return await self._session.counters(self.target.region, None, None)
        frozen = candidate.trial.config, candidate.trial.autotune
        return await self._session.counters(self.target.region, candidate.source, frozen)

    def _ms(self, candidate: Candidate) -> float:
        """Through the ratio to the baseline timed beside it, which cancels drift between trials."""
        assert candidate.trial.timing is not None
        return self._baseline_ms / candidate.trial.timing.speedup

    def _outcome(self, step: Step) -> Outcome:
        name = journal_key(self._session.scope, self._options.llm_model, step.slot, step.plan)[:32]
        return Outcome(name, self._recall.kind, step.plan.direction, step.speedup >= _SUCCESS)

    def _keep(self, conversation: Conversation, attempts: Sequence[Attempt] = ()) -> None:
        assert self._session.journal is not None
        self._session.report_refusal(conversation.refusal)
        trajectories.keep(self._session.journal, str(self._options.llm_model), conversation, attempts)
