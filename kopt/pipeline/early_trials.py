"""Trying the rules' likeliest candidates while Inductor still compiles the model."""

from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Cutter, extract
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Occurrence, Region
from kopt.profile.roofline import flops
from kopt.rules import propose

# No time is known yet, so the guess goes by arithmetic. A wrong one wastes a worker's time and changes no result.
_LEAST_SHARE = 0.02
_LEAST_FLOPS = 1e9
# Inductor's kernels for a larger region are mostly the model's, and both processes would tune each of them.
_MOST_NODES = 64


async def start_ahead(session: Session) -> None:
    environment = session.trace.target.environment
    if session.options.vendor == "keep" or session.detached:
        return
    tries: dict[tuple[str, str], tuple[Region, str]] = {}
    for c, call in enumerate(session.trace.calls):
        total = sum(flops(traced.graph, node) * traced.runs for traced in call.graphs for node in traced.graph.nodes)
        work: dict[tuple[str, str], float] = {}
        for g, traced in enumerate(() if call.bounds else call.graphs):
            for proposal in propose(Cutter(traced.graph), environment, faults=set()):  # the survey reports those
                if len(proposal.site.nodes) > _MOST_NODES:
                    continue
                content = extract(traced.graph, proposal.site)
                key = fingerprint(content), proposal.source
                work[key] = work.get(key, 0.0) + traced.runs * sum(flops(content, node) for node in content.nodes)
                useful = environment.device == "cuda" or not proposal.uses_triton
                if useful and work[key] >= max(_LEAST_FLOPS, _LEAST_SHARE * total):
                    tries.setdefault(key, (Region(key[0], content, [Occurrence(c, g, proposal.site)]), proposal.source))
    await session.try_ahead(list(tries.values()))
