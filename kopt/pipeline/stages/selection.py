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
    """A candidate, and the sites in one call where it goes."""

    candidate: Candidate
    sites: tuple[ModelSite, ...]

    @property
    def gain_ms(self) -> float:
        return self.candidate.gain_ms * sum(site.runs for site in self.sites)


def contenders(candidates: Iterable[Candidate], speed_gate: bool) -> list[Candidate]:
    """Those that passed gates 1 and 2 and, unless speed is not asked for, beat Inductor on their region."""
    return [c for c in candidates if c.trial.timing and (c.trial.timing.low > 1 or not speed_gate)]


def choose(survey: Survey, call: int, candidates: Sequence[Candidate]) -> list[Choice]:
    """The best first, unless the candidates that one of them shuts out gain more together."""
    packer = _Packer(survey, call)
    ranked = best_first(candidates)
    best = packer.pack(ranked)
    if packer.cap < math.inf:
        thrifty = sorted(ranked, key=lambda c: -c.gain_ms / max(c.prepared_bytes, 1))
        if _saved_ms(other := packer.pack(thrifty)) > _saved_ms(best):
            best, ranked = other, thrifty
    for large in [choice.candidate for choice in best]:
        others = [c for c in ranked if c.region != large.region]
        if _saved_ms(without := packer.pack(others)) > max(0.0, _saved_ms(best)):
            best, ranked = without, others
    # Regions that share no node can still each need the other's result. That is rare, and slow to rule out.
    return best if packer.acyclic(best) else packer.pack(ranked, careful=True)


def _saved_ms(choices: Sequence[Choice]) -> float:
    return math.fsum(max(0.0, choice.gain_ms) for choice in choices)


class _Packer:
    def __init__(self, survey: Survey, call: int) -> None:
        self._survey, self._call = survey, call
        self._cores: dict[int, set[int]] = {}
        # Every call's replacements are prepared side by side.
        cap = survey.options.max_extra_memory
        self.cap = math.inf if cap is None else cap / len(survey.trace.calls)

    def pack(self, candidates: Sequence[Candidate], careful: bool = False) -> list[Choice]:
        """Each in turn, wherever it overlaps no earlier one and its prepared weights still fit."""
        nodes: dict[int, set[int]] = defaultdict(set)
        taken: dict[int, list[Site]] = defaultdict(list)
        choices, room, temporary = [], self.cap, 0
        for candidate in candidates:
            sites, prepared = [], set()
            for site in self._survey[candidate.region].sites:
                if site.call != self._call or not nodes[site.graph].isdisjoint(self._core(site)):
                    continue
                cutter = self._survey.cutters[self._call, site.graph]
                weights = (site.graph, *(i for i in site.inputs if cutter.graph.nodes[i].kind == "weight"))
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
                choices.append(Choice(candidate, tuple(sites)))
        return choices

    def acyclic(self, choices: Sequence[Choice]) -> bool:
        sites = defaultdict(list)
        for site in (site for choice in choices for site in choice.sites):
            sites[site.graph].append(site)
        return all(self._survey.cutters[self._call, graph].compatible(found) for graph, found in sites.items())

    def _core(self, site: ModelSite) -> set[int]:
        if id(site) not in self._cores:
            self._cores[id(site)] = self._survey.cutters[site.call, site.graph].core(site)
        return self._cores[id(site)]
