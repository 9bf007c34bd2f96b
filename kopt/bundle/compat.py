"""Whether a bundle's evidence covers a machine, and whether its calls are replayed there."""

from collections.abc import Mapping, Sequence
from typing import Any

from kopt.bundle.schema import Environment, Evidence


def mismatch(evidence: Sequence[Evidence], here: Environment) -> str | None:
    """None if some evidence with no failed gate covers `here`; else how the nearest differs, as a clause."""
    if not evidence:
        return "the bundle holds no evidence"
    nearest = min((reasons_against(each, here) for each in evidence), key=lambda found: (_distance(found), len(found)))
    return "; ".join(nearest.values()) or None


def reasons_against(evidence: Evidence, here: Environment) -> dict[str, str]:
    there = evidence.environment
    pairs = {
        "the device": (here.device, there.device),
        "the architecture": (here.arch, there.arch),
        "torch": (minor(here.torch), minor(there.torch)),
        "Triton": (minor(here.triton), minor(there.triton)),
    }
    # Each device has flags of its own, so between two devices they would all differ.
    if here.device == there.device:
        for flag in sorted(here.precision.keys() | there.precision.keys()):
            pairs[f"the flag {flag}"] = (here.precision.get(flag, "unset"), there.precision.get(flag, "unset"))
    reasons = {what: f"{what} is {a} here and {b} in the evidence" for what, (a, b) in pairs.items() if a != b}
    if failed := next((gate for gate in evidence.gates if gate.status == "failed"), None):
        reasons["a gate"] = f"the {failed.gate} gate failed on {there.name}"
    return reasons


def _distance(reasons: dict[str, str]) -> tuple[bool, bool]:
    return "the device" in reasons, "the architecture" in reasons


def uses_cuda_graphs(arguments: Mapping[str, Any]) -> bool:
    """For these arguments of torch.compile."""
    by_mode = arguments.get("mode") in ("reduce-overhead", "max-autotune")
    return by_mode or bool((arguments.get("options") or {}).get("triton.cudagraphs"))


def replays(arguments: Mapping[str, Any], environment: Environment, steps: bool = False) -> bool:
    """A call is then kopt's work, and faces gates 3 and 4, even where nothing in it is replaced.

    With live weights, that holds only for the `steps` that a workload makes on a cache.
    """
    return (environment.frozen or steps) and environment.device == "cuda" and uses_cuda_graphs(arguments)


def kind(environment: Environment) -> str:
    """The device, as far as workers and precompiled code must agree on it. A MIG slice has fewer multiprocessors."""
    count = f", {environment.multiprocessors} multiprocessors" if environment.multiprocessors else ""
    return f"{environment.name} ({environment.arch}{count})"


def minor(version: str) -> str:
    """`2.11` for `2.11.0+cu128`."""
    return ".".join(version.split("+")[0].split(".")[:2])
