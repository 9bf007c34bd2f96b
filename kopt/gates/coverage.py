"""Gate 3's verdict on a loaded model: it is accurate, and the bundle is what served it."""

from collections.abc import Collection

from msgspec import structs

from kopt.bundle.schema import GateResult
from kopt.gates.model import ModelGate
from kopt.runtime.load import bundle_server, status
from kopt.runtime.loaded import Loaded


def judge_loaded(gate: ModelGate, fast: Loaded, replacements: Collection[str]) -> GateResult:
    """`fast` has run the example call, and `replacements` are the ids that its bundle holds."""
    applied, wanted = set(status(fast).applied), set(replacements)
    if applied != wanted:
        return GateResult("model", "failed", f"The model never ran {', '.join(sorted(wanted - applied))}.")
    verdict = gate.judge(fast)
    # One more graph is a branch not taken, which falls back. With more, real traffic would seldom be covered.
    if verdict.status == "passed" and (others := len(bundle_server(fast).unknown_graphs)) > 1:
        detail = (
            f"Fresh inputs gave {others} graphs that the example does not, so a bundle would seldom apply. "
            "The model's graphs depend on values, as after .item() or a boolean mask."
        )
        return structs.replace(verdict, status="failed", detail=detail)
    return verdict
