"""model -> capture -> regions -> candidates -> gates 1-2 -> stitch -> gates 3-4 -> bundle"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from kopt.bundle.schema import Bundle
from kopt.bundle.writer import check_writable, write_bundle
from kopt.config import configure
from kopt.errors import SpeedupNotReached
from kopt.options import Options
from kopt.pipeline.agent_search import check_endpoint_first, hire
from kopt.pipeline.assemble import assemble
from kopt.pipeline.candidates import try_rules
from kopt.pipeline.early_trials import start_ahead
from kopt.pipeline.inspection import inspect
from kopt.pipeline.precompile import precompile
from kopt.pipeline.proof import Proof, prove_calls
from kopt.pipeline.record import Findings, build_record
from kopt.pipeline.results import Inspection
from kopt.pipeline.reuse import Carry, read_old
from kopt.pipeline.session import Session
from kopt.pipeline.session_setup import run_session
from kopt.spec import Spec, SpecRef


def build(
    model: Callable[..., Any],
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
    draw: Callable[[], Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Inspection:
    """Finds and proves replacements for `model` on the example `inputs`, and writes them to a bundle at `path`."""
    return build_bundle(Spec(model, inputs, context, draw, dynamic_shapes), os.fspath(path), configure(options))


def build_bundle(spec: Spec | SpecRef, path: str, options: Options) -> Inspection:
    check_writable(path)
    read_old(options)  # so that a bad one fails before any long work
    work = functools.partial(_build, check_endpoint_first(options))
    write_bundle(run_session(spec, options, work, journalled=True, ranges=None), path)
    return inspect(path)


async def _build(endpoint_checked: bool, session: Session) -> Bundle:
    options, old = session.options, read_old(session.options)
    await session.require_workers()
    async with hire(session, endpoint_checked) if options.llm_model else contextlib.nullcontext() as agents:
        await start_ahead(session)
        survey = await session.survey()
        carry = Carry(old, session, survey) if old else None
        candidates = await (carry.try_with_rules() if carry else try_rules(session, survey))
        if agents:
            findings = await agents.search(survey, candidates)
        else:
            session.end_trials()
            findings = Findings(candidates, await prove_calls(session, survey, candidates))
    if carry:
        findings.notes += carry.notes(findings)
    if session.reused:
        session.progress.say(f"{session.reused} results came from the journal; a new --work-dir measures afresh")
    _require(findings.proofs, options.require_speedup)
    chosen = {call: proof.kept for call, proof in enumerate(findings.proofs)}
    least = {call: proof.least for call, proof in enumerate(findings.proofs)}
    gates = [gate for proof in findings.proofs for gate in proof.gates]
    bundle = assemble(session, chosen, gates, build_record(survey, findings), least)
    return await precompile(session, bundle) if options.precompile else bundle


def _require(proofs: list[Proof], speedup: float | None) -> None:
    for call, proof in enumerate(proofs):
        if speedup and proof.speedup < speedup:
            raise SpeedupNotReached(
                f"Example call {call} reached {proof.speedup:.2f}x, and {speedup}x is required, so no bundle was "
                "written. Lower --require-speedup, or see what is left to gain with `kopt explain`."
            )
