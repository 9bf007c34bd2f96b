"""Running a bundle's gates again, on this machine and these weights. No journal is read."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from msgspec import structs

from kopt.bundle.reader import read_bundle
from kopt.bundle.schema import Bundle, Evidence, GateResult
from kopt.bundle.signing import Key
from kopt.bundle.sizes import Sizes
from kopt.bundle.stamp import Stamp, stamp_for
from kopt.capture.schema import Range
from kopt.config import configure
from kopt.errors import TRANSIENT, IncompatibleBundle, UsageError
from kopt.gates.speed_verdict import judge_no_loss
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Site, extract
from kopt.options import Options
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.results import Verification
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.gate_1_2_region import gate_range, gate_region
from kopt.pipeline.stages.gate_3_model import gate_model
from kopt.pipeline.stages.gate_4_speed import size_products, time_and_report
from kopt.pipeline.stages.precompile import precompile
from kopt.pipeline.stages.stitching import baseline_calls, evidence, match_calls, stage_call, trial_evidence
from kopt.pipeline.stages.workload import gate_workload
from kopt.spec import Spec, SpecRef
from kopt.workers.concurrency import gather_parts

_OPTIONS = ("seed", "work_dir", "workers", "job_timeout", "quiet", "precompile")


def verify(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str],
    *,
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
    draw: Callable[[], Any] | None = None,
    accuracy_only: bool = False,
    stamp_to: str | os.PathLike[str] | None = None,
    key: Key | None = None,
    drop_signature: bool = False,
    **options: Any,
) -> Verification:
    """All gates again. If they pass, `stamp_to` gets a copy of the bundle with the new evidence added."""
    if refused := sorted(options.keys() - set(_OPTIONS)):
        raise UsageError(
            f"verify has no option {refused[0]!r}; the bundle's own are used. Known: {', '.join(_OPTIONS)}."
        )
    stamp = stamp_for(stamp_to, key, drop_signature)
    spec = Spec(model, inputs, context, draw)
    configurable = [name for name in _OPTIONS if stamp or name != "precompile"]
    return verify_bundle(spec, os.fspath(path), configure(options, configurable), accuracy_only, stamp)


def verify_bundle(
    spec: Spec | SpecRef, path: str, options: Options, accuracy_only: bool, stamp: Stamp | None
) -> Verification:
    if options.precompile and not stamp:
        raise UsageError("--precompile puts code in the stamped copy. Add --stamp -o NEW (stamp_to=), or leave it out.")
    bundle = (stamp.open(path) if stamp else read_bundle(path)).bundle
    tolerance = bundle.evidence[0].tolerance if bundle.evidence else None
    own = {"compile": bundle.stitch.compile, "tolerance": tolerance, "frozen": bundle.frozen}
    options = structs.replace(options, **own, speed_gate=not accuracy_only)
    graphs = tuple(graph.fingerprint for call in bundle.stitch.calls for graph in call.graphs)

    async def work(session: Session) -> tuple[Verification, Bundle]:
        found = await _verify(bundle, session)
        passed = all(gate.status != "failed" for gate in found.gates)
        renews = passed and options.precompile
        return Verification(passed, found), await precompile(session, bundle) if renews else bundle

    result, copy = run_session(spec, options, work, ranges=_ranges(bundle), graphs=graphs)
    if result.passed and stamp:
        stamp.write(copy, result.evidence)
    return result


def _ranges(bundle: Bundle) -> tuple[Range, ...]:
    """Each once, with the sizes at which all its graphs were gated."""
    sizes: dict[tuple[Any, ...], list[Sizes]] = {}
    for call in bundle.stitch.calls:
        sizes.setdefault((call.arguments, call.bounds, call.entry), []).extend(
            call.example.sizes if call.example else ()
        )
    return tuple(Range(arguments, bounds, entry, tuple(x)) for (arguments, bounds, entry), x in sizes.items())


async def _verify(bundle: Bundle, session: Session) -> Evidence:
    matches = match_calls(bundle, session)
    regions = _regions(bundle, session, matches)
    matches = {i: call for i, call in baseline_calls(bundle, session).items() if session.replays(call)} | matches
    session.progress.say(f"Checking {len(regions)} replacements on their regions")
    replacements = [one for one in bundle.stitch.replacements if one.id in regions]
    started = await session.start_early(
        gate_region(session, regions[one.id], bundle.sources[one.id], (one.config, one.autotune))
        for one in replacements
    )
    session.compile_ahead(matches.values())
    trials = await gather_parts(started)
    gates = [gate for one, trial in zip(replacements, trials, strict=True) for gate in trial_evidence(one.id, trial)]
    staged = {index: stage_call(session, bundle, bundle.stitch.calls[index]) for index in matches}
    for index, call in matches.items():
        found = await gate_range(session, call, staged[index], verifying=True)
        gates += [structs.replace(gate, call=index) for gate in found]
    # A replacement that failed in a worker may crash whatever runs it, so the model never does.
    blocked = "A replacement failed an earlier gate." if any(gate.status == "failed" for gate in gates) else None
    for index in range(len(bundle.stitch.calls)):
        if skip := blocked or (None if index in matches else "The baseline is kept, so there is nothing to check."):
            found = [GateResult("model", "skipped", skip), GateResult("speed", "skipped", skip)]
        else:
            found = await _model_gates(session, matches[index], staged[index])
        gates += [structs.replace(gate, call=index) for gate in found]
    gates = [_with_remedy(gate) for gate in gates]
    return evidence(session, gates if blocked else [*gates, *await gate_workload(session, bundle)])


def _with_remedy(gate: GateResult) -> GateResult:
    """A build keeps only what passes today's gates, which may be stricter than those that this bundle passed."""
    if gate.status != "failed" or gate.gate == "speed" or gate.cause in TRANSIENT:
        return gate
    return structs.replace(gate, detail=f"{gate.detail}\nDo not serve this bundle. Rebuild it with `kopt build`.")


