"""The tables of docs/benchmarks.md, as Markdown. A run is the rows of one results file."""

import html
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.speed.rows import FAILURES, Row
from benchmarks.speed.sets import CONSTANT, LEVELS, MODELS, PANELS, SETS, VARIANTS

Runs = Mapping[str, Sequence[Row]]

PAPER_SPEEDUPS = {1: "1.40x", 2: "1.15x", 3: "1.07x"}
# Each set's title, problems and variant, and the paper's figure for it.
_HEADLINES = [
    *(
        (f"Panel, level {level}", problems, variant, "")
        for variant in ("float32", "tf32", "vendor-keep")
        for level, problems in PANELS.items()
    ),
    *((f"Level {level}", problems, "float32", PAPER_SPEEDUPS[level]) for level, problems in LEVELS.items()),
    ("Resized", SETS["resized"], "float32", ""),
    ("Real models", MODELS, "bf16", ""),
]


def complete(runs: Runs, problems: Sequence[str], variant: str) -> tuple[str, list[Row]] | None:
    """The last run that holds the whole set. A part of a set could flatter it, so it gives no figure."""
    for name in sorted(runs, reverse=True):
        rows = {row.problem: row for row in runs[name] if row.variant == variant}
        if rows.keys() >= set(problems):
            return name, [rows[problem] for problem in problems]
    return None


def latest(runs: Runs) -> dict[tuple[str, str], Row]:
    """The last row of each problem and variant."""
    return {(row.problem, row.variant): row for name in sorted(runs) for row in runs[name]}


def figures(rows: Sequence[Row]) -> list[float | None]:
    """The geomean, the median, and the geomean without the top five and without constant outputs."""
    speedups = sorted(row.speedup for row in rows)
    varying = [row.speedup for row in rows if not (row.blind or row.problem in CONSTANT)]
    return [_geomean(speedups), statistics.median(speedups), _geomean(speedups[:-5]), _geomean(varying)]


def sets_section(runs: Runs) -> str:
    lines, failures = [], []
    for title, problems, variant, paper in _HEADLINES:
        cells = ["Not run", *[""] * 6]
        if found := complete(runs, problems, variant):
            name, rows = found
            counts = Counter(row.outcome for row in rows)
            outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
            builds = [row.build_s for row in rows if row.cold and row.build_s]
            median = f"{statistics.median(builds):.0f} s" if 2 * len(builds) > len(rows) else ""
            cells = [*map(times, figures(rows)), outcomes, median, escaped(name)]
            failures += [row for row in rows if row.outcome in (*FAILURES, "slower")]
        lines.append([f"{title} ({len(problems)})", VARIANTS[variant].title, *cells, paper])
    head = ["Set", "Variant", "Geomean", "Median", "Without top five", "Without constants", "Outcomes"]
    text = table([*head, "Median cold build", "Run", "Paper"], lines)
    if failures:
        listed = {(row.problem, VARIANTS[row.variant].title, row.outcome, escaped(row.cause)): 0 for row in failures}
        text += "\n\n" + table(["Problem", "Variant", "Outcome", "Cause"], listed)
    return text


def panel_builds_section(runs: Runs) -> str:
    """A problem without a cold build counts as endless, so a part of the panel cannot flatter the median."""
    panel, rows = (
        SETS["panel"],
        (row for name in sorted(runs) for row in runs[name] if row.variant in ("float32", "build")),
    )
    built = {row.problem: row.busy_s for row in rows if row.problem in panel and row.cold and row.busy_s}
    median = statistics.median(built.get(problem, math.inf) for problem in panel)
    if median == math.inf:
        return "The panel has too few cold builds for a median."
    if len(built) == len(panel):
        return f"The panel's median cold build is {median:.0f} s."
    return (
        f"The panel's median cold build is at most {median:.0f} s. "
        f"{len(built)} of its {len(panel)} problems were built, and the others count as slower than all of those."
    )


