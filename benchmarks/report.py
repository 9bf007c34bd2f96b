"""Writes the tables of docs/benchmarks.md and its chart from benchmarks/results.

python -m benchmarks.report
"""

import json
from collections import Counter
from pathlib import Path

from benchmarks import tables
from benchmarks.chart import chart, levels_chart
from benchmarks.paper import paper_section
from benchmarks.rows import Row, read_rows
from benchmarks.sets import LEVELS, SETS, VARIANTS

ROOT = Path(__file__).parents[1]
_END = "<!-- end -->"
_TITLE = "Speedup over torch.compile with the rules alone"


def render(root: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    results, page = root / "benchmarks/results", root / "docs/benchmarks.md"
    runs = {path.stem: rows for path in sorted(results.glob("runs/*.jsonl")) if (rows := _checked(path))}
    if not runs:
        raise SystemExit(f"{results}/runs holds no results. Put a benchmark's results file there.")
    stitching = [json.loads(line) for line in (results / "stitching.jsonl").read_text().splitlines()]
    sections = {
        "sets": tables.sets_section(runs),
        "paper": paper_section(runs),
        "modes": tables.modes_section(runs),
        "spot": tables.spot_section(runs),
        "machines": tables.machines_section(runs),
        "stitching": tables.stitching_section(stitching),
    }
    text = page.read_text()
    for name, section in sections.items():
        before, start, rest = text.partition(f"<!-- generated: {name} -->")
        if _END not in rest:
            raise SystemExit(f"{page} has no place for a table. Put back <!-- generated: {name} --> and {_END}.")
        text = f"{before}{start}\n\n{section}\n\n{rest[rest.index(_END) :]}"
    return {page: text, page.with_suffix(".svg"): _chart(runs)}


def _checked(path: Path) -> list[Row]:
    rows = read_rows(path, Row)
    for (problem, variant), count in Counter((row.problem, row.variant) for row in rows).items():
        if variant not in VARIANTS:
            raise SystemExit(f"{path} has the unknown variant {variant!r}. Known: {', '.join(VARIANTS)}.")
        if count > 1:
            raise SystemExit(f"{path} has {count} rows for {problem} in {variant}. Give each run a file of its own.")
    return rows


def _chart(runs: tables.Runs) -> str:
    """The first that is complete of all three levels, the panel, and the last run's first variant."""
    whole = {level: tables.complete(runs, problems, "float32") for level, problems in LEVELS.items()}
    levels = {f"Level {level}": found[1] for level, found in whole.items() if found}
    if len(levels) == len(LEVELS):
        provenance = tables.provenance([row for rows in levels.values() for row in rows])
        return levels_chart(levels, f"{_TITLE}: all of KernelBench, float32", provenance)
    if found := tables.complete(runs, SETS["panel"], "float32"):
        what, rows = "the panel", found[1]
    else:
        last = runs[max(runs)]
        rows = [row for row in last if row.variant == last[0].variant]
        what = f"{len(rows)} chosen problems"
    return chart(rows, f"{_TITLE}: {what}, {VARIANTS[rows[0].variant].title}", tables.provenance(rows))


if __name__ == "__main__":
    for path, content in render(ROOT).items():
        path.write_text(content)
