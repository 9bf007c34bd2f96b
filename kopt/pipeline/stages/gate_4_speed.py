"""Gate 4: the whole model is faster than under torch.compile, and faster with each replacement than without it.

The job `GateSpeed` only measures, with `kopt.gates.speed`. The verdict is made in `kopt.gates.speed_verdict`.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from kopt.bundle.schema import Bundle, GateResult, Timing
from kopt.bundle.sizes import describe
from kopt.gates.candidate import Candidate
from kopt.gates.speed_verdict import judge_gain, summary
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import naming_sizes
from kopt.pipeline.stages.selection import Choice
from kopt.pipeline.stages.stitching import stitch

_SLACK = 0.01
_MOST_TIMINGS = 4
_DISTURBED = 1.5
_EARLY_SETS, _LATE_SHARE = 3, 0.1


async def time_model(
    session: Session, call: int, staged: Bundle, against: Bundle | None = None, sample: int = 0
) -> GateResult:
    """Times `staged` against another bundle, or else against torch.compile. It fails only if a run went wrong."""
    return await session.gate("speed", jobs.GateSpeed(session.model, call, staged, against, sample))


async def time_and_report(session: Session, call: int, staged: Bundle, sample: int = 0) -> GateResult:
    speed = await time_model(session, call, staged, sample=sample)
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
        if (verdict := naming_sizes(judge_gain(speed))).status == "failed":
            larger = [i for i in sorted(verdicts) if sizes[i] > sizes[sample] and speed.timing]
            return ([verdicts[i] for i in larger], min(sizes[i] for i in larger)) if larger else ([verdict], 0)
        verdicts[sample] = verdict
    return [verdicts[i] for i in sorted(verdicts)], 0


def size_products(session: Session, call: int) -> list[int]:
    """One for each sample. A call with fixed shapes is its own only sample."""
    return [math.prod(sample.sizes.values()) for sample in session.trace.calls[call].samples] or [0]


@dataclass
class TimedSoFar:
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


async def find_useless(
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
        result = await time_model(session, call, stitch(session, call, kept), stitch(session, call, others))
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
