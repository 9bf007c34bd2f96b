"""Gate results as text."""

import statistics
from collections.abc import Sequence

from kopt.bundle.schema import Environment, Evidence, GateResult, Timing
from kopt.bundle.sizes import describe
from kopt_cli.text.formatting import counted, indented, mebibytes, milliseconds, settings, table


def machine(environment: Environment) -> str:
    return f"{environment.name} ({environment.arch}), torch {environment.torch}, Triton {environment.triton}"


def conditions(environment: Environment) -> str:
    """The machine, and the mode that was proved on it."""
    return f"{machine(environment)}, {'frozen' if environment.frozen else 'live'} weights"


def speedup(timing: Timing) -> str:
    return f"{timing.speedup:.2f}x (95% interval {timing.low:.2f} to {timing.high:.2f})"


def median(samples: Sequence[float]) -> str:
    return milliseconds(statistics.median(samples)) if samples else "-"


def in_full(evidence: Evidence, replaces: bool = True) -> list[str]:
    settled = f"seed {evidence.seed}; precision: {settings(evidence.environment.precision) or 'no flags'}"
    return [settled, *gate_table(evidence.gates), *caveats(evidence.gates, evidence.tolerance, replaces)]


def gate_table(gates: Sequence[GateResult]) -> list[str]:
    """A failure's detail may run to many lines, so it follows the table."""
    rows = [(gate.gate, subject_of(gate), gate.status, gate_summary(gate)) for gate in gates]
    lines = table(("gate", "of", "result", ""), rows)
    for gate in gates:
        if gate.status == "failed" and gate.detail:
            lines += ["", f"{_name(gate)} failed:", *indented(gate.detail.split("\n"))]
    return lines


def caveats(gates: Sequence[GateResult], tolerance: float | None, replaces: bool = True) -> list[str]:
    """Every way in which this evidence proves less than a default build's. A kept baseline claims no speed."""
    found = _unmeasured(gates) if replaces else []
    if tolerance is not None:
        found.append(f"Accuracy was judged by the looser rule, with tolerance {tolerance:g}.")
    for gate in gates:
        if gate.blind:
            found.append(f"{_name(gate)} is blind: zeros, or another input's answer, would have passed too.")
        if gate.sliced:
            found.append(f"{_name(gate)} is sliced: float64 covered only slices of the inputs.")
    return [f"Warning: {text}" for text in found]


def _unmeasured(gates: Sequence[GateResult]) -> list[str]:
    if any(gate.status == "failed" for gate in gates):
        return []
    speed = [gate for gate in gates if gate.gate == "speed"]
    skipped = [gate for gate in speed if gate.status == "skipped"]
    if skipped == speed:
        return ["The speed gate was skipped: nothing here shows that the model is faster."]
    return [f"{_name(gate)} was skipped." for gate in skipped]


def subject_of(gate: GateResult) -> str:
    subject = gate.replacement or ("-" if gate.call is None else f"call {gate.call}")
    return f"{subject} at {describe(gate.sizes)}" if gate.sizes else subject


def _name(gate: GateResult) -> str:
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
        parts.append(counted(len(gate.draws), "draw") + (f", worst {worst}" if worst else ""))
    if timing := gate.timing:
        parts.append(f"{speedup(timing)}, {median(timing.baseline_ms)} -> {median(timing.kopt_ms)}")
        if timing.baseline_peak_bytes is not None and timing.kopt_peak_bytes is not None:
            parts.append(f"peak {mebibytes(timing.baseline_peak_bytes)} -> {mebibytes(timing.kopt_peak_bytes)}")
        if timing.prepared_bytes:
            parts.append(f"prepared weights {mebibytes(timing.prepared_bytes)}")
    if gate.detail and gate.status != "failed":
        parts.append(gate.detail)
    return "; ".join(parts)
