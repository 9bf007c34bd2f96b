"""The proof of each call: choose in the blocks, stitch, gate 3 and gate 4, and again if a candidate is wrong."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from kopt.bundle.schema import BuildRecord, Bundle, GateResult
from kopt.errors import IncompatibleBundle
from kopt.gates.candidate import Candidate, why_dropped
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.block_choice import Selection, choose_in_blocks
from kopt.pipeline.stages.gate_1_2_region import gate_range
from kopt.pipeline.stages.gate_3_model import gate_model
from kopt.pipeline.stages.gate_4_speed import fails_at_largest, gate_speed, time_and_report, time_model
from kopt.pipeline.stages.selection import Choice, contenders, saved_ms
from kopt.pipeline.stages.stitching import assemble, stitch
from kopt.pipeline.stages.survey import Survey
from kopt.workers.concurrency import gather_parts

_LEAST_SHARE = 0.01  # of the call's time in kernels. Less could not pass gate 4, and is not worth a compilation.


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
        timings = (gate.timing for gate in self.gates if gate.gate == "speed")
        return min((timing.speedup for timing in timings if timing), default=1.0)


async def prove_calls(session: Session, survey: Survey, candidates: Sequence[Candidate]) -> list[Proof]:
    """One proof for each example call."""
    contending, calls = contenders(candidates, session.options.speed_gate), range(len(session.trace.calls))
    step = session.progress.step
    selections = await gather_parts(step("blocks", choose_in_blocks(session, survey, c, contending)) for c in calls)
    session.rest_workers()
    return [await step("proofs", _prove(session, survey, c, contending, selections[c])) for c in calls]


def kept_choices(proofs: Sequence[Proof]) -> list[Choice]:
    return [choice for proof in proofs for choice in proof.kept]


def dropped_at(proofs: Sequence[Proof], candidate: Candidate) -> GateResult | None:
    return next((proof.dropped[candidate] for proof in proofs if candidate in proof.dropped), None)


def proven_bundle(session: Session, proofs: Sequence[Proof], record: BuildRecord) -> Bundle:
    kept = {call: proof.kept for call, proof in enumerate(proofs)}
    least = {call: proof.least for call, proof in enumerate(proofs)}
    return assemble(session, kept, [gate for proof in proofs for gate in proof.gates], record, least)


async def _prove(
    session: Session, survey: Survey, call: int, candidates: Sequence[Candidate], selection: Selection
) -> Proof:
    """The model is compiled again only if a candidate is wrong in it. That one's place goes to the next best."""
    wrong: dict[Candidate, GateResult] = {}
    while (proof := await _judge(session, survey, call, selection.choices, wrong)) is None:
        selection = await choose_in_blocks(session, survey, call, [c for c in candidates if c not in wrong])
    proof.dropped = selection.useless | proof.dropped | wrong
    return proof


async def _judge(
    session: Session, survey: Survey, call: int, choices: list[Choice], wrong: dict[Candidate, GateResult]
) -> Proof | None:
    """None if it has added some of the choices to `wrong`."""
    timed = session.options.speed_gate
    if not choices or (timed and saved_ms(choices) < _LEAST_SHARE * survey.call_ms[call]):
        detail = f"Together, the best would save under {_LEAST_SHARE:.0%} of the call."
        return await _without(session, call, choices, GateResult("speed", "skipped", detail, call=call))
    staged = stitch(session, call, choices)
    passed = await gate_range(session, call, staged)
    if failures := {gate.replacement: gate for gate in passed if gate.status == "failed"}:
        wrong |= {c.candidate: failures[c.candidate.id] for c in choices if c.candidate.id in failures}
        return None
    session.progress.say(f"Call {call}: checking the whole model with {len(choices)} replacements")
    if timed and (slow := await fails_at_largest(session, call, staged)):
        return await _without(session, call, choices, slow)
    passed += await gate_model(session, call, staged)
    last = await time_and_report(session, call, staged) if timed and passed[-1].status != "failed" else passed[-1]
    if last.status == "failed":  # in gate 4, a timed run crashed or was wrong
        culprit, failure = await _find_culprit(session, survey, call, choices, last)
        session.progress.say(f"Call {call}: {culprit.id} {why_dropped(failure)}")
        wrong[culprit] = failure
        return None
    if not timed:
        return Proof(choices, (*passed, GateResult("speed", "skipped", "The speed gate was turned off.", call=call)))
    verdicts, least = await gate_speed(session, call, staged, _with_prediction(last, choices))
    if verdicts[0].status == "failed":
        return await _without(session, call, choices, verdicts[0])
    return Proof(choices, (*passed, *verdicts), least=least)


async def _without(session: Session, call: int, choices: Sequence[Choice], why: GateResult) -> Proof:
    """The call keeps the baseline's code. Gate 4 only reports what replaying that gains."""
    reason, dropped = "The baseline is kept, so there is nothing to check.", {x.candidate: why for x in choices}
    model, speed = (GateResult(gate, "skipped", reason, call=call) for gate in ("model", "speed"))
    if not session.replays(call):
        return Proof([], (model, speed), dropped)
    session.progress.say(f"Call {call}: checking the replayed model")
    gates = await gate_model(session, call, staged := stitch(session, call, []))
    if gates[-1].status != "failed":
        gates.append(await time_and_report(session, call, staged) if session.options.speed_gate else speed)
    if gates[-1].status == "failed":
        remedy = "with live weights" if session.trace.target.environment.frozen else "without CUDA graphs"
        raise IncompatibleBundle(
            f"Call {call} fails the {gates[-1].gate} gate when it is replayed, even with no replacement, so no bundle "
            f"was written. {gates[-1].detail}\nBuild and load it {remedy} instead."
        )
    return Proof([], tuple(gates), dropped)


def _with_prediction(speed: GateResult, choices: Sequence[Choice]) -> GateResult:
    assert speed.timing
    baseline_ms = statistics.median(speed.timing.baseline_ms)
    left = baseline_ms - saved_ms(choices)
    if speed.timing.device_ms:  # replay and kopt's checks change what the host adds
        theirs, ours = speed.timing.device_ms
        left += (statistics.median(speed.timing.kopt_ms) - ours) - (baseline_ms - theirs)
    timing = structs.replace(speed.timing, predicted=baseline_ms / left if left > 0 else None)
    return structs.replace(speed, timing=timing)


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
    if failing == 1:  # If replay itself is at fault this raises, or else every candidate would be blamed in turn.
        await _without(session, call, [], failure)
    return choices[failing - 1].candidate, failure


def _is_suspect(survey: Survey, choice: Choice) -> bool:
    """cuDNN may run a convolution in TF32 on its own, which gate 2 goes by, and in full float32 within the model."""
    made = (node.tensor for node in survey[choice.candidate.region].graph.nodes if node.name == "convolution")
    allowed = survey.trace.target.environment.precision.get("conv") == "tf32"
    return allowed and any(tensor and tensor.dtype == "float32" for tensor in made)
