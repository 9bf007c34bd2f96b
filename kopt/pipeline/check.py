"""The gates for one replacement that a person wrote."""

import functools
from pathlib import Path

from kopt.errors import UsageError
from kopt.options import Options
from kopt.pipeline.region import Region
from kopt.pipeline.results import CheckResult
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.gate_3_model import gate_model
from kopt.pipeline.stages.gate_4_speed import judge_speed, time_model
from kopt.pipeline.stages.selection import choose
from kopt.pipeline.stages.stitching import stitch
from kopt.pipeline.stages.survey import Survey, survey_model
from kopt.spec import Spec, SpecRef


def check(spec: Spec | SpecRef, candidate_path: str, region: str | None, options: Options) -> CheckResult:
    path = Path(candidate_path)
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UsageError(f"Cannot read the candidate {path}: {cause}. Give a Python file that defines `run`.") from None
    return run_session(spec, options, functools.partial(_check, source, path.stem, region))


async def _check(source: str, name: str, wanted: str | None, session: Session) -> CheckResult:
    survey = await survey_model(session)
    return await check_region(session, survey, _find(survey, wanted), source, name)


async def check_region(session: Session, survey: Survey, region: Region, source: str, name: str) -> CheckResult:
    candidate = await try_source(session, region, source, f"file:{name}", "from a file")
    gates = list(candidate.trial.gates)
    for call in dict.fromkeys(site.call for site in region.sites):
        if gates[-1].status == "failed":
            break
        staged = stitch(session, call, choose(survey, call, [candidate]))
        gates += await gate_model(session, call, staged)
        if gates[-1].status != "failed" and session.options.speed_gate:
            gates.append(await judge_speed(session, call, staged, await time_model(session, call, staged)))
    environment = session.trace.target.environment
    return CheckResult(gates[-1].status != "failed", region.id, candidate.trial.config, environment, tuple(gates))


def _find(survey: Survey, wanted: str | None) -> Region:
    whole = survey.whole_graph()
    found = [whole] if wanted is None else [r for r in survey.regions if r.fingerprint.startswith(wanted)]
    if len(found) == 1 and found[0]:
        return found[0]
    problem = f"{len(found)} regions have the id {wanted!r}" if wanted else "The model is not one region"
    known = ", ".join(region.label for region in survey.regions[:12]) or "none"
    raise UsageError(f"{problem}. Give --region one of the ids from `kopt explain`: {known}.")
