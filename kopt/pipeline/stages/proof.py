"""Which of the candidates the whole model is right and faster with: stitch, gate 3, gate 4, and again if one fails."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kopt.bundle.schema import BuildRecord, Bundle, GateResult
from kopt.gates.candidate import Candidate, why_dropped
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import gate_range
from kopt.pipeline.stages.gate_3_model import gate_model
from kopt.pipeline.stages.gate_4_speed import TimedSoFar, find_useless, gate_speed, time_and_report, time_model
from kopt.pipeline.stages.selection import Choice, choose, contenders
from kopt.pipeline.stages.stitching import assemble, stitch
from kopt.pipeline.stages.survey import Survey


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


async def prove_calls(session: Session, survey: Survey, candidates: Sequence[Candidate]) -> list[Proof]:
    """One proof for each example call."""
    contending = contenders(candidates, session.options.speed_gate)
    return [await _prove(session, survey, call, contending) for call in range(len(session.trace.calls))]


def kept_choices(proofs: Sequence[Proof]) -> list[Choice]:
    return [choice for proof in proofs for choice in proof.kept]


def dropped_at(proofs: Sequence[Proof], candidate: Candidate) -> GateResult | None:
    return next((proof.dropped[candidate] for proof in proofs if candidate in proof.dropped), None)


def proven_bundle(session: Session, proofs: Sequence[Proof], record: BuildRecord) -> Bundle:
    kept = {call: proof.kept for call, proof in enumerate(proofs)}
    least = {call: proof.least for call, proof in enumerate(proofs)}
    return assemble(session, kept, [gate for proof in proofs for gate in proof.gates], record, least)


async def _prove(session: Session, survey: Survey, call: int, candidates: Sequence[Candidate]) -> Proof:
    """Each round drops at least one candidate or ends. A dropped one's place goes to the next best."""
    proof, useful, timed = Proof(), set[Candidate](), TimedSoFar()

    while choices := choose(survey, call, [c for c in candidates if c not in proof.dropped]):
        if untimed := timed.not_worth_timing(call, choices):
            proof.dropped |= untimed
            continue
        staged = stitch(session, call, choices)
        passed = await gate_range(session, call, staged)
        if failures := {gate.replacement: gate for gate in passed if gate.status == "failed"}:
            proof.dropped |= {c.candidate: failures[c.candidate.id] for c in choices if c.candidate.id in failures}
            continue
        session.progress.say(f"Call {call}: checking the whole model with {len(choices)} replacements")
        passed += await gate_model(session, call, staged)
        if passed[-1].status == "failed":
            culprit, failure = await _find_culprit(session, survey, call, choices, passed[-1])
            session.progress.say(f"Call {call}: {culprit.id} {why_dropped(failure)}")
            proof.dropped[culprit] = failure
            continue
        if not session.options.speed_gate:
            skipped = GateResult("speed", "skipped", "The speed gate was turned off.", call=call)
            return Proof(choices, (*passed, skipped), proof.dropped)
        speed = await time_and_report(session, call, staged)
        if speed.timing is None:  # a timed run crashed or was wrong, which is no reason to lose the others
            culprit, failure = await _find_culprit(session, survey, call, choices, speed)
            proof.dropped[culprit] = failure
            continue
        timed.add(choices, speed.timing)
        if useless := await find_useless(session, call, choices, speed.timing, useful):
            proof.dropped |= useless
            continue
        verdicts, least = await gate_speed(session, call, staged, speed)
        if verdicts[0].status == "passed":
            return Proof(choices, (*passed, *verdicts), proof.dropped, least)
        proof.dropped |= {choice.candidate: verdicts[0] for choice in choices}
    reason = "The baseline is kept, so there is nothing to check."
    proof.gates = (GateResult("model", "skipped", reason, call=call), GateResult("speed", "skipped", reason, call=call))
    return proof


async def _find_culprit(
    session: Session, survey: Survey, call: int, choices: Sequence[Choice], failure: GateResult
) -> tuple[Candidate, GateResult]:
    """Bisects for the first choice that the model cannot take on top of those before it.

    They go in order of gain, and the suspects last. Each step costs a compilation, so the first leaves out just those.
    """
    trusted = [choice for choice in choices if not _is_suspect(survey, choice)]
    choices = [*trusted, *(choice for choice in choices if choice not in trusted)]
    passing, failing = 0, len(choices)
    while failing - passing > 1:
        middle = len(trusted) if passing < len(trusted) < failing else (passing + failing) // 2
        staged = stitch(session, call, choices[:middle])
        if failure.gate == "model":
            result = (await gate_model(session, call, staged))[-1]
        else:
            result = await time_model(session, call, staged)
        if result.status == "failed":
            failing, failure = middle, result
        else:
            passing = middle
    return choices[failing - 1].candidate, failure


def _is_suspect(survey: Survey, choice: Choice) -> bool:
    """cuDNN may run a convolution in TF32 on its own, which gate 2 goes by, and in full float32 within the model."""
    made = (node.tensor for node in survey[choice.candidate.region].graph.nodes if node.name == "convolution")
    allowed = survey.trace.target.environment.precision.get("conv") == "tf32"
    return allowed and any(tensor and tensor.dtype == "float32" for tensor in made)
