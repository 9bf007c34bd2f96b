"""What a bundle keeps of Inductor's output, for `kopt report`. Each part has a cap on its size."""

import itertools
from collections.abc import Iterable, Sequence

import msgspec

from kopt.bundle.schema import Displaced, GraphProfile
from kopt.gates.errors import shorten
from kopt.graph.printing import as_replacement
from kopt.pipeline.stages.selection import Choice
from kopt.pipeline.stages.survey import Survey

MAX_PART_BYTES = 2 << 20
_MOST_CHARACTERS = 20_000
_MOST_KERNELS = 8


def fitting(items: Iterable[object], room: int) -> int:
    """How many of the first items fit in `room` bytes of JSON."""
    return sum(size <= room for size in itertools.accumulate(len(msgspec.json.encode(item)) + 1 for item in items))


def profiles(survey: Survey) -> tuple[GraphProfile, ...]:
    found = []
    for call, graph in survey.cutters:
        launches = survey.profile.launches[call][graph]
        slowest = sorted(range(len(launches)), key=lambda i: -launches[i].ms)
        listed = sorted(slowest[: fitting((launches[i] for i in slowest), MAX_PART_BYTES // len(survey.cutters))])
        traced, ms = survey.trace.calls[call], round(sum(launch.ms for launch in launches), 5)
        runs, sizes = traced.graphs[graph].runs, traced.samples[0].sizes if traced.samples else {}
        found.append(GraphProfile(call, graph, runs, len(launches), ms, tuple(launches[i] for i in listed), sizes))
    return tuple(found)


def displaced(survey: Survey, kept: Sequence[Choice]) -> dict[str, Displaced]:
    """Each replacement's first site, the largest gains first."""
    found: dict[str, Displaced] = {}
    for choice in sorted(kept, key=lambda choice: (-choice.gain_ms, choice.candidate.id)):
        site = choice.sites[0]
        sources = survey.profile.sources[site.call][site.graph]
        # Library calls share their names, so the source under such a name may be another call's.
        names = dict.fromkeys(x.name for x in sorted(site.launches, key=lambda x: -x.ms) if x.kind != "vendor")
        kernels = {name: _readable(sources[name]) for name in itertools.islice(names, _MOST_KERNELS)}
        region = _readable(as_replacement(survey[choice.candidate.region].graph))
        found.setdefault(choice.candidate.id, Displaced(region, kernels))
    return dict(itertools.islice(found.items(), fitting(found.items(), MAX_PART_BYTES)))


def _readable(source: str) -> str:
    text = "\n".join(map(shorten, source.splitlines()))  # for the folders in an #include
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}\n... (cut short)"
