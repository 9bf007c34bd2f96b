"""The results: one JSON line for each thing that was judged, and the tables that the docs show of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from benchmarks.gates.audit import Audit
from benchmarks.gates.cases import KINDS, TWINS
from benchmarks.gates.mutants import OPERATORS
from benchmarks.report.tables import table

RESULTS = Path(__file__).parents[1] / "results" / "gates.jsonl"

Part = Literal["correct", "wrong", "mutant", "command", "seeds", "speed"]


class Row(Struct, frozen=True, omit_defaults=True):
    """`gate` and `paper` name the gate that rejected it, if any. A row of many `runs` counts those `accepted`."""

    part: Part
    problem: str
    name: str
    machine: str
    kind: str = ""
    gate: str | None = None
    detail: str = ""
    paper: str | None = None
    audit: Audit | None = None
    runs: int = 0
    accepted: int = 0
    paper_accepted: int = 0

    @property
    def is_as_required(self) -> bool:
        if self.part == "seeds":
            return self.accepted == self.runs
        if self.part == "speed":
            return self.accepted <= self.runs / 100
        if self.part == "correct":
            return self.gate is None and self.paper is None
        return self.gate is not None or (self.audit is not None and self.audit.within_bounds)


def tables(rows: Sequence[Row]) -> list[str]:
    """In Markdown, for rows that hold each case once."""
    wrong, mutants = ([row for row in rows if row.part == part] for part in ("wrong", "mutant"))
    tried = {row.name for row in wrong}

    def of_cases(kind: str, kinds: Iterable[str]) -> tuple[object, ...]:
        own = [row for row in wrong if row.kind in kinds]
        left = sum(case.name not in tried for one in kinds for case in KINDS[one])
        return kind, len(own), sum(not row.gate for row in own), sum(not row.paper for row in own), left

    def of_mutants(kind: str, kinds: Iterable[str]) -> tuple[object, ...]:
        own = [row for row in mutants if row.kind in kinds and "CompilationError" not in row.detail]
        audits = [row.audit for row in own if row.audit]
        same, within = sum(x.same_bits for x in audits), sum(x.within_bounds for x in audits)
        rejected = [row for row in own if row.gate]
        counts = len(rejected), sum(not row.paper for row in rejected), same, within - same, len(audits) - within
        return kind, len(own), *counts

    def of_twin(name: str) -> tuple[object, ...]:
        own = [row for row in rows if (row.part, row.name) == ("seeds", name)]
        return f"`{name}`", sum(row.runs for row in own), sum(row.runs - row.accepted for row in own)

    return [
        table(
            ["Kind of wrong replacement", "Run", "Pass kopt's gates", "Pass the paper's", "Not run"],
            [*(of_cases(kind, [kind]) for kind in KINDS), of_cases("All", KINDS)],
        ),
        table(
            [
                "Mutation",
                "Compile",
                "Rejected",
                "Of those, pass the paper's",
                "Pass, same bits",
                "Pass, within the bounds",
                "Pass, beyond them",
            ],
            [*(of_mutants(kind, [kind]) for kind in OPERATORS), of_mutants("All", OPERATORS)],
        ),
        table(
            ["Correct twin", "Seeds", "Rejected"],
            map(of_twin, TWINS),
        ),
        table(
            ["Unchanged model", "Runs", "Pass gate 4", "Pass the paper's"],
            [(row.name, row.runs, row.accepted, row.paper_accepted) for row in rows if row.part == "speed"],
        ),
    ]
