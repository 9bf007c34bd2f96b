"""Gate 4: the whole model is faster than under torch.compile.

The job `GateSpeed` only measures, with `kopt.gates.speed`. The verdict is made in `kopt.gates.speed_verdict`.
"""

import math

from kopt.bundle.schema import Bundle, GateResult
from kopt.bundle.sizes import describe
from kopt.gates.speed_verdict import is_unclear_under_replay, judge_beside_replay, judge_gain, summary
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import naming_sizes
from kopt.pipeline.stages.stitching import stitch


async def time_model(
    session: Session, call: int, staged: Bundle, against: Bundle | None = None, sample: int = 0
) -> GateResult:
    """Times `staged` against another bundle, or else against torch.compile. It fails only if a run went wrong."""
    return await session.gate("speed", jobs.GateSpeed(session.model, call, staged, against, sample))


async def time_and_report(session: Session, call: int, staged: Bundle, sample: int = 0) -> GateResult:
    return _reported(session, call, await time_model(session, call, staged, sample=sample))


def _reported(session: Session, call: int, speed: GateResult) -> GateResult:
    where = f" at {describe(speed.sizes)}" if speed.sizes else ""
    session.progress.say(f"Call {call}{where}: {summary(speed.timing) if speed.timing else speed.detail}")
    return speed


async def gate_speed(session: Session, call: int, staged: Bundle, first: GateResult) -> tuple[list[GateResult], int]:
    """The verdicts, from the largest sample down while they pass, and the least product of sizes among those.

    `first` is the timing at the first sample. The baseline serves what is smaller than the least product; 0 means that
    nothing is. If the largest fail, that failure is the only verdict.
    """
    sizes = size_products(session, call)
    verdicts: dict[int, GateResult] = {}
    for sample in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        speed = await time_and_report(session, call, staged, sample) if sample else first
        if (verdict := naming_sizes(await judge_speed(session, call, staged, speed, sample))).status == "failed":
            larger = [i for i in sorted(verdicts) if sizes[i] > sizes[sample] and verdict.timing]
            return ([verdicts[i] for i in larger], min(sizes[i] for i in larger)) if larger else ([verdict], 0)
        verdicts[sample] = verdict
    return [verdicts[i] for i in sorted(verdicts)], 0


async def judge_speed(session: Session, call: int, staged: Bundle, speed: GateResult, sample: int = 0) -> GateResult:
    """Replay alone may beat torch.compile. So unless the kernels clearly gain too, they must beat replay alone."""
    verdict, unclear = judge_gain(speed), speed.timing and is_unclear_under_replay(speed.timing)
    if verdict.status == "failed" or not (unclear and session.replays(call)):
        return verdict
    return judge_beside_replay(verdict, await time_model(session, call, staged, stitch(session, call, []), sample))


async def fails_at_largest(session: Session, call: int, staged: Bundle) -> GateResult | None:
    """Gate 4's verdict, if a range gains nothing even there. Gate 3 then need not go through all of its samples."""
    if len(sizes := size_products(session, call)) < 2:
        return None
    speed = await time_model(session, call, staged, sample=sizes.index(max(sizes)))
    if speed.timing and judge_gain(speed).status == "failed":
        return naming_sizes(judge_gain(_reported(session, call, speed)))
    return None


def size_products(session: Session, call: int) -> list[int]:
    """One for each sample. A call with fixed shapes is its own only sample."""
    return [math.prod(sample.sizes.values()) for sample in session.trace.calls[call].samples] or [0]
