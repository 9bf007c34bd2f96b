"""Putting replacements into a bundle. A staged bundle holds one call, and is what gates 3 and 4 load and judge."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from kopt.bundle.calls import describe_call
from kopt.bundle.schema import (
    BuildRecord,
    Bundle,
    CoveredCall,
    Evidence,
    GateResult,
    Placement,
    Stitch,
    StitchedGraph,
)
from kopt.capture.schema import TracedCall
from kopt.errors import IncompatibleBundle
from kopt.gates.trial import Trial
from kopt.pipeline.session.session import Session
from kopt.pipeline.stages.selection import Choice


def stitch(session: Session, call: int, choices: Sequence[Choice]) -> Bundle:
    """The staged bundle with these choices at their sites."""
    return assemble(session, {call: choices})


def assemble(
    session: Session,
    chosen: Mapping[int, Sequence[Choice]],
    gates: Sequence[GateResult] = (),
    record: BuildRecord | None = None,
    least: Mapping[int, int] = {},
) -> Bundle:
    """A bundle for the calls in `chosen`, with the evidence of gates 1 and 2, and then `gates`."""
    candidates = {choice.candidate.id: choice.candidate for choices in chosen.values() for choice in choices}
    candidates = dict(sorted(candidates.items()))
    stitch_map = Stitch(
        session.trace.name,
        session.options.compile,
        tuple(_covered(session, call, choices, least.get(call, 0)) for call, choices in chosen.items()),
        tuple(candidate.replacement for candidate in candidates.values()),
        session.trace.workload,
    )
    own = [gate for name, candidate in candidates.items() for gate in trial_evidence(name, candidate.trial)]
    sources = {name: candidate.source for name, candidate in candidates.items()}
    return Bundle(stitch_map, sources, (evidence(session, (*own, *gates)),), record or BuildRecord())


def evidence(session: Session, gates: Sequence[GateResult]) -> Evidence:
    return Evidence(session.trace.target.environment, session.options.seed, tuple(gates), session.options.tolerance)


def trial_evidence(replacement: str, trial: Trial) -> list[GateResult]:
    return [
        structs.replace(gate, replacement=replacement, timing=trial.timing if gate.gate == "region" else None)
        for gate in trial.gates
    ]


def _covered(session: Session, call: int, choices: Sequence[Choice], least: int) -> CoveredCall:
    traced = session.trace.calls[call]
    graphs = []
    for index, graph in enumerate(traced.graphs):
        placements = [
            Placement(choice.candidate.id, site.nodes, site.inputs, site.outputs, site.launches)
            for choice in choices
            for site in choice.sites
            if site.graph == index
        ]
        graphs.append(StitchedGraph(graph.fingerprint, tuple(sorted(placements, key=lambda p: p.outputs))))
    traits = traced.generated, traced.recurrent, traced.entry, traced.example
    return CoveredCall(traced.arguments, tuple(graphs), traced.bounds, least, *traits)


def stage_call(session: Session, bundle: Bundle, covered: CoveredCall) -> Bundle:
    """The staged bundle for one call of a written bundle."""
    used = {placement.replacement for graph in covered.graphs for placement in graph.placements}
    replacements = tuple(one for one in bundle.stitch.replacements if one.id in used)
    alone = structs.replace(bundle.stitch, calls=(covered,), replacements=replacements)
    return Bundle(alone, {name: bundle.sources[name] for name in used}, (evidence(session, ()),), BuildRecord())


def match_calls(bundle: Bundle, session: Session) -> dict[int, int]:
    """For each of the bundle's calls that has replacements, the example call that is the same."""
    calls, matches = session.trace.calls, {}
    for index, covered in enumerate(bundle.stitch.calls):
        replaces = any(graph.placements for graph in covered.graphs)
        if not replaces and not covered.generated:
            continue
        alike = [i for i, call in enumerate(calls) if is_alike(call, covered)]
        if not alike:
            examples = dict.fromkeys(describe_call(call.arguments, call.bounds) for call in calls)
            raise IncompatibleBundle(
                f"The bundle covers the call {describe_call(covered.arguments, covered.bounds)}, and the example "
                f"inputs are {' and '.join(examples)}. Verify with the inputs and device of its build."
            )
        ours = {i: sorted(graph.fingerprint for graph in calls[i].graphs) for i in alike}
        theirs = sorted(graph.fingerprint for graph in covered.graphs)
        if theirs not in ours.values():
            raise IncompatibleBundle(
                f"The model's graphs are {' or '.join(map(_short, ours.values()))}, and the bundle's are "
                f"{_short(theirs)}: its code, mode, weight types or autocast differ from the build's, or this torch "
                "traces it to other ops. Carry its replacements over with `kopt build --from`."
            )
        match = next(i for i in alike if ours[i] == theirs)
        if covered.generated not in (None, calls[match].generated):
            raise IncompatibleBundle(
                "The bundle holds other Triton than this model generates, and `kopt.load(None, path)` would run it. "
                "Verify with the Helion kernel and version of its build, or build it again."
            )
        if replaces:
            matches[index] = match
    return matches


def baseline_calls(bundle: Bundle, session: Session) -> dict[int, int]:
    """As `match_calls`, for those without replacements. One that no example is like is left out."""
    return {
        index: number
        for index, covered in enumerate(bundle.stitch.calls)
        for number, call in enumerate(session.trace.calls)
        if is_alike(call, covered)
        and {graph.fingerprint for graph in call.graphs} == {graph.fingerprint for graph in covered.graphs}
        and not any(graph.placements for graph in covered.graphs)
    }


def is_alike(call: TracedCall, covered: CoveredCall) -> bool:
    return (call.entry, call.arguments, call.bounds) == (covered.entry, covered.arguments, covered.bounds)


def _short(fingerprints: list[str]) -> str:
    return ", ".join(text[:8] for text in fingerprints) or "none"
