"""`kopt report`, on bundles with made-up figures."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import msgspec
import pytest
from bundles import ENVIRONMENT, TIMING, sample_bundle, sample_gates
from msgspec.structs import replace

from kopt.bundle.schema import (
    Argument,
    BlockProfile,
    Bound,
    BuildRecord,
    Bundle,
    Displaced,
    Evidence,
    GateResult,
    GraphProfile,
    Launch,
    LlmUse,
    RegionCost,
    Stitch,
    StitchedGraph,
    TensorType,
    Timing,
    Tried,
)
from kopt.bundle.writer import write_bundle

ROOT = Path(__file__).parents[2]
HOSTILE = (
    "EVIL</pre></title><script>alert(1)</script>\"'><img src=x onerror=alert(1)>&amp;<!-- | \\| `` ` @octocat #1 "
    "[a](https://example.invalid) **b** \u202e\u2066\u200f\x1b[2J\x00\u2028\r\n\n# EVIL\\"
)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(text)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)

    def between(self, start, end):
        return self.text.rpartition(start)[2].partition(end)[0]


@pytest.fixture
def report(kopt, tmp_path):
    """A bundle's page, its Markdown and its JSON."""

    def make(bundle):
        write_bundle(bundle, path := tmp_path / "model.kopt")
        done = kopt("report", path, "-o", tmp_path / "r.html", "--json")
        assert done.code == 0
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        assert str(tmp_path) not in page
        return page, kopt("report", path, "--markdown").out, json.loads(done.out)

    return make


def recorded(text="words"):
    """A bundle with every optional field, and `text` in each one that is free."""
    bundle = sample_bundle(layers=1)
    (call,) = bundle.stitch.calls
    (placement,) = call.graphs[0].placements
    fused = Launch(f"fused {text}", "triton", 0.25, (3, 4), ("sum", text))
    placement = replace(placement, displaces=(placement.displaces[0], fused))
    launches = (*placement.displaces, Launch(f"stays {text}", "vendor", 3.0, (5,), (text,)))
    arguments = (Argument(text, TensorType((2,), (1,), text, text)), Argument(text, value=text))
    call = replace(call, arguments=arguments, graphs=(StitchedGraph(text, (placement,)),))
    (one,) = bundle.stitch.replacements
    one = replace(one, region=text, origin=text, summary=text, config={text: text}, autotune={text: 0})
    environment = replace(ENVIRONMENT, name=text, arch=text, torch=text, triton=text, precision={text: text})
    gates = (
        GateResult("region", "passed", text, "sum-first", timing=TIMING),
        GateResult("region", "passed", text, text, draws=(replace(sample_gates()[1].draws[0], name=text),), blind=True),
        GateResult("model", "passed", text, call=0),
        GateResult("speed", "passed", text, call=0, timing=TIMING, sizes={text: 1}),
    )
    kept, other = bundle.build.decisions
    decisions = (replace(kept, region=text, reason=text), replace(other, ops=(text,), reason=text, replacement=text))
    tried = (
        Tried(text, text, "unused", text, text, text, 1.5, None, 0, text, text, (text,)),
        Tried(text, text, "kept", "sum-first", text, speedup=2.0, parent=0),
    )
    profiles, displaced = (
        (GraphProfile(0, 0, 2, 5, 4.0, launches, {text: 8}),),
        {"sum-first": Displaced(text, {text: text})},
    )
    costs = RegionCost(text, 4, 3.0, 1.0), RegionCost(text, 2, 2.5, 0.0, overlaps=True, floor_known=False)
    blocks = BlockProfile(0, 0, (text,), 2, 3.5, 1.5, 0.5, costs), BlockProfile(0, 0, ("mm",), 1, 0.5, 0.5, 0.5, ())
    build = BuildRecord(decisions, (text,), LlmUse(text, 1, 2, 3, 4), profiles, displaced, tried, blocks)
    stitch = Stitch(text, {"mode": text, "options": {text: text}}, (call,), (one,))
    return Bundle(stitch, {"sum-first": f"# {text}"}, (Evidence(environment, 0, gates),) * 2, build)


def with_gates(bundle, *gates):
    return replace(bundle, evidence=(Evidence(ENVIRONMENT, 0, gates),))


def baseline_kept(bundle):
    calls = tuple(replace(call, graphs=()) for call in bundle.stitch.calls)
    bundle = replace(bundle, stitch=replace(bundle.stitch, calls=calls, replacements=()), sources={})
    return with_gates(bundle, GateResult("speed", "skipped", call=0))


def hostile_bundles():
    bundle = recorded(HOSTILE)
    return [bundle, baseline_kept(bundle), with_gates(bundle, GateResult("model", "failed", HOSTILE, call=0))]


