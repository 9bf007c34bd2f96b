"""First guesses at what the rest of a build will take, from the time that the model took to compile."""

from kopt.pipeline.session.session import Session

_TRIAL_S = 15.0  # in one worker
# In compilations of one call's graphs.
_BLOCKS, _PROOF, _SAMPLE = 0.5, 1.0, 0.2


def expect_stages(session: Session, compile_s: float) -> None:
    """With agents there is no estimate, since their time is the endpoint's."""
    if session.options.llm_model:
        return
    progress, calls = session.progress, session.trace.calls
    call_s, samples = compile_s / len(calls), sum(len(call.samples) for call in calls) / len(calls)
    progress.expect("trials", 0, _TRIAL_S / session.pool.size)
    progress.expect("blocks", len(calls), _BLOCKS * call_s)
    progress.expect("proofs", len(calls), (_PROOF + _SAMPLE * samples) * call_s)
    progress.expect("workload", int(session.trace.workload), compile_s)
    progress.expect("precompiling", int(session.options.precompile), 2 * compile_s)
