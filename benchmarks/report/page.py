"""Fills each `<!-- generated: NAME -->` of docs/benchmarks.md, and draws its chart."""

import json
import re
from collections import Counter
from pathlib import Path

from benchmarks.jsonl import read_rows
from benchmarks.report import tables
from benchmarks.report.agents import agents_section
from benchmarks.report.chart import chart
from benchmarks.report.paper import paper_section
from benchmarks.report.serving import serving_section, untuned_section, workloads_section
from benchmarks.serving import workload_rows
from benchmarks.speed.rows import Row
from benchmarks.speed.sets import LEVELS, VARIANTS

ROOT = Path(__file__).parents[2]
_PLACE = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)


def render(root: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    results, page = root / "benchmarks/results", root / "docs/benchmarks.md"
    runs = {path.stem: rows for path in sorted(results.glob("runs/*.jsonl")) if (rows := _checked(path))}
    stitching = [json.loads(line) for line in (results / "stitching.jsonl").read_text().splitlines()]
    sections = {
        "sets": tables.sets_section(runs),
        "panel_builds": tables.panel_builds_section(runs),
        "serving": serving_section(runs),
        "untuned": untuned_section(runs),
        "workloads": workloads_section(read_rows(results / "workloads.jsonl", workload_rows.Row)),
        "agents": agents_section(runs),
        "paper": paper_section(runs),
        "modes": tables.modes_section(runs),
        "spot": tables.spot_section(runs),
        "machines": tables.machines_section(runs),
        "stitching": tables.stitching_section(stitching),
    }
    text = _PLACE.sub(lambda place: "\n\n".join([place[1], sections[place[2]], place[3]]), page.read_text())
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
    levels = {}
    for level, problems in LEVELS.items():
        if not (found := tables.complete(runs, problems, "float32")):
            raise SystemExit(f"No file in benchmarks/results/runs holds all of level {level}, which the chart shows.")
        levels[f"Level {level}"] = found[1]
    title = "Speedup over torch.compile with the rules alone: all of KernelBench, float32"
    return chart(levels, title, tables.provenance([row for rows in levels.values() for row in rows]))