def test_the_verdict_comes_first_and_the_sections_follow_in_order(report):
    html, markdown, found = report(recorded())
    page = Page(html)
    assert page.text.index("2.00x the speed of torch.compile") < page.text.index("Time by launch")
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    assert sections == ["blocks", "launches", "replacements", "gates", "search", "bundle"]
    assert markdown.startswith("### kopt: 2.00x the speed of torch.compile\n")
    assert (found["verdict"], found["speeds"][0]["baseline_ms"], found["speeds"][0]["kopt_ms"]) == ("faster", 2.0, 1.0)


def test_a_live_workloads_replayed_step_has_its_speed_reported_though_nothing_is_replaced(report):
    bundle = sample_bundle()
    stitch = replace(baseline_kept(bundle).stitch, workload=True, compile={"mode": "reduce-overhead"})
    live = replace(bundle.evidence[0].environment, device="cuda", frozen=False)
    bundle = replace(bundle, stitch=stitch, sources={}, evidence=(replace(bundle.evidence[0], environment=live),))
    assert report(bundle)[1].startswith("### kopt: 2.00x the speed of torch.compile")


ACCURATE = sample_gates()[:3]


@pytest.mark.parametrize(
    ("bundle", "verdict"),
    [
        (baseline_kept(sample_bundle()), "baseline"),
        (with_gates(sample_bundle(), *ACCURATE, GateResult("speed", "skipped", call=0)), "untimed"),
        (with_gates(sample_bundle(), *ACCURATE, GateResult("speed", "failed", call=0, timing=TIMING)), "failed"),
        (with_gates(sample_bundle(), sample_gates()[3]), "unproven"),
        (with_gates(sample_bundle(calls=2), *sample_gates(1)), "unproven"),
        (replace(sample_bundle(), evidence=()), "unproven"),
    ],
)
def test_no_speed_is_claimed_without_the_evidence_for_it(report, bundle, verdict):
    html, markdown, found = report(bundle)
    assert found["verdict"] == verdict and "the speed of" not in html + markdown
    assert found["headline"] in html and found["headline"] in markdown


def test_a_kept_baseline_says_why_at_the_top(report):
    html, markdown, _ = report(baseline_kept(sample_bundle()))
    assert "at its floor" in html.partition("</header>")[0] and "at its floor" in markdown


def test_the_headline_says_where_the_baseline_serves(report):
    bundle = sample_bundle(calls=2)
    first, second = bundle.stitch.calls
    argument = Argument("0", TensorType(("n",), (1,), "float32", "cuda"))
    calls = (replace(first, arguments=(argument,), bounds=(Bound("n", 2, 64),), least=16), replace(second, graphs=()))
    speeds = [
        GateResult("speed", "passed", call=0, timing=replace(TIMING, speedup=n / 10), sizes={"n": n}) for n in (16, 64)
    ]
    bundle = replace(bundle, stitch=replace(bundle.stitch, calls=calls))
    _, markdown, found = report(with_gates(bundle, *ACCURATE, *speeds, GateResult("speed", "skipped", call=1)))
    assert found["headline"] == "1.60x to 6.40x the speed of torch.compile, on 1 of 2 calls, at the larger sizes"
    assert "`n < 16` | - | - | baseline kept" in markdown and not found["warnings"]


def test_weaker_evidence_is_called_out_before_any_figure(report):
    gates = (*sample_gates(), GateResult("model", "passed", call=0, blind=True, sliced=True))
    html, markdown, _ = report(replace(sample_bundle(), evidence=(Evidence(ENVIRONMENT, 0, gates, 1e-4),)))
    for text in (Page(html).text, markdown):
        assert all(text.index(words) < text.index("2.00 ms") for words in ("tolerance 0.0001", "blind", "sliced"))


def test_each_launch_is_listed_once_under_its_fate_with_all_its_runs(report):
    chart = Page(report(recorded())[0]).between("Call 0 at words=8 Replaced by", "Replacements")
    assert re.fullmatch(
        r" sum-first extern_kernels.mm . 2 library call: mm 1.00 ms"
        r" The replacement, alone . 2 1.00 ms each, against 2.00 ms for Inductor's code alone 2.00 ms"
        r" Replaced in part .* fused words . 2 triton: sum, words; leaves words 500.0 us"
        r" Not replaced stays words . 2 library call: words 6.00 ms Smaller launches . 4 .* 500.0 us ",
        chart,
    )


def test_both_forms_show_the_blocks_with_their_regions(report):
    html, markdown, _ = report(recorded())
    for text in (Page(html).text, re.sub(r"[ |`]+", " ", markdown)):
        first, second = "2 x [words]: 3.50 ms (88% of the call), 2.00 ms above its floor", "1 x [mm]: 500.0 us (12%"
        rows = "words mm, sum 4 3.00 ms 1.00 ms", "words* mm, sum 2 2.50 ms unknown", "can enter no region 500.0 us"
        places = [text.index(words) for words in (first, *rows, second)]
        assert places == sorted(places) and "A region with * overlaps" in text


def test_a_bundle_from_before_the_optional_fields_reports_and_says_what_it_lacks(kopt, tmp_path):
    assert kopt("report", ROOT / "artifacts/linear-v1.kopt", "-o", tmp_path / "r.html").code == 0
    text = Page((tmp_path / "r.html").read_text(encoding="utf-8")).text
    for words in ("sm_90", "@triton", "only the launches that were displaced", "not record the displaced", "no search"):
        assert words in text


