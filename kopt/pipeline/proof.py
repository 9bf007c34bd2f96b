"""Gates 3 and 4 for one example call: which of the candidates the whole model is right and faster with."""

import itertools
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kopt.bundle.schema import Bundle, GateResult, Timing
from kopt.pipeline import range_gates
from kopt.pipeline.assemble import assemble
from kopt.pipeline.candidates import Candidate, Choice, contenders
from kopt.pipeline.selection import choose
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Survey

Gate = Callable[[int, Bundle], Awaitable[GateResult]]

_SLACK = 0.01
_MOST_TIMINGS = 4
_DISTURBED = 1.5
_EARLY_SETS, _LATE_SHARE = 3, 0.1


@dataclass
class Proof:
    """What a call keeps, with the evidence, and the gate that each dropped candidate fell at.

    In a range, what is kept applies where the product of the sizes is at least `least`.
    """

    kept: list[Choice] = field(default_factory=list)
    gates: tuple[GateResult, ...] = ()
    dropped: dict[Candidate, GateResult] = field(default_factory=dict)
    least: int = 0

    @property
    def speedup(self) -> float:
        timings = (gate.timing for gate in self.gates if gate.gate == "speed" and self.kept)
        return min((timing.speedup for timing in timings if timing), default=1.0)


@dataclass
class _Timed:
    """What gate 4 has timed in the model. Each set with a newcomer costs up to five compilations of the model."""

    candidates: set[Candidate] = field(default_factory=set)
    sets: int = 0
    call_ms: float = 0.0

    def add(self, choices: Sequence[Choice], timing: Timing) -> None:
        self.sets += bool(self._newcomers(choices))
        self.candidates.update(choice.candidate for choice in choices)
        self.call_ms = min(map(statistics.median, (timing.baseline_ms, timing.kopt_ms)))

    def not_worth_timing(self, call: int, choices: Sequence[Choice]) -> dict[Candidate, GateResult]:
        """The runners-up that would take the place of what has been dropped, if they promise too little."""
        newcomers = self._newcomers(choices)
        share = _SLACK if self.sets < _EARLY_SETS else _LATE_SHARE
        if not self.sets or _gain(newcomers) >= share * self.call_ms:
            return {}
        detail = f"Better ones were dropped there, and it promises under {share:.0%}."
        return {choice.candidate: GateResult("speed", "skipped", detail, call=call) for choice in newcomers}

    def _newcomers(self, choices: Sequence[Choice]) -> list[Choice]:
        return [choice for choice in choices if choice.candidate not in self.candidates]


async def prove(session: Session, survey: Survey, call: int, candidates: Sequence[Candidate]) -> Proof:
    """Each round drops at least one candidate or ends. A dropped one's place goes to the next best."""
    proof, useful, timed = Proof(), set[Candidate](), _Timed()

    async def accuracy(call: int, staged: Bundle) -> GateResult:
        return (await range_gates.gate_model(session, call, staged))[-1]

    while choices := choose(survey, call, [c for c in candidates if c not in proof.dropped]):
        if untimed := timed.not_worth_timing(call, choices):
            proof.dropped |= untimed
            continue
        staged = _staged(session, call, choices)
        passed = await range_gates.gate_regions(session, call, staged)
        if failures := {gate.replacement: gate for gate in passed if gate.status == "failed"}:
            proof.dropped |= {c.candidate: failures[c.candidate.id] for c in choices if c.candidate.id in failures}
            continue
        session.progress.say(f"Call {call}: checking the whole model with {len(choices)} replacements")
        passed += await range_gates.gate_model(session, call, staged)
        if passed[-1].status == "failed":
            culprit, failure = await _at_fault(session, call, choices, accuracy, passed[-1])
            session.progress.say(f"Call {call}: {culprit.id} failed the model gate: {failure.detail}")
            proof.dropped[culprit] = failure
            continue
        if not session.options.speed_gate:
            skipped = GateResult("speed", "skipped", "The speed gate was turned off.", call=call)
            return Proof(choices, (*passed, skipped), proof.dropped)
        speed = await session.gate_speed(call, staged)
        range_gates.report(session, call, speed)
        if speed.timing is None:  # a timed run crashed or was wrong, which is no reason to lose the others
            culprit, failure = await _at_fault(session, call, choices, session.gate_speed, speed)
            proof.dropped[culprit] = failure
            continue
        timed.add(choices, speed.timing)
        if useless := await _useless(session, call, choices, speed.timing, useful):
            proof.dropped |= useless
            continue
        verdicts, least = await range_gates.gains(session, call, staged, speed)
        if verdicts[0].status == "passed":
            return Proof(choices, (*passed, *verdicts), proof.dropped, least)
        proof.dropped |= {choice.candidate: verdicts[0] for choice in choices}
    reason = "The baseline is kept, so there is nothing to check."
    proof.gates = (GateResult("model", "skipped", reason, call=call), GateResult("speed", "skipped", reason, call=call))
    return proof


