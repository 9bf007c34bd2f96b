"""The published tables and chart, and the arithmetic behind them."""

import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import tables
from benchmarks.chart import chart
from benchmarks.report import ROOT, render
from benchmarks.rows import Machine, Row, Times, append_row, classify, read_rows
from benchmarks.sets import PANELS, SETS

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


def test_a_spot_check_pairs_rows_of_one_run():
    full = row("1-2", 1.5, variant="full")
    assert "not been run" in tables.spot_section({"a": [row("1-2")], "b": [full]})
    assert "| 1-2 | 2.00 ms | 1.50 ms | 2.00x | 1.50x |" in tables.spot_section({"a": [row("1-2"), full]})


def test_bars_are_logarithmic_and_a_loss_points_left():
    svg = chart([row("<a>", 4.0), row("b", 2.0), row("c", 0.5, outcome="slower")], "a & b", "")
    four, two, half = (bar.attrib for bar in ElementTree.fromstring(svg).findall("{*}rect")[1:])
    assert float(four["width"]) == pytest.approx(2 * float(two["width"]), abs=0.2)
    assert float(half["x"]) + float(half["width"]) == pytest.approx(float(two["x"]), abs=0.2)


def test_a_complete_panel_takes_over_the_chart_and_a_repeated_row_is_refused(tmp_path):
    shutil.copytree(ROOT / "benchmarks/results", tmp_path / "benchmarks/results")
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/benchmarks.md", tmp_path / "docs")
    results = tmp_path / "benchmarks/results/runs/zz.jsonl"
    for problem in SETS["panel"]:
        append_row(results, row(problem))
    page, svg = render(tmp_path).values()
    assert "the panel" in svg and "abc1234" in svg and "commit abc1234" in page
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
