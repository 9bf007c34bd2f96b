"""The gates at every sample of a range. A call with fixed shapes is its own only sample."""

import math
import re

from msgspec import structs

from kopt.bundle.schema import Bundle, GateResult, Replacement
from kopt.bundle.sizes import SIZE_PREFIX, describe
from kopt.gates.speed_verdict import judge_gain, summary
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Site, extract
from kopt.pipeline.concurrency import together
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Occurrence, Region


async def gate_regions(session: Session, call: int, staged: Bundle, first: int = 1) -> list[GateResult]:
    """Gates 1 and 2 for each replacement, from the sample `first` on, up to its first failure."""
    if not session.trace.calls[call].samples:
        return []
    session.progress.say(f"Call {call}: checking {len(staged.sources)} replacements across the range")
    results = await together(_gate_region(session, call, staged, one, first) for one in staged.stitch.replacements)
    return [gate for some in results for gate in some]


async def _gate_region(session: Session, call: int, staged: Bundle, one: Replacement, first: int) -> list[GateResult]:
    source, placements = staged.sources[one.id], staged.stitch.calls[0].graphs[0].placements
    sites = [Site(p.nodes, p.inputs, p.outputs) for p in placements if p.replacement == one.id]
    gates: list[GateResult] = []

    def passed(gate: GateResult) -> bool:
        gates.append(structs.replace(gate, replacement=one.id, call=call))
        if gate.status == "failed":
            session.progress.say(f"Call {call}: {one.id} failed the {gate.gate} gate: {gate.detail}")
        return gate.status != "failed"

    for number, sample in enumerate(session.trace.calls[call].samples):
        sizes = {SIZE_PREFIX + name: size for name, size in sample.sizes.items()}
        config = one.config | {name: size for name, size in sizes.items() if re.search(rf"\b{name}\b", source)}
        # Places that are alike at one size need not be at another.
        distinct = {fingerprint(content := extract(sample.graph, site)): (content, site) for site in sites}
        for key, (content, site) in distinct.items() if number >= first else ():
            region = Region(key, content, [Occurrence(call, 0, site, sample=number)])
            trial = await session.trial(region, source, (config, one.autotune))
            if not passed(_at(structs.replace(trial.gates[-1], sizes=sample.sizes))):
                return gates
        # This runs in the model's process, so only what has run in a worker comes here.
        if number == 0 and not passed(await session.trace_open(call, source, (one.config, one.autotune), sites)):
            return gates
    return gates


async def gate_model(session: Session, call: int, staged: Bundle) -> list[GateResult]:
    """Gate 3 at each sample, up to the first failure."""
    gates = []
    for sample in range(len(work(session, call))):
        gates.append(_at(await session.gate_model(call, staged, sample)))
        if gates[-1].status == "failed":
            break
    return gates


async def gains(session: Session, call: int, staged: Bundle, measured: GateResult) -> tuple[list[GateResult], int]:
    """Gate 4's verdicts, from the largest sample down while they pass, and the least product of sizes among those.

    The baseline serves what is smaller; 0 means that nothing is. If the largest fail, that failure is the only verdict.
    """
    sizes = work(session, call)
    verdicts: dict[int, GateResult] = {}
    for sample in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        speed = await session.gate_speed(call, staged, sample=sample) if sample else measured
        if sample:
            report(session, call, speed)
        if (verdict := _at(judge_gain(speed))).status == "failed":
            larger = [i for i in sorted(verdicts) if sizes[i] > sizes[sample] and speed.timing]
            return ([verdicts[i] for i in larger], min(sizes[i] for i in larger)) if larger else ([verdict], 0)
        verdicts[sample] = verdict
    return [verdicts[i] for i in sorted(verdicts)], 0


def work(session: Session, call: int) -> list[int]:
    """The product of each sample's sizes."""
    return [math.prod(sample.sizes.values()) for sample in session.trace.calls[call].samples] or [0]


def report(session: Session, call: int, speed: GateResult) -> None:
    where = f" at {describe(speed.sizes)}" if speed.sizes else ""
    session.progress.say(f"Call {call}{where}: {summary(speed.timing) if speed.timing else speed.detail}")


def _at(gate: GateResult) -> GateResult:
    located = gate.sizes and gate.status == "failed"
    return structs.replace(gate, detail=f"At {describe(gate.sizes)}: {gate.detail}") if located else gate
