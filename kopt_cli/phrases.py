"""The words for calls, machines and gate results, which the terminal, the page and the Markdown share."""

from collections import Counter
from collections.abc import Sequence

from kopt.bundle.calls import describe_bounds
from kopt.bundle.schema import CoveredCall, Environment, GateResult, LlmUse, Timing
from kopt.bundle.sizes import describe
from kopt_cli.formatting import mebibytes, median, plural, settings


def call_in_words(call: CoveredCall, most: int | None = None) -> str:
    shown, outer = [], [argument for argument in call.arguments if not argument.inner]
    for argument in outer[:most]:
        tensor, path = argument.tensor, argument.path
        value = (
            f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]" if tensor else str(argument.size or argument.value)
        )
        if tensor and most is None:
            value += f" stride [{', '.join(map(str, tensor.stride))}]"
        shown.append(value if path.isdigit() else f"{path}={value}")
    shown += ["..."] * (len(outer) > len(shown))
    bounds = f", {describe_bounds(call.bounds)}" if call.bounds else ""
    if call.least:
        bounds += f"; the baseline serves {small_sizes(call)}"
    return f"{call.entry}({', '.join(shown)}){bounds}"


def small_sizes(call: CoveredCall) -> str:
    return f"{' x '.join(bound.name for bound in call.bounds)} < {call.least}"


def llm_use(used: LlmUse | None) -> list[str]:
    if used is None:
        return []
    tokens = f"{used.prompt_tokens:,} prompt tokens (the largest prompt had {used.largest_prompt_tokens:,})"
    return [f"{plural(used.calls, 'call')} to {used.model}: {tokens}, {used.completion_tokens:,} in replies."]


def machine(environment: Environment) -> str:
    return f"{environment.name} ({environment.arch}), torch {environment.torch}, Triton {environment.triton}"


def conditions(environment: Environment) -> str:
    """The machine, and the mode that was proved on it."""
    return f"{machine(environment)}, {'frozen' if environment.frozen else 'live'} weights"


def precision(environment: Environment) -> str:
    return f"precision: {settings(environment.precision) or 'no flags'}"


def tally(gates: Sequence[GateResult]) -> str:
    """Such as `7 passed, 1 skipped`."""
    return ", ".join(f"{count} {status}" for status, count in sorted(Counter(gate.status for gate in gates).items()))


def speedup(timing: Timing) -> str:
    return f"{timing.speedup:.2f}x (95% interval {timing.low:.2f} to {timing.high:.2f})"


def caveats(gates: Sequence[GateResult], tolerance: float | None, replaces: bool = True) -> list[str]:
    """Every way in which this evidence proves less than a default build's. A kept baseline claims no speed."""
    found = _unmeasured(gates) if replaces else []
    if tolerance is not None:
        found.append(f"Accuracy was judged by the looser rule, with tolerance {tolerance:g}.")
    for gate in gates:
        if gate.blind:
            found.append(f"{gate_name(gate)} is blind: zeros, or another input's answer, would have passed too.")
        if gate.sliced:
            found.append(f"{gate_name(gate)} is sliced: float64 covered only slices of the inputs.")
    return found


def _unmeasured(gates: Sequence[GateResult]) -> list[str]:
    if any(gate.status == "failed" for gate in gates):
        return []
    kept = {gate.call for gate in gates if (gate.gate, gate.status) == ("model", "skipped")}
    speed = [gate for gate in gates if gate.gate == "speed" and gate.call not in kept]
    skipped = [gate for gate in speed if gate.status == "skipped"]
    if skipped == speed:
        return ["The speed gate was skipped: nothing here shows that the model is faster."]
    return [f"{gate_name(gate)} was skipped." for gate in skipped]


def subject_of(gate: GateResult) -> str:
    whole = "the workload" if gate.gate in ("model", "speed") else "-"
    subject = gate.replacement or (whole if gate.call is None else f"call {gate.call}")
    return f"{subject} at {describe(gate.sizes)}" if gate.sizes else subject


def gate_name(gate: GateResult) -> str:
    subject = subject_of(gate)
    return f"The {gate.gate} gate" + ("" if subject == "-" else f" of {subject}")


def gate_summary(gate: GateResult) -> str:
    parts = []
    if gate.draws:
        ratios = {
            "rho": [draw.rho for draw in gate.draws],
            "by group": [draw.group_rho for draw in gate.draws],
            "RMS": [draw.rms_ratio for draw in gate.draws],
        }
        known = {name: [x for x in values if x is not None] for name, values in ratios.items()}
        worst = ", ".join(f"{name} {max(values):.3g}" for name, values in known.items() if values)
        parts.append(plural(len(gate.draws), "draw") + (f", worst {worst}" if worst else ""))
    if timing := gate.timing:
        parts.append(f"{speedup(timing)}, {median(timing.baseline_ms)} -> {median(timing.kopt_ms)}")
        if timing.baseline_peak_bytes is not None and timing.kopt_peak_bytes is not None:
            parts.append(f"peak {mebibytes(timing.baseline_peak_bytes)} -> {mebibytes(timing.kopt_peak_bytes)}")
        if timing.prepared_bytes:
            parts.append(f"prepared weights {mebibytes(timing.prepared_bytes)}")
    if gate.detail and gate.status != "failed":
        parts.append(gate.detail)
    return "; ".join(parts)
