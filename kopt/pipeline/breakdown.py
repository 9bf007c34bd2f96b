"""A model's time by block, and under each block by region."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kopt.bundle.schema import BlockProfile, RegionCost
from kopt.graph.blocks import is_heavy
from kopt.graph.printing import op_names
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.stages.survey import Survey

_MAX_OPS = 64

Sites = list[tuple[Region, ModelSite]]


def block_profiles(survey: Survey) -> tuple[BlockProfile, ...]:
    """The largest time above the floor first. A graph's blocks add up to the time of its launches."""
    sites = defaultdict[tuple[int, int], Sites](list)
    for region in survey.regions:
        for site in region.sites:
            sites[site.call, site.graph].append((region, site))
    found = (block for key in survey.cutters for block in _of_graph(survey, *key, sites[key]))
    return tuple(sorted(found, key=lambda block: block.floor_ms - block.ms))


def _of_graph(survey: Survey, call: int, number: int, sites: Sites) -> Iterator[BlockProfile]:
    graph, costs = survey.cutters[call, number].graph, survey.costs[call, number]
    runs = survey.trace.calls[call].graphs[number].runs
    spans = [block.spans for block in survey.blocks(call, number)] or [(range(len(graph.nodes)),)]
    starts = sorted((span.start, block) for block, repeats in enumerate(spans) for span in repeats)

    def block_of(node: int) -> int:
        return starts[max(bisect.bisect_right(starts, (node, len(spans))) - 1, 0)][1]

    # A fused kernel may span two blocks. It goes to the one that holds its costliest op.
    members = defaultdict[int, dict[Region, list[ModelSite]]](lambda: defaultdict(list))
    for region, site in sites:
        members[block_of(max(site.nodes, key=lambda i: (costs.ms([i]), i)))][region].append(site)
    outside = [0.0] * len(spans)
    outside[0] = runs * costs.unlabelled_ms
    for i in set(range(len(graph.nodes))).difference(*(site.nodes for _, site in sites if site.is_group)):
        outside[block_of(i)] += runs * costs.ms([i])
    for block, repeats in enumerate(spans):
        groups = [site for found in members[block].values() for site in found if site.is_group]
        ms = outside[block] + sum(site.ms for site in groups)
        floor = outside[block] + sum(site.floor_ms for site in groups)
        regions = sorted((_cost(*pair) for pair in members[block].items()), key=lambda one: one.floor_ms - one.ms)
        ops = op_names(graph, [i for i in repeats[0] if is_heavy(graph.nodes[i])] or repeats[0])[:_MAX_OPS]
        if ms or regions:
            times = round(ms, 5), round(floor, 5), round(outside[block], 5)
            yield BlockProfile(call, number, ops, len(repeats) * runs, *times, tuple(regions))


def _cost(region: Region, sites: Sequence[ModelSite]) -> RegionCost:
    groups = [site for site in sites if site.is_group]
    sites = groups or sites
    ms, floor = round(sum(site.ms for site in sites), 5), round(sum(site.floor_ms for site in sites), 5)
    known = all(site.floor_known for site in sites)
    return RegionCost(region.fingerprint, sum(site.runs for site in sites), ms, floor, not groups, known)
