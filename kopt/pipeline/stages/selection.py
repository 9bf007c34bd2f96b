"""Choosing among candidates that overlap, within a cap on the memory of prepared weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kopt.gates.candidate import Candidate, best_first
from kopt.graph.regions import Site
from kopt.pipeline.region import ModelSite
from kopt.pipeline.stages.survey import Survey


@dataclass(frozen=True, eq=False)
class Choice:
    """A candidate, sites in one call where it goes, and the device time that it saves each time that one runs."""

    candidate: Candidate
    sites: tuple[ModelSite, ...]
    each_ms: float

    @property
    def runs(self) -> int:
        return sum(site.runs for site in self.sites)

    @property
    def gain_ms(self) -> float:
        return self.each_ms * self.runs


def contenders(candidates: Iterable[Candidate], speed_gate: bool) -> list[Candidate]:
    """Those that passed gates 1 and 2 and, unless speed is not asked for, may beat Inductor on their region."""
    return [c for c in candidates if c.trial.timing and (c.trial.may_win or not speed_gate)]


def everywhere(survey: Survey, call: int, candidates: Iterable[Candidate]) -> list[Choice]:
    """Each at all its sites in the call, the best first, as timed on its region alone."""
    found = ((c, tuple(site for site in survey[c.region].sites if site.call == call)) for c in best_first(candidates))
    return [Choice(candidate, sites, candidate.gain_ms) for candidate, sites in found if sites]


def choose(survey: Survey, call: int, candidates: Iterable[Candidate]) -> list[Choice]:
    return Packer(survey).best(everywhere(survey, call, candidates))


def saved_ms(choices: Iterable[Choice]) -> float:
    return math.fsum(max(0.0, choice.gain_ms) for choice in choices)


class Packer:
    """For the choices of one call."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._cores: dict[int, set[int]] = {}
        # Every call's replacements are prepared side by side.
        cap = survey.options.max_extra_memory
        self.cap = math.inf if cap is None else cap / len(survey.trace.calls)

    def best(self, ranked: Sequence[Choice]) -> list[Choice]:
        """In their order, unless the choices that one of them shuts out gain more together."""
        best = self._pack(ranked)
        if self.cap < math.inf:
            thrifty = sorted(ranked, key=lambda choice: -choice.each_ms / max(choice.candidate.prepared_bytes, 1))
            if saved_ms(other := self._pack(thrifty)) > saved_ms(best):
                best, ranked = other, thrifty
        for region in dict.fromkeys(choice.candidate.region for choice in best):
            others = [choice for choice in ranked if choice.candidate.region != region]
            if saved_ms(without := self._pack(others)) > saved_ms(best):
                best, ranked = without, others
        return self.in_order(ranked)

    def in_order(self, ranked: Sequence[Choice]) -> list[Choice]:
        # Regions that share no node can still each need the other's result. That is rare, and slow to rule out.
        return packed if self._acyclic(packed := self._pack(ranked)) else self._pack(ranked, careful=True)

    def _pack(self, ranked: Sequence[Choice], careful: bool = False) -> list[Choice]:
        """Each in turn, wherever it overlaps no earlier one and its prepared weights still fit."""
        nodes: dict[int, set[int]] = defaultdict(set)
        taken: dict[int, list[Site]] = defaultdict(list)
        choices, prepared, room, temporary = [], set(), self.cap, 0
        for choice in ranked:
            candidate, sites = choice.candidate, []
            for site in choice.sites:
                if not nodes[site.graph].isdisjoint(self._core(site)):
                    continue
                cutter = self._survey.cutters[site.call, site.graph]
                weights = (candidate, site.graph, *(i for i in site.inputs if cutter.graph.nodes[i].kind == "weight"))
                cost = 0 if weights in prepared else (candidate.prepared_bytes - candidate.temporary_bytes) * site.runs
                cost += max(0, candidate.temporary_bytes - temporary)  # each frees its own before the next starts
                if cost > room or (careful and not cutter.compatible([*taken[site.graph], site])):
                    continue
                room, temporary = room - cost, max(temporary, candidate.temporary_bytes)
                prepared.add(weights)
                nodes[site.graph] |= self._core(site)
                taken[site.graph].append(site)
                sites.append(site)
            if sites:
                choices.append(Choice(candidate, tuple(sites), choice.each_ms))
        return choices

    def _acyclic(self, choices: Sequence[Choice]) -> bool:
        sites = defaultdict(list)
        for site in (site for choice in choices for site in choice.sites):
            sites[site.call, site.graph].append(site)
        return all(len(found) < 2 or self._survey.cutters[where].compatible(found) for where, found in sites.items())

    def _core(self, site: ModelSite) -> set[int]:
        if id(site) not in self._cores:
            self._cores[id(site)] = self._survey.cutters[site.call, site.graph].core(site)
        return self._cores[id(site)]
