"""Adding this machine's compiled code to a bundle, once that code has passed gate 3 itself."""

from msgspec import structs

from kopt.bundle.container import MAX_BYTES, MAX_JSON_BYTES
from kopt.bundle.precompiled import with_part
from kopt.bundle.schema import Bundle
from kopt.errors import KoptError
from kopt.gates.errors import explain_error
from kopt.pipeline.device.jobs import Precompile
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_3_model import gate_model
from kopt.pipeline.stages.stitching import baseline_calls, evidence, match_calls, stage_call

_ROOM = MAX_BYTES - MAX_JSON_BYTES


async def precompile(session: Session, bundle: Bundle) -> Bundle:
    """If that fails, the bundle as it was: it works without, and the search that made it is not lost."""
    session.progress.say("Precompiling")
    here = structs.replace(bundle, evidence=(evidence(session, ()),), precompiled={})
    try:
        made = await session.on_model(Precompile(session.model, here))
    except Exception as error:  # noqa: BLE001 - a live model's job raises whatever torch does
        return _without(session, bundle, str(error) if isinstance(error, KoptError) else explain_error(error))
    for reason in made.left_out:
        session.progress.warn(reason)
    if not made.code:
        return _without(session, bundle, "No graph could be saved.")
    result = with_part(bundle, made.machine, made.code)
    if (size := sum(map(len, result.precompiled.values()))) > _ROOM:
        return _without(session, bundle, f"It takes {size:,} bytes of {_ROOM:,}. Build for fewer example inputs.")
    for index, call in (baseline_calls(bundle, session) | match_calls(bundle, session)).items():
        session.progress.say(f"Call {call}: checking the precompiled model")
        staged = with_part(stage_call(session, bundle, bundle.stitch.calls[index]), made.machine, made.code)
        if (last := (await gate_model(session, call, staged))[-1]).status == "failed":
            return _without(session, bundle, f"It failed the model gate on call {call}: {last.detail}")
    return result


def _without(session: Session, bundle: Bundle, why: str) -> Bundle:
    session.progress.warn(f"No precompiled code was added, so loading will compile from source. {why}")
    return bundle
