"""A model's regions, each with its time and its floor, ranked by the time that a replacement could save."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kopt.capture.schema import Trace
from kopt.graph.blocks import Block, find_blocks
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter, Site, extract
from kopt.options import Options
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.session.session import Session
from kopt.profile.attribution import does_work
from kopt.profile.costs import Costs
from kopt.profile.schema import Profile
from kopt.progress import Progress
from kopt.rules import Proposal, propose

_NEAR_FLOOR = 1.15
_VENDOR_NEAR_FLOOR = 1.3
_LEAST_SHARE = 0.005


@dataclass(frozen=True)
class Matches:
    """What the rules propose, by call and graph. `faults` are warnings of rules that raised."""

    trace: Trace
    cutters: dict[tuple[int, int], Cutter]
    proposals: dict[tuple[int, int], list[Proposal]]
    faults: list[str]


def run_rules(trace: Trace, progress: Progress, only: Collection[str] | None) -> Matches:
    cutters = {(c, g): Cutter(one.graph) for c, call in enumerate(trace.calls) for g, one in enumerate(call.graphs)}
    faults: set[str] = set()
    proposals = {(c, g): _proposals(trace, c, cutter, faults, only) for (c, g), cutter in cutters.items()}
    for fault in sorted(faults):
        progress.warn(fault)
    return Matches(trace, cutters, proposals, sorted(faults))


class Survey:
    """Inductor's fusion groups and what the rules match. Equal regions are one, wherever they occur."""

    def __init__(self, matches: Matches, profile: Profile, options: Options) -> None:
        self.trace, self.cutters, self.faults = matches.trace, matches.cutters, matches.faults
        self.profile, self.options = profile, options
        self.call_ms = [
            sum(
                launch.ms * traced.runs for traced, found in zip(call.graphs, launches, strict=True) for launch in found
            )
            for call, launches in zip(self.trace.calls, profile.launches, strict=True)
        ]
        self._regions: dict[str, Region] = {}
        self._known: dict[tuple[int, int, tuple[int, ...]], Region] = {}
        self._blocks: dict[tuple[int, int], list[Block]] = {}
        self.costs: dict[tuple[int, int], Costs] = {}
        for (c, g), cutter in self.cutters.items():
            inlined = profile.inlined[c][g] if profile.inlined else ()
            costs = Costs(cutter, profile.launches[c][g], inlined, profile.ceilings, self.trace.target.environment)
            self.costs[c, g] = costs
            for site in _fusion_groups(cutter, costs.fused()):
                self.add(c, g, site, is_group=True)
            for proposal in matches.proposals[c, g]:
                region = self.add(c, g, proposal.site)
                if all(known.source != proposal.source for known in region.proposals):
                    region.proposals.append(proposal)

    def __getitem__(self, fingerprint: str) -> Region:
        return self._regions[fingerprint]

    @property
    def regions(self) -> list[Region]:
        return sorted(self._regions.values(), key=lambda region: (region.floor_ms - region.ms, region.fingerprint))

    def blocks(self, call: int, graph: int) -> Sequence[Block]:
        if (call, graph) not in self._blocks:
            self._blocks[call, graph] = find_blocks(self.cutters[call, graph].graph)
        return self._blocks[call, graph]

    def add(self, call: int, graph: int, site: Site, is_group: bool = False) -> Region:
        if region := self._known.get((call, graph, site.nodes)):
            return region
        content = extract(self.cutters[call, graph].graph, site)
        key = fingerprint(content)
        region = self._known[call, graph, site.nodes] = self._regions.setdefault(key, Region(key, content))
        region.sites.append(self.measured(call, graph, site, content, is_group))
        return region

    def measured(self, call: int, graph: int, site: Site, content: Graph, is_group: bool = False) -> ModelSite:
        """The site with its time and floor. `content` is its region's graph."""
        costs, runs = self.costs[call, graph], self.trace.calls[call].graphs[graph].runs
        floor, known = costs.settle_floor(site, content) if is_group else costs.floor(site, content)
        times = {"ms": runs * costs.ms(site.nodes), "floor_ms": runs * floor, "floor_known": known, "runs": runs}
        return ModelSite.of(call, graph, site, launches=costs.launches(site), is_group=is_group, **times)

    def whole_graph(self) -> Region | None:
        """The model as one region, if it has one graph for one call and nothing in it must stay."""
        if list(self.cutters) != [(0, 0)]:
            return None
        cutter = self.cutters[0, 0]
        site = cutter.cut(i for i in range(len(cutter.graph.nodes)) if not cutter.graph.stays(i))
        return self.add(0, 0, site) if site else None

    def objection(self, region: Region, proposal: Proposal | None = None) -> str | None:
        """Why the region, or one proposal for it, gets no budget."""
        options = self.options
        if self.is_kept(region):
            return "a vendor call, and --vendor keep was given"
        if proposal and not options.speed_gate:
            return None
        if proposal and proposal.uses_triton and self.trace.target.environment.device == "cpu":
            return "Triton cannot win without a GPU"
        if self.is_forced(region):
            return None
        floor = 0.0 if proposal and proposal.beats_floor else region.floor_ms
        if region.ms <= floor * (_VENDOR_NEAR_FLOOR if region.calls_vendor else _NEAR_FLOOR):
            return "at its floor"
        share = sum(site.ms / self.call_ms[site.call] for site in region.sites if site.ms)
        if share * (1 - floor / region.ms) < _LEAST_SHARE:
            return f"could save under {_LEAST_SHARE:.1%} of the time"
        return None

    def is_kept(self, region: Region) -> bool:
        return region.calls_vendor and self.options.vendor == "keep"

    def is_forced(self, region: Region) -> bool:
        return region.calls_vendor and self.options.vendor == "all"

    def overlap(self, ours: Sequence[ModelSite], theirs: Sequence[ModelSite]) -> bool:
        taken = {(other.call, other.graph, i) for other in theirs for i in other.nodes}
        cores = ((one.call, one.graph, i) for one in ours for i in self.cutters[one.call, one.graph].core(one))
        return not taken.isdisjoint(cores)

    def why_untried(self, region: Region) -> str:
        objections = (self.objection(region, proposal) for proposal in (*region.proposals, None))
        unmatched = "no rule applies" if self.options.rules is None else "no rule applies among those of --rules"
        return next(filter(None, objections), unmatched)