@pytest.mark.parametrize("bundle", hostile_bundles())
def test_a_bundle_s_text_stays_text_in_the_page(report, bundle):
    html = report(bundle)[0]
    page = Page(html)
    assert "<script>alert(1)</script>" in page.text and "\\u202e" in page.text and "<!--" not in html
    assert all(line.isprintable() for line in html.split("\n"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    anchors = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    for _, attributes in page.tags:
        assert not re.search("EVIL|alert", str(attributes)) and attributes.get("href", "#bundle") in anchors


@pytest.mark.parametrize("bundle", hostile_bundles())
def test_a_bundle_s_text_stays_in_code_spans_in_the_markdown(report, bundle):
    parser = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    markdown, plain = report(bundle)[1], msgspec.json.encode(bundle).replace(msgspec.json.encode(HOSTILE), b'"plain"')
    harmless = report(msgspec.json.decode(plain, type=Bundle))[1]
    outside = [re.sub("<code>.*?</code>", "", parser.render(text)) for text in (markdown, harmless)]
    assert outside[0] == outside[1] and "@octocat" in markdown
    assert all(line.isprintable() for line in markdown.split("\n"))


def test_a_huge_bundle_s_summary_fits_a_comment(report):
    bundle = recorded("long " * 200)
    many = tuple(replace(bundle.stitch.replacements[0], id=f"{'r' * 120}{i}") for i in range(100))
    stitch = replace(bundle.stitch, replacements=(*bundle.stitch.replacements, *many))
    sources, build = {one.id: "" for one in stitch.replacements}, replace(bundle.build, notes=bundle.build.notes * 99)
    build = replace(build, blocks=build.blocks[:1] * 99)
    markdown = report(Bundle(stitch, sources, bundle.evidence * 30, build))[1]
    assert len(markdown) < 65_536 and "And 76 more." in markdown


def test_odd_records_neither_crash_the_page_nor_lose_a_candidate(report):
    parents = [0, 99_999, -1, *range(2, 2000)]
    tried = tuple(Tried("a", "agent:executor", "failed", parent=parent) for parent in parents)
    build = BuildRecord(profiles=(GraphProfile(0, 0, 0, 9, -1.0, ()), GraphProfile(7, 7, 1, 0, 0.0, ())), tried=tried)
    gates = [replace(gate, timing=Timing((), (0.0,), 0.0, 0.0, 0.0)) for gate in sample_gates()]
    html, _, found = report(with_gates(replace(sample_bundle(), build=build), *gates))
    assert html.count("agent:executor") == len(parents) and found["verdict"] != "faster"


def test_where_each_form_goes(kopt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(sample_bundle(), "m.kopt")
    printed = kopt("report", "m.kopt", "--markdown").out
    assert json.loads(kopt("report", "m.kopt", "--markdown", "--json").out)["markdown"] == printed
    assert json.loads(kopt("report", "m.kopt", "--json").out)["written"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["m.kopt"]
    assert kopt("report", "m.kopt", "--markdown", "-o", "s.md").code == 0 and Path("s.md").read_text() == printed
    assert "Wrote report.html" in kopt("report", "m.kopt").out
    assert Path("report.html").read_bytes().startswith(b"<!doctype html>")


@pytest.mark.parametrize(
    ("bundle", "output", "words"),
    [
        ("m.kopt", "m.kopt", "would overwrite"),
        ("m.kopt", "r.html", "would overwrite"),
        ("m.kopt", "no/r.html", "no such file"),
        ("m.kopt", ".", "is a directory"),
        ("r.html", "r.html", "Cannot open the bundle"),
    ],
)
def test_a_bad_path_is_a_usage_error_and_loses_nothing(kopt, tmp_path, monkeypatch, bundle, output, words):
    monkeypatch.chdir(tmp_path)
    write_bundle(sample_bundle(), "m.kopt")
    Path("r.html").write_text("<!doctype html>\n<title>Somebody's own page</title>")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = kopt("report", bundle, "-o", output)
    assert (done.code, words in done.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_takes_the_place_of_an_empty_file_or_another_report(kopt, tmp_path):
    write_bundle(sample_bundle(), tmp_path / "m.kopt")
    (tmp_path / "r").touch()
    for form, opening in [((), "<!doctype"), (("--markdown",), "### kopt"), ((), "<!doctype")]:
        assert kopt("report", tmp_path / "m.kopt", *form, "-o", tmp_path / "r").code == 0
        assert (tmp_path / "r").read_text().startswith(opening)


def test_a_report_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kopt_cli", "report", "artifacts/linear-v1.kopt", "-o"]
    done = subprocess.run([*command, tmp_path / "r.html"], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "kopt_cli.report.html.page" in done.stderr and not re.search(
        r"\| +(torch|triton)$", done.stderr, re.MULTILINE
    )
