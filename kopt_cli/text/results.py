"""The results of `verify`, `check`, `explain` and `doctor` as text."""

from collections import defaultdict
from collections.abc import Sequence

from kopt.bundle.schema import GateResult, Launch
from kopt.pipeline.doctor import Diagnosis
from kopt.pipeline.results import CheckResult, Explanation, Verification
from kopt_cli import phrases
from kopt_cli.formatting import milliseconds, ops, settings
from kopt_cli.text.gates import evidence_lines, gate_table, warnings
from kopt_cli.text.layout import indented, section, table


def verified(result: Verification) -> list[str]:
    gates = result.evidence.gates
    title = f"Gates on {phrases.conditions(result.evidence.environment)}"
    lines = evidence_lines(result.evidence, replaces=any(gate.replacement for gate in gates))
    return [title, *indented(lines), "", _verdict(result.passed, gates)]


def checked(result: CheckResult, tolerance: float | None) -> list[str]:
    title = f"Gates for region {result.region} on {phrases.conditions(result.environment)}"
    lines = [f"config: {settings(result.config)}"] if result.config else []
    lines += [*gate_table(result.gates), *warnings(result.gates, tolerance)]
    return [title, *indented(lines), "", _verdict(result.passed, result.gates)]


def _verdict(passed: bool, gates: Sequence[GateResult]) -> str:
    failed = dict.fromkeys(f"the {gate.gate} gate" for gate in gates if gate.status == "failed")
    return "Passed." if passed else f"Failed: {', '.join(failed)}." if failed else "Failed."


def explained(result: Explanation) -> list[str]:
    lines = [f"{result.model} on {phrases.conditions(result.environment)}"]
    for graph in result.graphs:
        total = milliseconds(sum(launch.ms for launch in graph.launches))
        title = f"Launches of call {graph.call}, graph {graph.fingerprint[:8]}: {len(graph.launches)}, taking {total}"
        lines += section(title, _launches(graph.launches))
    rows = []
    for region in result.regions:
        plan = "; ".join(filter(None, (", ".join(region.rules), region.note))) or "nothing"
        rows.append((region.id, ops(region.ops), region.count, *map(milliseconds, (region.ms, region.floor_ms)), plan))
    header = ("region", "ops", "sites", "time", "floor", "a build would try")
    return lines + section("Regions, by time above their floor", table(header, rows) or ["none"])


def diagnosed(result: Diagnosis) -> list[str]:
    rows = [(finding.name, finding.status, finding.detail) for finding in result.findings]
    verdict = "This machine can build." if result.usable else "This machine cannot build until its problems are fixed."
    return [*table(("check", "result", ""), rows), "", verdict]


def _launches(launches: Sequence[Launch]) -> list[str]:
    """In order of first use, with repeats of a kernel folded."""
    times = defaultdict(list)
    for launch in launches:
        times[launch.name, launch.kind, launch.ops].append(launch.ms)
    rows = [(name, kind, len(ms), milliseconds(sum(ms)), ops(names)) for (name, kind, names), ms in times.items()]
    return table(("launch", "kind", "count", "time", "ops"), rows)
