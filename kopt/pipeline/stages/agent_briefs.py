"""What the agents are told of a region: its times, Inductor's code, and what the rules have already done inside it."""

import math
from collections.abc import Sequence

from kopt.agents.brief import Brief, Part
from kopt.graph.printing import variable
from kopt.graph.regions import extract
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.stages.selection import Choice
from kopt.pipeline.stages.survey import Survey
from kopt.profile.roofline import least_work


def region_brief(survey: Survey, region: Region, chosen: Sequence[Choice]) -> Brief:
    first, environment = region.sites[0], survey.trace.target.environment
    sources = survey.profile.sources[first.call][first.graph]
    source = "\n\n".join(sources[name] for name in dict.fromkeys(launch.name for launch in first.launches))
    ceilings, floor_ms, ms = survey.profile.ceilings, region.floor_each_ms, first.ms / first.runs
    arithmetic_ms = least_work(region.graph, region.graph.nodes, environment) / ceilings.flops
    memory_bound = arithmetic_ms < 0.99 * (floor_ms - ceilings.launch_ms) or not arithmetic_ms
    call = survey.trace.calls[first.call]
    by_size = sorted(call.samples[1:], key=lambda sample: math.prod(sample.sizes.values()))
    shown = [*call.samples[:1], *by_size[:1], *by_size[1:][-1:]]
    samples = tuple((sample.sizes, extract(sample.graph, first)) for sample in shown)
    rules = _parts(region, chosen), ms - saved_within(survey, [first], chosen) / first.runs
    times = ms, floor_ms, memory_bound
    return Brief(region.graph, environment, *times, first.launches, source, call.bounds, samples, *rules)


def saved_within(survey: Survey, sites: Sequence[ModelSite], chosen: Sequence[Choice]) -> float:
    """A choice that lies partly outside the sites has its gain shared by the baseline's time."""
    inside = {(site.call, site.graph, i) for site in sites for i in site.nodes}
    saved = 0.0
    for choice in chosen:
        for site in choice.sites:
            ms = survey.costs[site.call, site.graph].ms(i for i in site.nodes if (site.call, site.graph, i) in inside)
            saved += max(0.0, choice.each_ms) * site.runs * ms * site.runs / site.ms if ms else 0.0
    return saved


def _parts(region: Region, chosen: Sequence[Choice]) -> tuple[Part, ...]:
    whole, graph = region.sites[0], region.graph
    numbers = whole.numbering()

    def names(nodes: Sequence[int]) -> str:
        return ", ".join(variable(graph, numbers[i]) for i in nodes)

    def use(site: ModelSite) -> tuple[str, str, str]:
        count = sum(graph.nodes[numbers[i]].kind != "weight" for i in site.inputs)
        return names(site.inputs[:count]), names(site.inputs[count:]), names(site.outputs)

    parts: list[Part] = []
    for choice in chosen:
        near = (site for site in choice.sites if (site.call, site.graph) == (whole.call, whole.graph))
        if inside := [site for site in near if numbers.keys() >= {*site.inputs, *site.nodes}]:
            one, ms = choice.candidate, max(0.0, inside[0].ms / inside[0].runs - choice.each_ms)
            uses = tuple(map(use, inside))
            parts.append(Part(f"part{len(parts)}_", one.source, one.summary, one.trial.config, ms, uses))
    return tuple(parts)
