"""model -> capture -> regions -> candidates (rules, agents) -> gates 1-2 -> blocks -> stitch -> gates 3-4 -> bundle"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from kopt.agents.team import Report, check_setup
from kopt.bundle.coverage import coverage
from kopt.bundle.schema import Bundle
from kopt.bundle.writer import check_writable, write_bundle
from kopt.config import configure
from kopt.errors import SpeedupNotReached
from kopt.options import Options
from kopt.pipeline.inspection import inspect
from kopt.pipeline.record.build_record import build_record
from kopt.pipeline.record.cache_notes import cache_notes
from kopt.pipeline.results import Inspection
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.session.workdir import DEFAULT, existing_journal
from kopt.pipeline.stages.agent_candidates import AgentSearch, start_agents
from kopt.pipeline.stages.precompile import precompile
from kopt.pipeline.stages.proof import Proof, prove_calls, proven_bundle
from kopt.pipeline.stages.reuse import Reuse, read_old_bundle
from kopt.pipeline.stages.rule_candidates import try_likeliest_early, try_rules
from kopt.pipeline.stages.survey import Survey, run_rules
from kopt.pipeline.stages.workload import with_workload_gates
from kopt.pipeline.time_left import expect_stages
from kopt.spec import Spec, SpecRef
from kopt.workers.concurrency import gather_parts


def build(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
    draw: Callable[[], Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Inspection:
    """Finds and proves replacements for `model`, and writes them to a bundle at `path`.

    `inputs` are example calls, or a workload: a function that takes the model and uses it as production does.
    """
    return build_bundle(Spec(model, inputs, context, draw, dynamic_shapes), os.fspath(path), configure(options))


def build_bundle(spec: Spec | SpecRef, path: str, options: Options) -> Inspection:
    # A bad path, old bundle or endpoint fails before any long work.
    check_writable(path)
    read_old_bundle(options)
    with existing_journal(options.work_dir or DEFAULT) if options.llm_url else contextlib.nullcontext() as journal:
        stages = functools.partial(run_stages, endpoint_checked=check_setup(options, journal))
    write_bundle(run_session(spec, options, stages, journalled=True, ranges=None), path)
    return inspect(path)


async def run_stages(session: Session, endpoint_checked: bool = False) -> Bundle:
    # Capture: the session began by tracing the model.
    options, trace, old = session.options, session.trace, read_old_bundle(session.options)
    await session.require_workers()
    async with start_agents(session, endpoint_checked) as team:
        # Regions: what the rules match, and what each of Inductor's launches computes.
        matches = run_rules(trace, session.progress, options.rules)
        await try_likeliest_early(session, matches)
        started = time.monotonic()
        survey = Survey(matches, await session.profile(), options)
        expect_stages(session, compile_s=time.monotonic() - started)

        # Candidates from the rules and from an old bundle, each through gates 1 and 2.
        reuse = Reuse(old, session, survey) if old else None
        candidates = await (reuse.try_with_rules() if reuse else try_rules(session, survey))

        # Choose among them inside their blocks, stitch those into the model, and take it through gates 3 and 4.
        if team is None:
            proofs, agents = await prove_calls(session, survey, candidates), Report()
        else:
            # Meanwhile the agents write more candidates. Those stay only where they beat the rules' result.
            search = AgentSearch(session, survey, team, candidates)
            by_rules, _ = await gather_parts([prove_calls(session, survey, candidates), search.write_candidates()])
            proofs, agents = await search.prove_against(by_rules or []), search.finish()

    # Bundle.
    if session.reused:
        session.progress.say(f"{session.reused} results came from the journal; a new --work-dir measures afresh")
    bundle = proven_bundle(session, proofs, build_record(survey, candidates, proofs, agents, reuse))
    bundle = await session.progress.step("workload", with_workload_gates(session, bundle))
    _require_speedup(bundle, proofs, options.require_speedup)
    covers = [f"Covers {line}" for line in coverage(bundle.stitch.calls)] if trace.workload else []
    for line in (*covers, *cache_notes(survey)):
        session.progress.say(line)
    return await session.progress.step("precompiling", precompile(session, bundle)) if options.precompile else bundle


def _require_speedup(bundle: Bundle, proofs: Sequence[Proof], required: float | None) -> None:
    reached = {f"Example call {call}": proof.speedup for call, proof in enumerate(proofs)}
    if bundle.stitch.workload and (whole := bundle.evidence[0].gates[-1].timing):
        reached = {"The workload": whole.speedup}
    for subject, speedup in reached.items():
        if required and speedup < required:
            raise SpeedupNotReached(
                f"{subject} reached {speedup:.2f}x, and {required}x is required, so no bundle was written. "
                "Lower --require-speedup, or see what is left to gain with `kopt explain`."
            )