async def prove_calls(session: Session, survey: Survey, candidates: Sequence[Candidate]) -> list[Proof]:
    contending = contenders(candidates, session.options.speed_gate)
    return [await prove(session, survey, call, contending) for call in range(len(session.trace.calls))]


def why_dropped(gate: GateResult) -> str:
    """It reads on from the candidate's name."""
    what = "was not timed in the model" if gate.status == "skipped" else f"failed the {gate.gate} gate"
    return f"{what}: {gate.detail}"


def _staged(session: Session, call: int, choices: Sequence[Choice]) -> Bundle:
    return assemble(session, {call: choices})


async def _at_fault(
    session: Session, call: int, choices: Sequence[Choice], gate: Gate, failure: GateResult
) -> tuple[Candidate, GateResult]:
    """Bisects for the first choice that the model cannot take on top of those before it.

    They go in order of gain, and the suspects last. Each step costs a compilation, so the first leaves out just those.
    """
    trusted = [choice for choice in choices if not _is_suspect(session, choice)]
    choices = [*trusted, *(choice for choice in choices if choice not in trusted)]
    passing, failing = 0, len(choices)
    while failing - passing > 1:
        middle = len(trusted) if passing < len(trusted) < failing else (passing + failing) // 2
        result = await gate(call, _staged(session, call, choices[:middle]))
        if result.status == "failed":
            failing, failure = middle, result
        else:
            passing = middle
    return choices[failing - 1].candidate, failure


def _is_suspect(session: Session, choice: Choice) -> bool:
    """cuDNN may run a convolution in TF32 on its own, which gate 2 goes by, and in full float32 within the model."""
    made = (node.tensor for node in choice.candidate.region.graph.nodes if node.name == "convolution")
    allowed = session.trace.target.environment.precision.get("conv") == "tf32"
    return allowed and any(tensor and tensor.dtype == "float32" for tensor in made)


async def _useless(
    session: Session, call: int, choices: Sequence[Choice], timing: Timing, useful: set[Candidate]
) -> dict[Candidate, GateResult]:
    """The choices that the model is no slower without. Those that it is slower without are added to `useful`.

    Leaving one out costs a compilation. A choice is spared that if the gain on its own region exceeds all that the
    model fell short of the regions' sum by, twice over.
    """
    baseline_ms = statistics.median(timing.baseline_ms)
    shortfall = max(0.0, _gain(choices) - baseline_ms * (1 - 1 / timing.speedup))
    beyond_doubt = 2 * shortfall + _SLACK * baseline_ms / timing.speedup
    doubtful = [choice for choice in choices if choice.gain_ms <= beyond_doubt and choice.candidate not in useful]
    kept, useless = list(choices), dict[Candidate, GateResult]()
    for group in _groups(doubtful):
        if not (others := [other for other in kept if other not in group]):
            break
        candidates = [choice.candidate for choice in group]
        session.progress.say(f"Call {call}: timing the model without {', '.join(c.id for c in candidates)}")
        result = await session.gate_speed(call, _staged(session, call, kept), _staged(session, call, others))
        if result.timing is None or _is_no_gain(result.timing, timing):
            company = f" and {len(group) - 1} more" if len(group) > 1 else ""
            detail = result.detail or f"The model is no slower without it{company}."
            useless |= dict.fromkeys(candidates, GateResult("speed", "failed", detail, call=call, timing=result.timing))
            kept = others
        elif result.timing.low > 1:
            useful.update(candidates)
    return useless


def _is_no_gain(ablation: Timing, earlier: Timing) -> bool:
    """Another process's work on the GPU evens two times out, and shows in that the model takes longer than it did."""
    disturbed = statistics.median(ablation.kopt_ms) > _DISTURBED * statistics.median(earlier.kopt_ms)
    return ablation.high < 1 if disturbed else ablation.low <= 1


def _groups(choices: Sequence[Choice]) -> list[list[Choice]]:
    """One by one if they are few, least gain first. Else a rule's go together: alone, each is lost in the noise."""
    ordered = sorted(choices, key=lambda choice: (choice.candidate.origin, choice.gain_ms))
    groups = [[choice] for choice in ordered]
    while len(groups) > _MOST_TIMINGS:
        costs = [
            (a[0].candidate.origin != b[0].candidate.origin, _gain([*a, *b])) for a, b in itertools.pairwise(groups)
        ]
        at = costs.index(min(costs))
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return sorted(groups, key=_gain)


def _gain(choices: Sequence[Choice]) -> float:
    return sum(choice.gain_ms for choice in choices)