async def _model_gates(session: Session, call: int, staged: Bundle) -> list[GateResult]:
    session.progress.say(f"Call {call}: checking the whole model")
    gates = await gate_model(session, call, staged)
    if gates[-1].status == "failed" or not session.options.speed_gate:
        why = "The model gate failed." if session.options.speed_gate else "Only accuracy was asked for."
        return [*gates, GateResult("speed", "skipped", why)]
    for sample, product in enumerate(size_products(session, call)):
        if product >= staged.stitch.calls[0].least:
            gates.append(judge_no_loss(await time_and_report(session, call, staged, sample)))
    return gates


def _regions(bundle: Bundle, session: Session, matches: dict[int, int]) -> dict[str, Region]:
    """Each replacement's region, cut from the model as it is now. In a range, it is cut anew at each sample."""
    claimed = {one.id: one.region for one in bundle.stitch.replacements}
    regions: dict[str, Region] = {}
    for index, call in matches.items():
        stitched = {graph.fingerprint: graph for graph in bundle.stitch.calls[index].graphs}
        for number, traced in enumerate(session.trace.calls[call].graphs):
            for placement in stitched[traced.fingerprint].placements:
                site = Site(placement.nodes, placement.inputs, placement.outputs)
                try:
                    content = extract(traced.graph, site)
                except (LookupError, ValueError):
                    content = None
                ranged = bundle.stitch.calls[index].bounds
                if content is None or not (ranged or fingerprint(content) == claimed[placement.replacement]):
                    raise IncompatibleBundle(
                        f"The stitch map puts {placement.replacement} where its region is not. Build the bundle again."
                    )
                region = Region(claimed[placement.replacement], content, [ModelSite.of(call, number, site)])
                if not ranged:
                    regions.setdefault(placement.replacement, region)
    return regions
