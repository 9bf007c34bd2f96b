"""Gate results as lines."""

from collections.abc import Sequence

from kopt.bundle.schema import Evidence, GateResult
from kopt_cli import phrases
from kopt_cli.text.layout import indented, table


def evidence_lines(evidence: Evidence, replaces: bool) -> list[str]:
    title = f"seed {evidence.seed}; {phrases.precision(evidence.environment)}"
    return [title, *gate_table(evidence.gates), *warnings(evidence.gates, evidence.tolerance, replaces)]


def gate_table(gates: Sequence[GateResult]) -> list[str]:
    """A failure's detail may run to many lines, so it follows the table."""
    rows = [(gate.gate, phrases.subject_of(gate), gate.status, phrases.gate_summary(gate)) for gate in gates]
    lines = table(("gate", "of", "result", ""), rows)
    for gate in gates:
        if gate.status == "failed" and gate.detail:
            lines += ["", f"{phrases.gate_name(gate)} failed:", *indented(gate.detail.split("\n"))]
    return lines


def warnings(gates: Sequence[GateResult], tolerance: float | None, replaces: bool = True) -> list[str]:
    return [f"Warning: {text}" for text in phrases.caveats(gates, tolerance, replaces)]
