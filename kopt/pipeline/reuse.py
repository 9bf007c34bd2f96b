"""An old bundle's replacements as candidates of a new build, and what became of each."""

import ast
import os
from collections.abc import Iterator, Sequence

from kopt.bundle.parsing import parsed
from kopt.bundle.reader import BundleFile, read_bundle
from kopt.bundle.schema import Placement, Replacement
from kopt.bundle.sizes import SIZE_PREFIX, Sizes
from kopt.errors import BundleError
from kopt.graph.fingerprint import fingerprint
from kopt.graph.printing import op_names
from kopt.graph.regions import Site, extract
from kopt.options import Options
from kopt.pipeline.candidates import Candidate, try_rules, try_source
from kopt.pipeline.concurrency import together
from kopt.pipeline.locate import Locator, outline
from kopt.pipeline.proof import why_dropped
from kopt.pipeline.record import Findings
from kopt.pipeline.session import Session
from kopt.pipeline.survey import Region, Survey
from kopt.rules.proposal import Proposal


def read_old(options: Options) -> BundleFile | None:
    try:
        return read_bundle(options.start_from) if options.start_from else None
    except BundleError as error:
        raise BundleError(f'{error} It is the start_from option; --from "" builds without it.') from None


class Carry:
    """Adds the old replacements' regions to the survey, in every place where they occur."""

    def __init__(self, old: BundleFile, session: Session, survey: Survey) -> None:
        self._old, self._session, self._survey = old, session, survey
        self._locators = {place: Locator(cutter) for place, cutter in survey.cutters.items()}
        self._ops = {decision.region: decision.ops for decision in old.bundle.build.decisions}
        self._changed: set[str] = set()
        self._regions = {one.id: self._locate(one) for one in old.bundle.stitch.replacements}
        self._tried: dict[str, list[Candidate]] = {name: [] for name in self._regions}

    async def try_with_rules(self) -> list[Candidate]:
        """The old candidates, and those of the rules that differ from them."""
        rules, old = await together([try_rules(self._session, self._survey), self._try_old()])
        known = {(candidate.region, candidate.source) for candidate in old}
        return [*old, *(candidate for candidate in rules if (candidate.region, candidate.source) not in known)]

    def notes(self, findings: Findings) -> list[str]:
        stitch, now = self._old.bundle.stitch, self._session.options.compile
        kept = {choice.candidate for proof in findings.proofs for choice in proof.kept}
        carried, left = [], []
        for one in stitch.replacements:
            if names := sorted({candidate.id for candidate in self._tried[one.id] if candidate in kept}):
                renamed = "" if names == [one.id] else f", now {', '.join(names)}"
                carried.append(f"Carried over: {one.id} ({one.origin}){renamed}")
            else:
                left.append(f"Not carried over: {one.id} ({one.origin}): {self._why_not(one, findings)}")
        name = f"{os.path.basename(self._old.path)} (sha256 {self._old.sha256[:12]})"
        notes = [f"Started from {name}: {len(carried)} of its {len(stitch.replacements)} replacements carried over."]
        if stitch.compile != now:
            notes.append(f"Its torch.compile arguments were {stitch.compile}, and this build's are {now}.")
        return [*notes, *carried, *left]

    async def _try_old(self) -> list[Candidate]:
        bundle, session = self._old.bundle, self._session
        wanted = [
            (one, region, _at_sizes(bundle.sources[one.id], self._sizes(region)))
            for one in bundle.stitch.replacements
            for region in self._regions[one.id]
            if self._objection(one, region) is None
        ]
        distinct = {(region, source): one for one, region, source in reversed(wanted)}
        session.progress.say(f"Trying {len(distinct)} candidates from {self._old.path}")
        found = await together(
            try_source(session, region, source, one.origin, one.summary, session.rules_must_win)
            for (region, source), one in distinct.items()
        )
        candidates = dict(zip(distinct, found, strict=True))
        for one, region, source in wanted:
            self._tried[one.id].append(candidates[region, source])
        return found

    def _locate(self, one: Replacement) -> list[Region]:
        """There are several only in ranges, whose graphs are each read at a size of their own."""
        survey = self._survey
        found = [region for region in survey.regions if region.fingerprint == one.region]
        placed = [
            (graph.fingerprint, placement)
            for call in self._old.bundle.stitch.calls
            for graph in call.graphs
            for placement in graph.placements
            if placement.replacement == one.id
        ]
        for call, graph in survey.cutters:
            traced = survey.trace.calls[call]
            # A range's fingerprint holds at every size, and a region's only at the old example's.
            same = {p.nodes for name, p in placed if traced.bounds and name == traced.graphs[graph].fingerprint}
            graphs = [traced.graphs[graph].graph, *(sample.graph for sample in traced.samples)]
            for site in self._lookalikes(one, [placement for _, placement in placed], call, graph):
                if site.nodes in same or any(fingerprint(extract(each, site)) == one.region for each in graphs):
                    found.append(survey.add(call, graph, site))
                elif op_names(graphs[0], site.nodes) == self._ops.get(one.region):
                    self._changed.add(one.id)
        return list(dict.fromkeys(found))

    def _lookalikes(self, one: Replacement, placements: list[Placement], call: int, graph: int) -> Iterator[Site]:
        patterns = {(outline(p), tuple(i - p.nodes[0] for i in p.nodes)): p for p in placements}
        for placement in patterns.values():
            yield from self._locators[call, graph].sites(placement, self._ops.get(one.region, ()))

    def _sizes(self, region: Region) -> Sizes:
        samples = self._survey.trace.calls[region.occurrences[0].call].samples
        return samples[0].sizes if samples else {}

    def _objection(self, one: Replacement, region: Region) -> str | None:
        """It has won before, so a region at its floor is no reason to leave it untried."""
        source, site = self._old.bundle.sources[one.id], region.occurrences[0].site
        return self._survey.objection(region, Proposal(one.origin, site, source, "", "@triton.jit" in source, True))

    def _why_not(self, one: Replacement, findings: Findings) -> str:
        if tried := self._tried[one.id]:
            return self._why_lost(max(tried, key=lambda candidate: candidate.trial.failure is None), findings)
        if regions := self._regions[one.id]:
            return f"not tried: {self._objection(one, regions[0])}"
        ops = self._ops.get(one.region, ())
        region = f"its region ({', '.join(ops[:4])}{', ...' if len(ops) > 4 else ''})" if ops else "its region"
        if one.id in self._changed:
            return f"the ops of {region} occur only with other shapes, strides, dtypes, devices or constants"
        return f"{region} does not occur in the model's graphs"

    def _why_lost(self, candidate: Candidate, findings: Findings) -> str:
        timing, proofs = candidate.trial.timing, findings.proofs
        if failure := next((proof.dropped[candidate] for proof in proofs if candidate in proof.dropped), None):
            return why_dropped(failure)
        if timing is None:
            return candidate.outcome
        if rivals := self._rivals(candidate, findings):
            return f"{candidate.outcome}, and its place went to {', '.join(rivals)}"
        if timing.low <= 1 and self._session.options.speed_gate:
            return f"not faster: {candidate.outcome}"
        if candidate.prepared_bytes and self._survey.max_extra_memory is not None:
            return f"{candidate.outcome}, but its prepared weights do not fit --max-extra-memory"
        return f"{candidate.outcome}, but it cannot stand beside those that were kept"

    def _rivals(self, candidate: Candidate, findings: Findings) -> Sequence[str]:
        ours, kept = candidate.region.occurrences, [choice for proof in findings.proofs for choice in proof.kept]
        return sorted({c.candidate.id for c in kept if any(self._survey.overlap(a, b) for a in ours for b in c.places)})


def _at_sizes(source: str, sizes: Sizes) -> str:
    """With these as the defaults of `run`'s sizes, since a candidate is first tried at the new example's."""
    try:
        runs = [node for node in parsed(source).body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source  # gate 1 will say what is wrong
    lines, wanted = source.encode().splitlines(keepends=True), {SIZE_PREFIX + name: n for name, n in sizes.items()}
    for run in runs[:1]:
        positional = zip(reversed(run.args.args), reversed(run.args.defaults), strict=False)
        keywords = zip(reversed(run.args.kwonlyargs), reversed(run.args.kw_defaults), strict=True)
        for parameter, default in (*keywords, *positional):
            if parameter.arg in wanted and isinstance(default, ast.Constant):
                line, size = lines[default.lineno - 1], b"%d" % wanted[parameter.arg]
                lines[default.lineno - 1] = line[: default.col_offset] + size + line[default.end_col_offset :]
    return b"".join(lines).decode(errors="replace")
