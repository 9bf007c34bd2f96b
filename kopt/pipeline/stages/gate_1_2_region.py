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


async def gate_range(session: Session, call: int, staged: Bundle, verifying: bool = False) -> list[GateResult]:
    """Each replacement at each sample, up to its first failure. Fixed shapes need nothing more.

    A build has gated them at the example already, and goes on to gate 3 with this call.
    """
    if not (samples := session.trace.calls[call].samples):
        return []
    session.progress.say(f"Call {call}: checking {len(staged.sources)} replacements across the range")
    checks = [_RangeCheck(session, call, staged, one) for one in staged.stitch.replacements]
    found = dict(zip(checks, await gather_parts(check.at_example(again=verifying) for check in checks), strict=True))
    rest = [(x, number) for number in range(1, len(samples)) for x in checks if not any(map(_has_failed, found[x]))]
    started = await session.start_early(check.at(number) for check, number in rest)
    if not any(_has_failed(gate) for gates in found.values() for gate in gates):
        session.compile_ahead([call], None if verifying else staged)
    for (check, _), gates in zip(rest, await gather_parts(started), strict=True):
        found[check] += [] if any(map(_has_failed, found[check])) else gates
    results = [structs.replace(gate, replacement=x.replacement.id, call=call) for x in checks for gate in found[x]]
    for gate in filter(_has_failed, results):
        session.progress.say(f"Call {call}: {gate.replacement} {why_dropped(gate)}")
    return results


def naming_sizes(gate: GateResult) -> GateResult:
    """A failure within a range says where."""
    located = gate.sizes and gate.status == "failed"
    return structs.replace(gate, detail=f"At {describe(gate.sizes)}: {gate.detail}") if located else gate


class _RangeCheck:
    """For one replacement of a staged bundle."""

    def __init__(self, session: Session, call: int, staged: Bundle, replacement: Replacement) -> None:
        self._session, self._call, self.replacement = session, call, replacement
        self._source, placements = staged.sources[replacement.id], staged.stitch.calls[0].graphs[0].placements
        self._sites = tuple(Site(p.nodes, p.inputs, p.outputs) for p in placements if p.replacement == replacement.id)

    async def at_example(self, again: bool) -> list[GateResult]:
        """Open sizes are gated in the model's process, so only what has passed in a worker goes there."""
        gates, one = await self.at(0) if again else [], self.replacement
        job = jobs.GateOpenSizes(self._session.model, self._call, self._source, (one.config, one.autotune), self._sites)
        return gates if any(map(_has_failed, gates)) else [*gates, await self._session.gate("static", job)]

    async def at(self, number: int) -> list[GateResult]:
        """Up to the first failure. Sites that are alike at one size need not be at another."""
        sample, gates = self._session.trace.calls[self._call].samples[number], []
        pinned = self.replacement.config | size_config(self._source, sample.sizes), self.replacement.autotune
        distinct = {fingerprint(content := extract(sample.graph, site)): (content, site) for site in self._sites}
        for key, (content, site) in distinct.items():
            region = Region(key, content, [ModelSite.of(self._call, 0, site, sample=number)])
            trial = await gate_region(self._session, region, self._source, pinned)
            gates.append(naming_sizes(structs.replace(trial.gates[-1], sizes=sample.sizes)))
            if _has_failed(gates[-1]):
                break
        return gates


def _has_failed(gate: GateResult) -> bool:
    return gate.status == "failed"


def _failed(gate: Literal["static", "region"], detail: str, cause: Cause | None = None) -> Trial:
    return Trial((GateResult(gate, "failed", shorten(detail), cause=cause),))
