"""An old bundle's replacements as candidates of a new build."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kopt.bundle.reader import BundleFile, read_bundle
from kopt.bundle.schema import Placement, Replacement
from kopt.errors import BundleError
from kopt.gates.candidate import Candidate
from kopt.graph.fingerprint import fingerprint
from kopt.graph.printing import op_names
from kopt.graph.regions import Site, extract
from kopt.options import Options
from kopt.pipeline.region import Region
from kopt.pipeline.session.session import Session
from kopt.pipeline.sources import defines_kernel
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.locate import Locator, outline
from kopt.pipeline.stages.rule_candidates import rules_must_win, try_rules
from kopt.pipeline.stages.survey import Survey
from kopt.rules import Proposal
from kopt.workers.concurrency import gather_parts


def read_old_bundle(options: Options) -> BundleFile | None:
    try:
        return read_bundle(options.start_from) if options.start_from else None
    except BundleError as error:
        raise BundleError(f'{error} It is the start_from option; --from "" builds without it.') from None


@dataclass
class OldReplacement:
    """`lookalike` says that its region's ops occur with other types. `objection` says why it was not tried."""

    replacement: Replacement
    ops: tuple[str, ...]
    regions: list[Region] = field(default_factory=list)
    lookalike: bool = False
    objection: str | None = None
    tried: list[Candidate] = field(default_factory=list)


class Reuse:
    """Adds the old replacements' regions to the survey, wherever they occur."""

    def __init__(self, old: BundleFile, session: Session, survey: Survey) -> None:
        self.old, self._session, self._survey = old, session, survey
        self._locators = {graph: Locator(cutter) for graph, cutter in survey.cutters.items()}
        ops = {decision.region: decision.ops for decision in old.bundle.build.decisions}
        self.replacements = [OldReplacement(one, ops.get(one.region, ())) for one in old.bundle.stitch.replacements]
        for one in self.replacements:
            self._locate(one)

    async def try_with_rules(self) -> list[Candidate]:
        """The old candidates, and those of the rules that differ from them."""
        rules, old = await gather_parts([try_rules(self._session, self._survey), self._try_old()])
        known = {(candidate.region, candidate.source) for candidate in old}
        return [*old, *(candidate for candidate in rules if (candidate.region, candidate.source) not in known)]

    async def _try_old(self) -> list[Candidate]:
        session, wanted = self._session, []
        for one in self.replacements:
            source = self.old.bundle.sources[one.replacement.id]
            for region in one.regions:
                if objection := self._objection(source, region):
                    one.objection = one.objection or objection
                else:
                    wanted.append((one, region, source))
        distinct = {(region, source): one.replacement for one, region, source in reversed(wanted)}
        session.progress.say(f"Trying {len(distinct)} candidates from {self.old.path}")
        found = await gather_parts(
            try_source(
                session, region, source, one.origin, one.summary, rules_must_win(session.options), inherited=True
            )
            for (region, source), one in distinct.items()
        )
        candidates = dict(zip(distinct, found, strict=True))
        for one, region, source in wanted:
            one.tried.append(candidates[region, source])
        return found

    def _locate(self, old: OldReplacement) -> None:
        """It has several regions only in ranges, whose graphs are each read at a size of their own."""
        survey, one = self._survey, old.replacement
        found = [region for region in survey.regions if region.fingerprint == one.region]
        placed = [
            (graph.fingerprint, placement)
            for call in self.old.bundle.stitch.calls
            for graph in call.graphs
            for placement in graph.placements
            if placement.replacement == one.id
        ]
        for call, graph in survey.cutters:
            traced = survey.trace.calls[call]
            # A range's fingerprint holds at every size, and a region's only at the old example's.
            same = {p.nodes for name, p in placed if traced.bounds and name == traced.graphs[graph].fingerprint}
            graphs = [traced.graphs[graph].graph, *(sample.graph for sample in traced.samples)]
            for site in self._similar_sites(old.ops, [placement for _, placement in placed], call, graph):
                if site.nodes in same or any(fingerprint(extract(each, site)) == one.region for each in graphs):
                    found.append(survey.add(call, graph, site))
                elif old.ops and op_names(graphs[0], site.nodes) == old.ops:
                    old.lookalike = True
        old.regions = list(dict.fromkeys(found))

    def _similar_sites(self, ops: Sequence[str], placements: list[Placement], call: int, graph: int) -> Iterator[Site]:
        patterns = {(outline(p), tuple(i - p.nodes[0] for i in p.nodes)): p for p in placements}
        for placement in patterns.values():
            yield from self._locators[call, graph].sites(placement, ops)

    def _objection(self, source: str, region: Region) -> str | None:
        """It has won before, so a region at its floor is no reason to leave it untried."""
        proposal = Proposal("", region.sites[0], source, "", defines_kernel(source), beats_floor=True)
        return self._survey.objection(region, proposal)
