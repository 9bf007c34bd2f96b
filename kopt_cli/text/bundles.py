"""A bundle as text: a build's closing table, and `kopt inspect`."""

import statistics
from collections import defaultdict
from typing import Any

from kopt.bundle.compat import replays
from kopt.bundle.coverage import call_name, coverage
from kopt.bundle.schema import Evidence, Placement, Stitch
from kopt.bundle.sizes import describe
from kopt.pipeline.results import Inspection
from kopt_cli import blocks, phrases
from kopt_cli.formatting import mebibytes, median, milliseconds, ops, plural, settings
from kopt_cli.text.gates import evidence_lines, warnings
from kopt_cli.text.layout import indented, section, table


def built(bundle: Inspection) -> list[str]:
    lines = _outcome(bundle)
    for each in bundle.evidence:
        title = f"Speed against torch.compile on {phrases.conditions(each.environment)}"
        lines += section(title, _speed(bundle, each))
        if found := warnings(each.gates, each.tolerance, bool(bundle.stitch.replacements)):
            lines += ["", *found]
    return [*lines, *_precompiled(bundle), "", f"Wrote {bundle.path} (sha256 {bundle.sha256})"]


def signed(bundle: Inspection) -> list[str]:
    return [f"Signed {bundle.path} with the key {bundle.signed_by} (sha256 {bundle.sha256})"]


def inspected(bundle: Inspection) -> list[str]:
    stitch = bundle.stitch
    claim = [f"Names the signer {bundle.signed_by}, which inspect does not check"] if bundle.signed_by else []
    lines = [f"{bundle.path}: format {bundle.format}, sha256 {bundle.sha256}", *claim, *_outcome(bundle)]
    lines += section("Covered calls", [f"{i}: {phrases.call_in_words(call)}" for i, call in enumerate(stitch.calls)])
    lines += section("Stitch map", _stitch_map(stitch))
    lines += _precompiled(bundle)
    for each in bundle.evidence:
        title = f"Evidence on {phrases.conditions(each.environment)}"
        lines += section(title, evidence_lines(each, bool(stitch.replacements)))
    return lines if bundle.evidence else [*lines, "", "Warning: The bundle holds no evidence."]


def _outcome(bundle: Inspection) -> list[str]:
    stitch, decisions = bundle.stitch, bundle.build.decisions
    count = len(stitch.replacements)
    own = stitch.workload or any(replays(stitch.compile, each.environment) for each in bundle.evidence)
    none = "no replacements, so it " + ("runs torch.compile's code" if own else "loads as plain torch.compile")
    verdict = plural(count, "replacement") if count else none
    summaries = {replacement.id: replacement.summary for replacement in stitch.replacements}
    replaced, kept = [], []
    for decision in decisions:
        times = (milliseconds(decision.ms), milliseconds(decision.floor_ms))
        row = (decision.region[:8], ops(decision.ops), decision.count, *times)
        if decision.replacement:
            why = "; ".join(dict.fromkeys(filter(None, (summaries.get(decision.replacement), decision.reason))))
            replaced.append((*row, decision.replacement, why))
        else:
            kept.append((*row, decision.reason))
    return [
        f"{stitch.model}: {verdict}",
        f"torch.compile arguments: {settings(stitch.compile) or 'the defaults'}",
        *section("Replaced", table((*blocks.HEADER, "by", "why"), replaced)),
        *section("Not replaced", table((*blocks.HEADER, "why"), kept)),
        *section("Notes", [*bundle.build.notes, *phrases.llm_use(bundle.build.llm)]),
        *section("Covers", coverage(stitch.calls) if stitch.workload else []),
    ]


def _precompiled(bundle: Inspection) -> list[str]:
    machines = [f"{phrases.machine(x.environment)}, Python {x.python}, kopt {x.kopt}" for x in bundle.precompiled]
    return section("Precompiled for", machines)


def _speed(bundle: Inspection, each: Evidence) -> list[str]:
    rows = []
    for i, call in enumerate(bundle.stitch.calls):
        timed = [(gate.sizes, gate.timing) for gate in each.gates if (gate.gate, gate.call) == ("speed", i)]
        for sizes, timing in timed or [({}, None)]:
            times = (median(timing.baseline_ms), median(timing.kopt_ms)) if timing else ("-", "-")
            figure = phrases.speedup(timing) if timing else "not measured"
            unreplaced = "the baseline's code, replayed" if timing else "baseline kept"
            note = "" if any(graph.placements for graph in call.graphs) else unreplaced
            if timing and timing.prepared_bytes:
                note = f"{mebibytes(timing.prepared_bytes)} of prepared weights"
            words = describe({bound.name: sizes[bound.name] for bound in call.bounds if bound.name in sizes})
            name = f"{call_name(call)} {words}".strip() if bundle.stitch.workload else words
            rows.append((f"{i}: {name or phrases.call_in_words(call, most=2)}", *times, figure, note))
        if call.least:
            rows.append((f"{i}: {phrases.small_sizes(call)}", "-", "-", "", "baseline kept"))
    for gate in each.gates:
        if gate.gate == "speed" and gate.call is None and (whole := gate.timing):
            times = median(whole.baseline_ms), median(whole.kopt_ms)
            rows.append(("the whole workload", *times, phrases.speedup(whole), gate.detail))
    return table(("call", "baseline", "kopt", "speedup", ""), rows)


def _stitch_map(stitch: Stitch) -> list[str]:
    # Equal layers displace launches of the same kinds and ops, though Inductor may number their names apart.
    sites: dict[str, dict[tuple[int, str, object], list[Placement]]] = defaultdict(lambda: defaultdict(list))
    for i, call in enumerate(stitch.calls):
        for graph in call.graphs:
            for placement in graph.placements:
                kinds = tuple((launch.kind, launch.ops) for launch in placement.displaces)
                sites[placement.replacement][i, graph.fingerprint, kinds].append(placement)
    lines = []
    for replacement in stitch.replacements:
        lines.append(f"{replacement.id} ({replacement.origin}), region {replacement.region[:8]}: {replacement.summary}")
        chosen: dict[str, dict[str, Any]] = {"config": replacement.config, "autotune": replacement.autotune}
        lines += indented(f"{name}: {settings(values)}" for name, values in chosen.items() if values)
        for (i, graph_id, _), equal in sites[replacement.id].items():
            title = f"call {i}, graph {graph_id[:8]}, {plural(len(equal), 'site')}"
            launches = _displaced(equal)
            verb = "each displaces" if len(equal) > 1 else "displaces"
            lines += indented([f"{title}; {verb}{':' if launches else ' no launch'}", *indented(launches)])
    return lines


def _displaced(equal: list[Placement]) -> list[str]:
    rows = []
    for launches in zip(*(placement.displaces for placement in equal), strict=True):
        first, others = launches[0], len({launch.name for launch in launches}) - 1
        name = first.name + (f" (and {others} like it)" if others else "")
        rows.append((name, first.kind, milliseconds(statistics.median(x.ms for x in launches)), ops(first.ops)))
    return table(("launch", "kind", "time", "ops"), rows)
