"""Sorting candidates into the blocks where they would run. Equal blocks with equal candidates are one contest."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kopt.gates.candidate import Candidate
from kopt.graph.blocks import Block, is_heavy, with_neighbours
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Cutter, Site, extract
from kopt.pipeline.device.schema import Placed
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.stages.selection import Choice
from kopt.pipeline.stages.survey import Survey

Entry = tuple[Candidate, ModelSite]
_NEARLY_ALL = 0.97


@dataclass(frozen=True)
class Contest:
    """One of the equal blocks stands for all. `block` is that one with its neighbours, or None if it cannot run alone.

    `offers` are the candidates at their sites in it, and `equals` gives each such site in all the blocks.
    """

    block: Region | None
    offers: list[Choice]
    equals: dict[Entry, tuple[ModelSite, ...]]

    def placed(self, choices: Sequence[Choice]) -> tuple[Placed, ...]:
        """With the numbers that their nodes have in the block's own graph."""
        assert self.block
        (whole,) = self.block.sites
        numbers = whole.numbering()

        def moved(site: Site) -> Site:
            return Site(*(tuple(numbers[i] for i in part) for part in (site.nodes, site.inputs, site.outputs)))

        return tuple(
            Placed(one.source, (one.trial.config, one.trial.autotune), tuple(map(moved, sites)))
            for one, sites in sorted(((x.candidate, x.sites) for x in choices), key=lambda pair: pair[0].id)
        )

    def is_filled_by(self, choice: Choice) -> bool:
        """Whether its region is so nearly the whole block that its trial has timed it in place already."""
        assert self.block
        return len(choice.sites[0].nodes) >= _NEARLY_ALL * len(self.block.sites[0].nodes)

    def repeated(self, choice: Choice) -> Choice:
        sites = tuple(equal for site in choice.sites for equal in self.equals[choice.candidate, site])
        return Choice(choice.candidate, sites, choice.each_ms)


def contests(survey: Survey, offers: Sequence[Choice]) -> list[Contest]:
    """For offers in one call."""
    homes = functools.cache(lambda call, graph: _Homes(survey.cutters[call, graph], survey.blocks(call, graph)))
    blocks = defaultdict[tuple[int, str, range], list[Entry]](list)
    for offer in offers:
        for site in offer.sites:
            kind, span = homes(site.call, site.graph).of(site, offer.candidate.region)
            blocks[site.graph, kind, span].append((offer.candidate, site))
    equal = defaultdict[object, list[tuple[range, list[Entry]]]](list)
    for (graph, kind, span), entries in sorted(blocks.items(), key=lambda item: item[0][2].start):
        cutter = survey.cutters[entries[0][1].call, graph]
        places = tuple((candidate, _computed(cutter, site)[0] - span.start) for candidate, site in entries)
        equal[graph, kind, places].append((span, entries))
    return [_contest(survey, repeats) for repeats in equal.values()]


def _contest(survey: Survey, repeats: Sequence[tuple[range, list[Entry]]]) -> Contest:
    span, entries = repeats[len(repeats) // 2]  # whose neighbours are most likely its equals
    sites = defaultdict[Candidate, list[ModelSite]](list)
    for candidate, site in entries:
        sites[candidate].append(site)
    offers = [Choice(candidate, tuple(own), candidate.gain_ms) for candidate, own in sites.items()]
    equals = {entry: tuple(others[i][1] for _, others in repeats) for i, entry in enumerate(entries)}
    return Contest(_with_neighbours(survey, span, [site for _, site in entries]), offers, equals)


def _with_neighbours(survey: Survey, span: range, sites: Sequence[ModelSite]) -> Region | None:
    call, graph = sites[0].call, sites[0].graph
    cutter = survey.cutters[call, graph]
    ends = [span[0], span[-1], *(i for site in sites for i in _computed(cutter, site))]
    around = (i for i in with_neighbours(cutter.graph, range(min(ends), max(ends) + 1)) if not cutter.graph.stays(i))
    if (whole := cutter.cut([*around, *(i for site in sites for i in site.nodes)])) is None:
        return None
    content = extract(cutter.graph, whole)
    return Region(fingerprint(content), content, [ModelSite.of(call, graph, whole)])


class _Homes:
    def __init__(self, cutter: Cutter, blocks: Sequence[Block]) -> None:
        self._cutter = cutter
        self._homes = {i: (block.fingerprint, span) for block in blocks for span in block.spans for i in span}

    def of(self, site: Site, region: str) -> tuple[str, range]:
        """The block of its heavy ops, or else of its first op. A site with heavy ops in several is a block itself."""
        nodes = _computed(self._cutter, site)
        heavy = [i for i in nodes if is_heavy(self._cutter.graph.nodes[i])]
        homes = {self._homes.get(i) for i in heavy or nodes[:1]}
        return (len(homes) == 1 and homes.pop()) or (region, range(nodes[0], nodes[-1] + 1))


def _computed(cutter: Cutter, site: Site) -> list[int]:
    """Its own nodes in order, but for writes to inputs, which stand at the graph's end."""
    return sorted(i for i in cutter.core(site) if cutter.graph.nodes[i].name != "copy_")
