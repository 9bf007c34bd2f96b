"""Which regions the agents work on: those with the most time left to win, alone or fused with their neighbours."""

import itertools
from collections.abc import Sequence

from kopt.agents.roles.analyst import Group, Listing
from kopt.agents.search import Assignment
from kopt.gates.candidate import Candidate
from kopt.graph.regions import extract
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.stages.agent_briefs import region_brief, saved_within
from kopt.pipeline.stages.selection import Choice
from kopt.pipeline.stages.survey import Survey, with_views_between

_MOST_ASSIGNED = 8
_MOST_SHOWN = 16
_MOST_NODES = 128  # a transformer layer, whose ops then take half of a prompt
_LEAST_SHARE = 0.02
_NEAR_FLOOR = 1.15


class AgentRegions:
    """`given` holds the candidates that the agents start from, and `chosen` those that are best in their blocks."""

    def __init__(self, survey: Survey, given: Sequence[Candidate] = (), chosen: Sequence[Choice] = ()) -> None:
        self._survey, self._chosen = survey, chosen
        self._passed = [candidate for candidate in given if candidate.trial.timing]
        self._open = [r for r in survey.regions if len(r.graph.nodes) <= _MOST_NODES and not survey.is_kept(r)]
        groups = sorted((r for r in self._open if r.is_group), key=lambda r: (-self._left_ms(r), r.fingerprint))
        self._shown = {region.id: region for region in groups[:_MOST_SHOWN] if self._share(region, 0) > _LEAST_SHARE}
        self._blocks = {block.id: block for block in _blocks(survey) if len(self._shown_in(block)) > 1}

    def listings(self) -> list[Listing]:
        """The costliest of Inductor's fusion groups and the blocks that hold them, for the analyst."""

        def listing(r: Region, feeds: Sequence[str] = (), holds: Sequence[str] = ()) -> Listing:
            times = self._left_ms(r), r.floor_ms
            return Listing(r.id, r.ops, r.graph, r.calls_vendor, r.count, *times, tuple(feeds), tuple(holds))

        shown = self._shown.values()
        regions = [listing(r, feeds=[other.id for other in shown if self._feeds_anywhere(r, other)]) for r in shown]
        return [*regions, *(listing(block, holds=self._shown_in(block)) for block in self._blocks.values())]

    def assign(self, groups: Sequence[Group]) -> list[Assignment]:
        """The analyst's groups that are valid, then single regions that overlap none that came before."""
        assigned: dict[Region, Assignment] = {}

        def add(region: Region, members: tuple[str, ...] = (), reason: str = "") -> None:
            if not any(self._survey.overlap(region.sites, known.sites) for known in assigned):
                brief, root = region_brief(self._survey, region, self._chosen), self._root(region)
                assigned[region] = Assignment(region.fingerprint, region.label, brief, root, members, reason)

        for group in groups[:_MOST_ASSIGNED]:
            members = [self._shown[name] for name in group.regions[:_MOST_NODES] if name in self._shown]
            if 1 < len(members) == len(group.regions) and (fused := self._fuse(members)):
                add(fused, tuple(", ".join(member.ops) for member in members), group.reason)
            elif block := next(filter(None, map(self._blocks.get, group.regions[:_MOST_NODES])), None):
                whole, *_ = (self._survey.add(x.call, x.graph, x) for x in block.sites)
                inside = (r for r in self._survey.regions if r.is_group and self._survey.overlap(r.sites, whole.sites))
                add(whole, tuple(", ".join(region.ops) for region in inside), group.reason)
        replaced = {self._survey[choice.candidate.region] for choice in self._chosen}
        for region in sorted(self._open, key=lambda r: (r not in replaced, -self._share(r, r.floor_ms), r.fingerprint)):
            if self._worth_a_search(region):
                add(region)
        ranked = sorted(assigned, key=lambda region: -self._share(region, region.floor_ms))
        return [assigned[region] for region in ranked[:_MOST_ASSIGNED]]

    def _worth_a_search(self, region: Region) -> bool:
        if self._survey.is_forced(region):
            return self._share(region, 0) > _LEAST_SHARE
        far = self._left_ms(region) > _NEAR_FLOOR * region.floor_ms
        return far and self._survey.objection(region) is None and self._share(region, region.floor_ms) > _LEAST_SHARE

    def _left_ms(self, region: Region) -> float:
        """Its time once the rules' replacements are in."""
        return max(region.ms - saved_within(self._survey, region.sites, self._chosen), 0.0)

    def _share(self, region: Region, floor_ms: float) -> float:
        calls = {site.call for site in region.sites}
        saved = sum(max(0.0, choice.gain_ms) for choice in self._chosen if choice.sites[0].call in calls)
        return (self._left_ms(region) - floor_ms) / max(sum(self._survey.call_ms[c] for c in calls) - saved, 1e-6)

    def _root(self, region: Region) -> Candidate | None:
        own = [candidate for candidate in self._passed if candidate.region == region.fingerprint]
        return max(own, key=lambda c: (any(c is x.candidate for x in self._chosen), c.gain_ms), default=None)

    def _shown_in(self, block: Region) -> list[str]:
        return [name for name, region in self._shown.items() if self._survey.overlap(region.sites, block.sites[:1])]

    def _feeds(self, one: ModelSite, other: ModelSite) -> bool:
        if one is other or (one.call, one.graph) != (other.call, other.graph):
            return False
        graph = self._survey.cutters[one.call, one.graph].graph
        return any(graph.base(i) in one.nodes for i in other.inputs)

    def _feeds_anywhere(self, one: Region, other: Region) -> bool:
        return any(self._feeds(ours, theirs) for ours in one.sites for theirs in other.sites)

    def _fuse(self, members: Sequence[Region]) -> Region | None:
        """The members as one region, wherever they all meet."""
        first, *others = sorted(members, key=lambda member: member.sites[0].outputs)
        fused = []
        for start in first.sites:
            sites, missing = [start], list(others)
            while found := self._neighbour(sites, missing):
                missing.remove(found[0])
                sites.append(found[1])
            cutter = self._survey.cutters[start.call, start.graph]
            nodes = with_views_between(cutter.graph, [i for site in sites for i in site.nodes])
            if not missing and len(nodes) <= _MOST_NODES and (whole := cutter.cut(nodes)):
                fused.append(self._survey.add(start.call, start.graph, whole))
        return max(fused, key=lambda region: region.ms, default=None)

    def _neighbour(self, sites: Sequence[ModelSite], among: Sequence[Region]) -> tuple[Region, ModelSite] | None:
        """One downstream if there is one, so that repeated layers are all joined the same way round."""
        free = [(region, site) for region in among for site in region.sites if site not in sites]
        downstream = (pair for pair in free if any(self._feeds(known, pair[1]) for known in sites))
        upstream = (pair for pair in free if any(self._feeds(pair[1], known) for known in sites))
        return next(itertools.chain(downstream, upstream), None)


def _blocks(survey: Survey) -> list[Region]:
    """Those that are small enough to be a region. They join the survey only if the analyst picks them."""
    found: dict[str, Region] = {}
    for (call, graph), cutter in survey.cutters.items():
        for block in survey.blocks(call, graph):
            if len((content := extract(cutter.graph, block.sites[0])).nodes) <= _MOST_NODES:
                region = found.setdefault(block.fingerprint, Region(block.fingerprint, content))
                region.sites += [survey.measured(call, graph, site, content) for site in block.sites]
    return [region for region in found.values() if not survey.is_kept(region)]
