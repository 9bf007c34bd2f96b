"""The results of `verify`, `check`, `explain` and `doctor` as text."""

from collections import defaultdict
from collections.abc import Sequence

from kopt.bundle.schema import GateResult, Launch
from kopt.pipeline.doctor import Diagnosis
from kopt.pipeline.results import CheckResult, Explanation, Verification
from kopt_cli import blocks, phrases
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
    plans = {x.id: (x.ops, "; ".join(filter(None, (", ".join(x.rules), x.note))) or "nothing") for x in result.regions}
    header = (*blocks.HEADER, "a build would try")
    listed = []
    for block, title in zip(result.blocks, blocks.titles(result.blocks), strict=True):
        listed += section(title, table(header, blocks.rows(block, plans)))
    if notes := blocks.legend(result.blocks):
        listed += ["", *notes]
    lines += section("Blocks, by time above their floor", listed or ["none"])
    in_blocks = {one.region[: blocks.ID_LENGTH] for block in result.blocks for one in block.regions}
    others = (x for x in result.regions if x.id not in in_blocks)
    rows = [(x.id, ops(x.ops), x.count, *map(milliseconds, (x.ms, x.floor_ms)), plans[x.id][1]) for x in others]
    lines += section("Other regions", table(header, rows))
    for graph in result.graphs:
        total = milliseconds(sum(launch.ms for launch in graph.launches))
        title = f"Launches of call {graph.call}, graph {graph.fingerprint[:8]}: {len(graph.launches)}, taking {total}"
        lines += section(title, _launches(graph.launches))
    return lines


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
