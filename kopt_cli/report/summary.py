"""What a bundle's evidence shows, in short. The page, the Markdown and `kopt report --json` all start from it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from kopt.bundle.compat import replays
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Bundle, CoveredCall, Evidence, GateResult, Placement, Replacement, Timing
from kopt.bundle.sizes import describe
from kopt_cli import phrases

Verdict = Literal["faster", "baseline", "untimed", "unproven", "failed"]


class Speed(Struct, frozen=True):
    """Gate 4 on one call, in the evidence with the index `evidence`. Times are medians, and None if not measured."""

    evidence: int
    call: int
    inputs: str
    note: str = ""
    baseline_ms: float | None = None
    kopt_ms: float | None = None
    speedup: float | None = None
    low: float | None = None
    high: float | None = None


class Report(Struct, frozen=True):
    """`headline` speaks of the machine that built the bundle, unless a gate failed on another."""

    path: str
    sha256: str
    model: str
    verdict: Verdict
    headline: str
    machines: tuple[str, ...]
    speeds: tuple[Speed, ...]
    warnings: tuple[str, ...]
    markdown: str | None = None
    written: str | None = None


class Replaced(Struct, frozen=True):
    """A replacement with its region's ops, its sites in all calls, and its timing on that region alone."""

    replacement: Replacement
    ops: tuple[str, ...]
    sites: list[Placement]
    alone: Timing | None


def summarise(opened: BundleFile) -> Report:
    bundle = opened.bundle
    machines = tuple(phrases.conditions(each.environment) for each in bundle.evidence)
    speeds = tuple(speed for index in range(len(machines)) for speed in _speeds(bundle, index))
    warnings = []
    for name, each in zip(machines, bundle.evidence, strict=True):
        place = f"On {name}: " if len(machines) > 1 else ""
        caveats = phrases.caveats(_of_replacements(bundle, each), each.tolerance, bool(bundle.stitch.replacements))
        warnings += [place + caveat for caveat in caveats]
    verdict, headline = _verdict(bundle)
    return Report(opened.path, opened.sha256, bundle.stitch.model, verdict, headline, machines, speeds, tuple(warnings))


def region_timings(bundle: Bundle) -> dict[str, Timing]:
    """Each replacement against Inductor's code for its region alone, on the machine that built the bundle."""
    gates = (gate for each in bundle.evidence[:1] for gate in each.gates if gate.gate == "region" and not gate.sizes)
    return {gate.replacement: gate.timing for gate in gates if gate.replacement and gate.timing}


def replacements(bundle: Bundle) -> list[Replaced]:
    """In the order of the build's decisions."""
    timings, ops = region_timings(bundle), {one.region: one.ops for one in bundle.build.decisions}
    sites = defaultdict[str, list[Placement]](list)
    for placement in (x for call in bundle.stitch.calls for graph in call.graphs for x in graph.placements):
        sites[placement.replacement].append(placement)
    order = {region: i for i, region in enumerate(ops)}
    ordered = sorted(bundle.stitch.replacements, key=lambda one: order.get(one.region, len(order)))
    return [Replaced(one, ops.get(one.region, ()), sites[one.id], timings.get(one.id)) for one in ordered]


def prepared_bytes(gates: Sequence[GateResult]) -> int:
    return max((gate.timing.prepared_bytes for gate in gates if gate.gate == "speed" and gate.timing), default=0)


def median_ms(samples: tuple[float, ...]) -> float | None:
    return statistics.median(samples) if samples else None


def _is_stitched(call: CoveredCall) -> bool:
    return any(graph.placements for graph in call.graphs)


def _of_replacements(bundle: Bundle, each: Evidence) -> list[GateResult]:
    """A call that keeps the baseline claims nothing, so its skipped gates need no warning."""
    return [gate for gate in each.gates if gate.call is None or _is_stitched(bundle.stitch.calls[gate.call])]


def _verdict(bundle: Bundle) -> tuple[Verdict, str]:
    """Its words hold none of the bundle's text."""
    if failed := next((gate for each in bundle.evidence for gate in each.gates if gate.status == "failed"), None):
        return "failed", f"The {failed.gate} gate failed"
    calls = bundle.stitch.calls
    stitched = {i for i, call in enumerate(calls) if _is_stitched(call)}
    passed = [gate for each in bundle.evidence[:1] for gate in each.gates if gate.status == "passed"]
    if any(replays(bundle.stitch.compile, each.environment, bundle.stitch.workload) for each in bundle.evidence[:1]):
        stitched |= {gate.call for gate in passed if gate.gate == "model" and gate.call is not None}
    if not stitched:
        return "baseline", "Baseline kept: this bundle loads as plain torch.compile"
    if stitched - {gate.call for gate in passed if gate.gate == "model"}:
        return "unproven", "Unproven: the bundle holds no evidence that the model is accurate"
    timed = [(g.call, g.timing) for g in passed if g.gate == "speed" and g.timing and g.call in stitched]
    if stitched - {call for call, _ in timed}:
        return "untimed", "Accurate, but not shown to be faster"
    ratios = [timing.speedup for _, timing in timed]
    figure = " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios))))
    scope = f", on {len(stitched)} of {len(calls)} calls" if len(stitched) < len(calls) else ""
    scope += ", at the larger sizes" if any(calls[i].least for i in stitched) else ""
    return "faster" if min(ratios) > 1 else "untimed", f"{figure} the speed of torch.compile{scope}"


def _speeds(bundle: Bundle, index: int) -> list[Speed]:
    rows = []
    for i, call in enumerate(bundle.stitch.calls):
        gates = [gate for gate in bundle.evidence[index].gates if (gate.gate, gate.call) == ("speed", i)]
        timed = []
        for gate in sorted(gates, key=lambda gate: list(gate.sizes.values()), reverse=True):
            if timing := gate.timing:
                inputs, note = (
                    describe(gate.sizes) or phrases.call_in_words(call, 2),
                    "failed" * (gate.status == "failed"),
                )
                figures = (
                    median_ms(timing.baseline_ms),
                    median_ms(timing.kopt_ms),
                    timing.speedup,
                    timing.low,
                    timing.high,
                )
                timed.append(Speed(index, i, inputs, note, *figures))
        note = "not measured" if _is_stitched(call) else "baseline kept"
        rows += timed or [Speed(index, i, phrases.call_in_words(call, 2), note)]
        if call.least:
            rows.append(Speed(index, i, phrases.small_sizes(call), "baseline kept"))
    return rows
