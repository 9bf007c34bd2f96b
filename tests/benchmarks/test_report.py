"""The published tables and chart, and the arithmetic behind them."""

import shutil
from xml.etree import ElementTree

import pytest

from benchmarks.jsonl import append_row, read_rows
from benchmarks.report import tables
from benchmarks.report.chart import chart
from benchmarks.report.page import ROOT, render
from benchmarks.report.paper import PAPER, paper_section
from benchmarks.speed.rows import Machine, Row, Times, classify
from benchmarks.speed.sets import LEVELS, PANELS, SETS

MACHINE = Machine("A card", 16, "2.11", "3.6", "abc1234")


def row(problem, speedup=2.0, **fields):
    times = Times(speedup, 1.0, speedup, (speedup, speedup), 0)
    given = {"variant": "float32", "outcome": "optimised", "rules": ("a",), "times": times, "machine": MACHINE}
    return Row(problem=problem, **given | fields)


def line(text, start):
    return next(one for one in text.splitlines() if one.startswith(start))


def test_the_docs_are_what_the_data_gives():
    for path, content in render(ROOT).items():
        assert path.read_text() == content, "Run: python -m benchmarks.report"


@pytest.mark.parametrize(
    ("replaced", "speedup", "outcome"),
    [(True, 1.04, "optimised"), (True, 1.02, "matched"), (True, 0.96, "slower"), (False, 1.2, "fallback")],
)
def test_an_outcome_follows_from_the_fresh_timing(replaced, speedup, outcome):
    assert classify(replaced, speedup) == outcome


def test_kept_baselines_failures_and_time_outs_count_as_one_and_a_loss_as_measured():
    rows = [row("1-1", 9.0, outcome=outcome) for outcome in ("failed", "timeout")]
    rows += [row("1-1", 1.02, outcome="fallback", rules=()), row("1-1", 0.5, outcome="slower")]
    assert [one.speedup for one in rows] == [1, 1, 1, 0.5]


def test_the_four_figures_of_a_set():
    rows = [row(f"2-{n}", 4.0) for n in (1, 2, 3)] + [row("2-23", 256.0), row("2-5", 16.0, blind=True)]
    rows += [row("2-6", outcome="failed"), row("2-7", 0.25, outcome="slower"), row("2-8", 1.0)]
    assert tables.figures(rows) == pytest.approx([4, 4, 0.25 ** (1 / 3), 16 ** (1 / 6)])


def test_a_set_gets_a_figure_only_from_the_last_run_that_holds_all_of_it():
    whole = [row(problem) for problem in PANELS[3]]
    halves = {"a": whole[:5], "b": whole[5:]}
    assert "Not run" in line(tables.sets_section(halves), "| Panel, level 3 (10) | float32")
    runs = halves | {"0": [row(problem, 3.0) for problem in PANELS[3]], "1": whole}
    text = tables.sets_section(runs)
    assert "| 2.00x | 2.00x | 2.00x | 2.00x | 10 optimised |" in line(text, "| Panel, level 3 (10) | float32")
    assert "Not run" in line(text, "| Panel, level 3 (10) | TF32")


def test_failures_are_listed_and_their_words_stay_text():
    rows = [row(problem) for problem in PANELS[3][1:]] + [row("3-2", outcome="failed", cause="a | <b>\n[c](d)")]
    assert line(tables.sets_section({"a": rows}), "| 3-2 ") == r"| 3-2 | float32 | failed | a \| &lt;b&gt; \[c\](d) |"


def test_the_papers_counts_add_up_to_its_levels_and_totals():
    counts = {level: (optimised, matched, sum(why.values())) for level, (optimised, matched, why, _) in PAPER.items()}
    assert {level: sum(three) for level, three in counts.items()} == {level: len(LEVELS[level]) for level in LEVELS}
    assert [sum(column) for column in zip(*counts.values(), strict=True)] == [94, 58 + 13, 85]


