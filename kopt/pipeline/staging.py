"""A written bundle's calls, matched to the example calls and staged for the gates."""

from msgspec import structs

from kopt.bundle.calls import describe_call
from kopt.bundle.schema import BuildRecord, Bundle, CoveredCall
from kopt.errors import IncompatibleBundle
from kopt.pipeline.assemble import evidence
from kopt.pipeline.session import Session


def stage_call(session: Session, bundle: Bundle, covered: CoveredCall) -> Bundle:
    used = {placement.replacement for graph in covered.graphs for placement in graph.placements}
    replacements = tuple(one for one in bundle.stitch.replacements if one.id in used)
    stitch = structs.replace(bundle.stitch, calls=(covered,), replacements=replacements)
    return Bundle(stitch, {name: bundle.sources[name] for name in used}, (evidence(session, ()),), BuildRecord())


def match_calls(bundle: Bundle, session: Session) -> dict[int, int]:
    """For each of the bundle's calls that has replacements, the example call that is the same."""
    calls, matches = session.trace.calls, {}
    for index, covered in enumerate(bundle.stitch.calls):
        replaces = any(graph.placements for graph in covered.graphs)
        if not replaces and not covered.generated:
            continue
        alike = [
            i for i, call in enumerate(calls) if (call.arguments, call.bounds) == (covered.arguments, covered.bounds)
        ]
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


def _short(fingerprints: list[str]) -> str:
    return ", ".join(text[:8] for text in fingerprints) or "none"
