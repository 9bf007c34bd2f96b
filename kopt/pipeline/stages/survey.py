"""A model's regions, each with its time and its floor, ranked by the time that a replacement could save."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kopt.bundle.schema import Launch
from kopt.capture.schema import Trace
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter, Site, extract
from kopt.options import Options
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.session.session import Session
from kopt.profile.roofline import floor_ms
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
        for (c, g), cutter in self.cutters.items():
            for site in _fusion_groups(cutter, profile.launches[c][g]):
                self.add(c, g, site).is_group = True
            for proposal in matches.proposals[c, g]:
                region = self.add(c, g, proposal.site)
                if all(known.source != proposal.source for known in region.proposals):
                    region.proposals.append(proposal)

    def __getitem__(self, fingerprint: str) -> Region:
        return self._regions[fingerprint]

    @property
    def regions(self) -> list[Region]:
        return sorted(self._regions.values(), key=lambda region: (region.floor_ms - region.ms, region.fingerprint))

    def add(self, call: int, graph: int, site: Site) -> Region:
        cutter = self.cutters[call, graph]
        content = extract(cutter.graph, site)
        key = fingerprint(content)
        if key not in self._regions:
            floor = floor_ms(content, self.profile.ceilings, self.trace.target.environment)
            self._regions[key] = Region(key, content, floor_each_ms=floor)
        region = self._regions[key]
        if all((known.call, known.graph, known.nodes) != (call, graph, site.nodes) for known in region.sites):
            launches = self.profile.launches[call][graph]
            shares = [(launch, share) for launch in launches if (share := share_of(cutter.graph, launch, site.nodes))]
            runs = self.trace.calls[call].graphs[graph].runs
            ms = runs * sum(launch.ms * share for launch, share in shares)
            displaced = tuple(launch for launch, _ in shares)
            region.sites.append(ModelSite.of(call, graph, site, launches=displaced, ms=ms, runs=runs))
        return region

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
        return any(
            (one.call, one.graph) == (other.call, other.graph)
            and not self.cutters[one.call, one.graph].core(one).isdisjoint(other.nodes)
            for one in ours
            for other in theirs
        )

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


def _working(graph: Graph, nodes: Sequence[int]) -> set[int]:
    return {i for i in nodes if graph.nodes[i].kind != "view" and graph.nodes[i].op != "getitem"}


def share_of(graph: Graph, launch: Launch, part: Sequence[int]) -> float:
    """How much of a launch these nodes account for. A fused kernel cannot be split, so it goes by ops."""
    nodes = _working(graph, launch.nodes) or set(launch.nodes)
    return len(nodes.intersection(part)) / len(nodes) if nodes else 0.0


def _fusion_groups(cutter: Cutter, launches: Sequence[Launch]) -> Iterator[Site]:
    graph = cutter.graph
    movable = ({i for i in _working(graph, x.nodes) if not graph.stays(i)} for x in launches)
    groups = list(dict.fromkeys(frozenset(nodes) for nodes in movable if nodes))
    holding = defaultdict(list)
    for group in groups:
        for node in group:
            holding[node].append(group)
    for group in groups:
        if any(group < other for other in holding[min(group)]):
            continue
        # Inductor recomputes cheap ops from far upstream. Those go, earliest first, until the rest is convex.
        order = sorted(group)
        sites = (cutter.cut(with_views_between(graph, order[start:])) for start in range(len(order)))
        if site := next(filter(None, sites), None):
            yield site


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
