"""Putting choices and their evidence together as a bundle."""

from collections.abc import Mapping, Sequence

from msgspec import structs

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
from kopt.pipeline.candidates import Choice
from kopt.pipeline.session import Session


def assemble(
    session: Session,
    chosen: Mapping[int, Sequence[Choice]],
    gates: Sequence[GateResult] = (),
    record: BuildRecord | None = None,
    least: Mapping[int, int] = {},
) -> Bundle:
    """A bundle for the calls in `chosen`. Before gates 3 and 4 have run, this is the staged bundle that they judge."""
    candidates = {choice.candidate.id: choice.candidate for choices in chosen.values() for choice in choices}
    candidates = dict(sorted(candidates.items()))
    stitch = Stitch(
        session.trace.name,
        session.options.compile,
        tuple(_covered(session, call, choices, least.get(call, 0)) for call, choices in chosen.items()),
        tuple(candidate.replacement for candidate in candidates.values()),
    )
    own = [
        structs.replace(gate, replacement=name, timing=candidate.trial.timing if gate.gate == "region" else None)
        for name, candidate in candidates.items()
        for gate in candidate.trial.gates
    ]
    sources = {name: candidate.source for name, candidate in candidates.items()}
    return Bundle(stitch, sources, (evidence(session, (*own, *gates)),), record or BuildRecord())


def evidence(session: Session, gates: Sequence[GateResult]) -> Evidence:
    return Evidence(session.trace.target.environment, session.options.seed, tuple(gates), session.options.tolerance)


def _covered(session: Session, call: int, choices: Sequence[Choice], least: int) -> CoveredCall:
    traced = session.trace.calls[call]
    graphs = []
    for index, graph in enumerate(traced.graphs):
        placements = [
            Placement(choice.candidate.id, place.site.nodes, place.site.inputs, place.site.outputs, place.launches)
            for choice in choices
            for place in choice.places
            if place.graph == index
        ]
        graphs.append(StitchedGraph(graph.fingerprint, tuple(sorted(placements, key=lambda p: p.outputs))))
    return CoveredCall(traced.arguments, tuple(graphs), traced.bounds, least, traced.generated, traced.recurrent)
