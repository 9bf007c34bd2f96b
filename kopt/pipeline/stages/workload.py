"""The end of gates 3 and 4, for a workload. The verdicts are made in `device/workload_gates.py`."""

from msgspec import structs

from kopt.bundle.schema import BuildRecord, Bundle, GateResult
from kopt.errors import IncompatibleBundle
from kopt.gates.errors import shorten
from kopt.gates.speed_verdict import summary
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.stitching import evidence
from kopt.workers.job import JobFailed


async def gate_workload(session: Session, bundle: Bundle) -> list[GateResult]:
    """None for example calls. No journal holds these, since it cannot tell whether the workload has changed."""
    if not session.trace.workload:
        return []
    session.progress.say("Running the workload on the loaded model")
    staged = structs.replace(bundle, evidence=(evidence(session, ()),), build=BuildRecord(), precompiled={})
    try:
        gates = await session.on_model(jobs.GateWorkload(session.model, staged, session.options.speed_gate))
    except JobFailed as failed:
        return [GateResult("model", "failed", shorten(str(failed)), cause=failed.cause)]
    if timing := gates[-1].timing:
        session.progress.say(f"The workload: {summary(timing)}. {gates[-1].detail}")
    return list(gates)


async def with_workload_gates(session: Session, bundle: Bundle) -> Bundle:
    """For a build, which writes no bundle that fails its own workload."""
    gates = await gate_workload(session, bundle)
    if gates and gates[0].status == "failed":
        raise IncompatibleBundle(
            f"The bundle does not serve its workload, so none was written. {gates[0].detail}\n"
            "A workload must make the same calls each time that it runs, and must not add or swap modules between them."
        )
    (found,) = bundle.evidence
    return structs.replace(bundle, evidence=(structs.replace(found, gates=(*found.gates, *gates)),))