def test_a_whole_level_stands_beside_the_papers_with_its_causes_and_hours():
    reasons = [
        "relu: at its floor",
        "addmm: could save under 0.5% of the time",
        "mm: rule:split_matmul failed the speed gate: 0.99x",
        "mm: rule:split_matmul: failed the region gate: rho 30",
        "sort: no rule applies",
        "mm: <b>",
    ]
    odd = [{"outcome": "fallback", "cause": reason} for reason in reasons]
    odd += [{"outcome": outcome} for outcome in ("matched", "slower", "failed", "timeout")]
    rows = [row(problem, device_s=36.0, **(odd[i] if i < len(odd) else {})) for i, problem in enumerate(LEVELS[3])]
    causes = "2 little to save, 1 not faster, 1 failed a correctness gate, 1 no rule applies, 1 other"
    assert line(paper_section({"a": rows}), "| 3 | kopt") == f"| 3 | kopt | 40 | 1 | 6: {causes} | 3 | 0.50 |"
    assert "Not run" in line(paper_section({"a": rows[1:]}), "| 3 | kopt")
    assert "Not recorded" in line(paper_section({"a": [row("3-1"), *rows[1:]]}), "| 3 | kopt")


def test_the_modes_are_compared_by_the_last_row_of_each_case():
    def run(speedup, variant):
        return [row(name, speedup, variant=variant) for name in SETS["models"]]

    runs = {"a": run(2.0, "bf16") + run(1.5, "bf16-live"), "b": run(3.0, "bf16")}
    runs["c"] = [row("vit", 0.9, variant="bf16-live", outcome="slower", rules=())]
    assert line(tables.modes_section(runs), "| bert ") == "| bert | 3.00x | 1.50x | 50% | a | abc1234 and abc1234 |"
    assert line(tables.modes_section(runs), "| vit ").startswith("| vit | 3.00x | 0.90x | 30% |")
    assert "not been timed" in tables.modes_section({"a": run(1.5, "bf16-live")[1:], "b": run(3.0, "bf16")})


def test_a_spot_check_pairs_rows_of_one_run():
    full = row("1-2", 1.5, variant="full")
    assert "not been run" in tables.spot_section({"a": [row("1-2")], "b": [full]})
    assert "| 1-2 | 2.00 ms | 1.50 ms | 2.00x | 1.50x |" in tables.spot_section({"a": [row("1-2"), full]})


def test_upright_bars_are_sorted_within_their_level_and_a_loss_points_down():
    levels = {"One": [row("a", 2.0), row("<b>", 8.0)], "Two": [row("c", 0.5, outcome="slower")]}
    svg = chart(levels, "a & b", "")
    bars = ElementTree.fromstring(svg).findall("{*}rect")[1:]
    assert [bar.find("{*}title").text for bar in bars] == ["<b>: 8.00x", "a: 2.00x", "c: 0.50x"]
    eight, two, half = ({key: float(bar.get(key)) for key in ("x", "y", "height")} for bar in bars)
    assert eight["height"] == pytest.approx(3 * two["height"], abs=0.3)
    assert half["y"] == pytest.approx(two["y"] + two["height"], abs=0.2)
    assert eight["x"] < two["x"] < half["x"] and "One: 4.00x" in svg


def test_the_chart_needs_whole_levels_and_a_repeated_row_is_refused(tmp_path):
    shutil.copytree(ROOT / "benchmarks/results", tmp_path / "benchmarks/results")
    for published in (tmp_path / "benchmarks/results/runs").iterdir():
        published.unlink()
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/benchmarks.md", tmp_path / "docs")
    results = tmp_path / "benchmarks/results/runs/zz.jsonl"
    for problem in SETS["panel"]:
        append_row(results, row(problem))
    with pytest.raises(SystemExit, match="all of level 1"):
        render(tmp_path)
    for problem in {*LEVELS[1], *LEVELS[2], *LEVELS[3]} - {*SETS["panel"]}:
        append_row(results, row(problem))
    page, svg = render(tmp_path).values()
    assert "abc1234" in svg and "commit abc1234" in page
    assert "all of KernelBench" in svg and svg.count("<title>") == 250
    append_row(results, row("1-2", 9.0))
    with pytest.raises(SystemExit, match="2 rows for 1-2"):
        render(tmp_path)


def test_a_damaged_line_is_named_and_costs_no_other_row(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_text('{"problem": "1-')
    append_row(path, row("1-2"))
    with pytest.raises(SystemExit, match="Line 1 of"):
        read_rows(path, Row)
    path.write_text(path.read_text().partition("\n")[2])
    assert read_rows(path, Row) == [row("1-2")]