def modes_section(runs: Runs) -> str:
    """Of each case's last row in each mode."""
    sets = {"KernelBench": (SETS["modes"], "float32", "live"), "bf16 models": (MODELS, "bf16", "bf16-live")}
    lines, last = [], latest(runs)
    for title, (problems, *variants) in sets.items():
        if not all((problem, variant) in last for problem in problems for variant in variants):
            continue
        modes = [[last[problem, variant] for problem in problems] for variant in variants]
        for rows in zip(*modes, strict=True):
            commits = " and ".join(row.machine.commit or "unknown" for row in rows)
            lines.append([rows[0].problem, *_modes(*(row.speedup for row in rows)), ", ".join(rows[0].rules), commits])
        means = (statistics.geometric_mean(row.speedup for row in rows) for rows in modes)
        lines.append([f"**{title}, geomean**", *_modes(*means), "", ""])
    head = ["Case", "Frozen", "Live", "Live over frozen", "Rules in the frozen bundle", "Commits"]
    return table(head, lines) if lines else "The two modes have not been timed."


def _modes(frozen: float, live: float) -> list[str]:
    return [times(frozen), times(live), f"{live / frozen:.0%}"]


def spot_section(runs: Runs) -> str:
    lines = []
    for name, rows in sorted(runs.items()):
        routine = {row.problem: row for row in rows if row.variant in ("float32", "bf16")}
        for full in (row for row in rows if row.variant == "full"):
            if (row := routine.get(full.problem)) and row.times and full.times:
                both = [milliseconds(row.times.baseline_ms), milliseconds(full.times.baseline_ms)]
                lines.append([row.problem, *both, times(row.speedup), times(full.speedup), escaped(name)])
    head = ["Problem", "torch.compile", "In the full mode", "Speedup", "In the full mode", "Run"]
    return table(head, lines) if lines else "The spot check has not been run."


def machines_section(runs: Runs) -> str:
    lines = [
        [escaped(name), len(rows), provenance(rows), max(row.side_by_side for row in rows)]
        for name, rows in sorted(runs.items())
    ]
    return table(["Run", "Cases", "Machine and commit", "Most builds at once"], lines)


def stitching_section(rows: Sequence[Mapping[str, Any]]) -> str:
    names = {"softmax": "Triton softmax", "linear": "`addmm` on prepared weights"}
    lines = []
    for row in sorted(rows, key=lambda row: list(names).index(row["replacement"])):
        cells = [names[row["replacement"]], "No" if row["mode"] == "default" else "Yes"]
        for way in ("single", "burst"):
            cells += [f"{row[f'{way}_baseline_us']:.0f} us", f"{row[f'{way}_cost_percent']}%"]
        lines.append(cells)
    return table(["Replacement", "CUDA graphs", "One call", "Cost", "Back to back", "Cost"], lines)


def provenance(rows: Sequence[Row]) -> str:
    commits: dict[str, list[str]] = {}
    for one in dict.fromkeys(row.machine for row in rows):
        machine = f"{one.card}, {one.cores} cores, torch {one.torch}, Triton {one.triton}"
        commits.setdefault(machine, []).append(one.commit or "unknown")

    def named(ids: list[str]) -> str:
        return f"commit {' and '.join(ids)}" if len(ids) <= 2 else f"{len(ids)} commits, which the data file names"

    return "; ".join(f"{machine}, {named(ids)}" for machine, ids in commits.items())


def _geomean(values: Sequence[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _digits(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def times(value: float | None) -> str:
    return f"{_digits(value)}x" if value else ""


def milliseconds(value: float) -> str:
    return f"{value:.3f} ms" if value < 1 else f"{_digits(value)} ms"


def escaped(words: str) -> str:
    """An error's words stay words in a table."""
    return re.sub(r"[\\|`*\[\]]|(?<!\w)_", r"\\\g<0>", html.escape(" ".join(words.split()), quote=False))


def table(head: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    first, *rest = ("| " + " | ".join(map(str, cells)) + " |" for cells in (head, *lines))
    return "\n".join([first, "|---" * len(head) + "|", *rest])