async def survey_model(session: Session) -> Survey:
    matches = run_rules(session.trace, session.progress, session.options.rules)
    return Survey(matches, await session.profile(), session.options)


def _proposals(
    trace: Trace, call: int, cutter: Cutter, faults: set[str], only: Collection[str] | None
) -> list[Proposal]:
    traced, environment = trace.calls[call], trace.target.environment
    if traced.bounds:
        return propose(traced.open_graph(), environment, faults, traced.samples[0].sizes, only)
    return propose(cutter.graph, environment, faults, only=only)


def _fusion_groups(cutter: Cutter, fused: Iterable[set[int]]) -> Iterator[Site]:
    """Each set of ops as one site, or else as several. An op that can enter no region is left out."""
    for ops in fused:
        if site := cutter.cut(with_views_between(cutter.graph, sorted(ops))):
            yield site
        elif len(ops) > 1:
            parts = _convex_parts(cutter.graph, ops)
            yield from _fusion_groups(cutter, parts if len(parts) > 1 else [{i} for i in sorted(ops)])


def _convex_parts(graph: Graph, ops: set[int]) -> list[set[int]]:
    """The ops by how often a path to them leaves the set and comes back."""
    crossings, parts = dict[int, int](), defaultdict[int, set[int]](set)
    for i in range(min(ops), max(ops) + 1):
        crossings[i] = max((crossings.get(read, 0) for read in graph.nodes[i].reads()), default=0)
        if does_work(graph, i) and crossings[i] % 2 != (i in ops):
            crossings[i] += 1
        if i in ops:
            parts[crossings[i]].add(i)
    return list(parts.values())


def with_views_between(graph: Graph, nodes: Sequence[int]) -> set[int]:
    inside = set(nodes)
    for read in [read for i in nodes for read in graph.nodes[i].reads()]:
        chain = []
        while read not in inside and (graph.nodes[read].kind == "view" or graph.nodes[read].op == "getitem"):
            chain.append(read)
            read = next(graph.nodes[read].reads())
        if read in inside:
            inside.update(chain)
    return inside
