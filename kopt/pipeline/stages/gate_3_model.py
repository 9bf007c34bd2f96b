"""Gate 3: the whole model is accurate with its replacements stitched in.

The job `GateModel` loads the staged bundle with the real `kopt.load`, in `device/model_gates.py`. The verdict is made
by `ModelGate.judge`, in `kopt.gates.model`.
"""

from kopt.bundle.schema import Bundle, GateResult
from kopt.pipeline.device import jobs
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.gate_1_2_region import naming_sizes


async def gate_model(session: Session, call: int, staged: Bundle) -> list[GateResult]:
    """At each sample of a range, up to the first failure. A call with fixed shapes is its own only sample."""
    gates = []
    for sample in range(len(session.trace.calls[call].samples) or 1):
        gates.append(naming_sizes(await session.gate("model", jobs.GateModel(session.model, call, staged, sample))))
        if gates[-1].status == "failed":
            break
    return gates
