"""Gates 1 and 2: a source compiles and is accurate on its region alone, in a worker.

The verdicts are made in `kopt.gates.static` and `kopt.gates.region`, which the job `TryCandidate` calls.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import structs

from kopt.bundle.allowlist import check_source
from kopt.bundle.schema import Bundle, GateResult, Replacement
from kopt.bundle.sizes import describe
from kopt.errors import Cause, ReplacementError, diagnose
from kopt.gates.candidate import Candidate, why_dropped
from kopt.gates.errors import shorten
from kopt.gates.trial import Trial
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Site, extract
from kopt.pipeline.device import jobs
from kopt.pipeline.device.schema import Pinned
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.session.session import Session
from kopt.pipeline.sources import size_config
from kopt.workers.concurrency import gather_parts
from kopt.workers.job import JobFailed


async def try_source(
    session: Session,
    region: Region,
    source: str,
    origin: str,
    summary: str,
    must_win: bool = False,
    final: bool = False,
    inherited: bool = False,
) -> Candidate:
    """An `inherited` source may come from another build, so that its sizes default to another example's."""
    samples = session.trace.calls[region.sites[0].call].samples
    sizes = size_config(source, samples[0].sizes) if inherited and samples else {}
    trial = await gate_region(session, region, source, must_win=must_win, final=final, sizes=sizes)
    candidate = Candidate(region.fingerprint, source, origin, summary, trial)
    session.progress.say(f"{region.label}, {origin}: {candidate.outcome}")
    return candidate


async def gate_region(
    session: Session,
    region: Region,
    source: str,
    pinned: Pinned | None = None,
    *,
    must_win: bool = False,
    final: bool = False,
    sizes: Mapping[str, int] = {},
) -> Trial:
    """With `must_win`, a source that is slower than Inductor fails at once. A `final` answer is never retried."""

    async def run() -> Trial:
        try:
            check_source(source)
            if session.offline:  # compile errors need no GPU
                lint = jobs.LintCandidate(region.graph, session.trace.target.environment, source)
                if fault := await session.pool.run(lint):
                    return _failed("static", fault, diagnose(fault))
            return await session.on_region(
                region, lambda inputs: jobs.TryCandidate(inputs, source, pinned, must_win, dict(sizes))
            )
        except ReplacementError as error:
            return _failed("static", str(error))
        except JobFailed as failed:
            return _failed("region" if failed.stage == "region" else "static", str(failed), failed.cause)

    question = (region.fingerprint, source, pinned, sizes, session.options.job_timeout)
    # A candidate that had to win, and did, has had the whole trial.
    free, pressed = (session.earlier("trial", (*question, flag), Trial) for flag in (False, True))
    won = free is None and pressed is not None and pressed.timing is not None
    return await session.once("trial", (*question, must_win or won), Trial, run, final)


async def gate_range(session: Session, call: int, staged: Bundle, first: int = 1) -> list[GateResult]:
    """Each replacement at each sample from `first` on, up to its first failure. Fixed shapes need nothing more."""
    if not session.trace.calls[call].samples:
        return []
    session.progress.say(f"Call {call}: checking {len(staged.sources)} replacements across the range")
    results = await gather_parts(_gate_samples(session, call, staged, one, first) for one in staged.stitch.replacements)
    return [gate for some in results for gate in some]


def naming_sizes(gate: GateResult) -> GateResult:
    """A failure within a range says where."""
    located = gate.sizes and gate.status == "failed"
    return structs.replace(gate, detail=f"At {describe(gate.sizes)}: {gate.detail}") if located else gate


async def _gate_samples(session: Session, call: int, staged: Bundle, one: Replacement, first: int) -> list[GateResult]:
    source, placements = staged.sources[one.id], staged.stitch.calls[0].graphs[0].placements
    sites = tuple(Site(p.nodes, p.inputs, p.outputs) for p in placements if p.replacement == one.id)
    gates: list[GateResult] = []

    def passed(gate: GateResult) -> bool:
        gates.append(structs.replace(gate, replacement=one.id, call=call))
        if gate.status == "failed":
            session.progress.say(f"Call {call}: {one.id} {why_dropped(gate)}")
        return gate.status != "failed"

    for number, sample in enumerate(session.trace.calls[call].samples):
        config = one.config | size_config(source, sample.sizes)
        # Sites that are alike at one size need not be at another.
        distinct = {fingerprint(content := extract(sample.graph, site)): (content, site) for site in sites}
        for key, (content, site) in distinct.items() if number >= first else ():
            region = Region(key, content, [ModelSite.of(call, 0, site, sample=number)])
            trial = await gate_region(session, region, source, (config, one.autotune))
            if not passed(naming_sizes(structs.replace(trial.gates[-1], sizes=sample.sizes))):
                return gates
        if number == 0:  # This runs in the model's process, so only what has run in a worker comes here.
            job = jobs.GateOpenSizes(session.model, call, source, (one.config, one.autotune), sites)
            if not passed(await session.gate("static", job)):
                return gates
    return gates


def _failed(gate: Literal["static", "region"], detail: str, cause: Cause | None = None) -> Trial:
    return Trial((GateResult(gate, "failed", shorten(detail), cause=cause),))
