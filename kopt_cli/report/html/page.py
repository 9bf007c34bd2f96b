"""`kopt report`'s page. It has no script, and fetches nothing."""

import os
from importlib import resources

from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Bundle, Displaced, Launch
from kopt_cli import phrases
from kopt_cli.formatting import mebibytes, median, milliseconds, ops, plural, settings
from kopt_cli.report.html.blocks import blocks
from kopt_cli.report.html.gates import gates
from kopt_cli.report.html.launches import launches
from kopt_cli.report.html.markup import Content, Html, bar, code, facts, section, table, tag
from kopt_cli.report.html.search import search
from kopt_cli.report.summary import Replaced, Report, Speed, prepared_bytes, replacements

_STYLE = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
_HEAD = Html(f"""<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
{_STYLE}</style>""")
_MOST_OPEN = 3
_MOST_REASONS = 3


def page(opened: BundleFile, report: Report) -> str:
    bundle = opened.bundle
    parts = {
        "blocks": ("Time by block", blocks(bundle)),
        "launches": ("Time by launch", launches(bundle)),
        "replacements": ("Replacements", _replacements(bundle)),
        "gates": ("Gates", gates(bundle)),
        "search": ("Search", search(bundle)),
        "bundle": ("Bundle", _bundle(opened)),
    }
    parts = {anchor: part for anchor, part in parts.items() if part[1]}
    body = tag(
        "main",
        _verdict(bundle, report),
        tag("nav", (tag("a", title, href=f"#{anchor}") for anchor, (title, _) in parts.items())),
        (section(anchor, *part) for anchor, part in parts.items()),
    )
    head = tag("head", _HEAD, tag("title", f"kopt: {report.model}"))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _verdict(bundle: Bundle, report: Report) -> Html:
    machines = []
    for index, name in enumerate(report.machines):
        speeds = [speed for speed in report.speeds if speed.evidence == index]
        machines.append(
            (tag("h3", "Verified on " if index else "Built on ", name), tag("div.speeds", map(_speed, speeds)))
        )
    measured = any(speed.speedup is not None for speed in report.speeds)
    method = "The whole model: the median time of a call, host time included, with the two timed in turn."
    return tag(
        f"header.{report.verdict}",
        tag("p.dim", "kopt report for ", tag("code", report.model)),
        tag("h1", report.headline),
        (tag("p.warning", text) for text in report.warnings),
        machines,
        tag("p.dim", method) if measured else None,
        _figures(bundle) if bundle.stitch.replacements else _reasons(bundle),
    )


def _speed(speed: Speed) -> Html:
    label = tag("div", f"Call {speed.call} ", tag("code.dim", speed.inputs))
    if speed.speedup is None:
        return tag("div.speed", label, tag("div.dim", speed.note))
    sides = ("torch.compile", "before", speed.baseline_ms), ("kopt", "after", speed.kopt_ms)
    most = max(ms or 0 for *_, ms in sides)
    bars = (
        (tag("span", name), bar(kind, ms, most), tag("span.number", "-" if ms is None else milliseconds(ms)))
        for name, kind, ms in sides
    )
    interval = tag("span.dim", f" 95% interval {speed.low:.2f} to {speed.high:.2f} {speed.note}")
    return tag("div.speed", label, tag("div", tag("b", f"{speed.speedup:.2f}x"), interval), tag("div.pair", bars))


def _reasons(bundle: Bundle) -> Html:
    slowest = sorted(bundle.build.decisions, key=lambda one: -one.ms)[:_MOST_REASONS]
    rows = [(ops(one.ops), one.reason, milliseconds(one.ms)) for one in slowest]
    return table(("Slowest regions", "Why each stays", "Time"), rows, [2])


def _figures(bundle: Bundle) -> Html:
    found = [gate for each in bundle.evidence[:1] for gate in each.gates]
    sites = sum(len(graph.placements) for call in bundle.stitch.calls for graph in call.graphs)
    figures = [("Replacements", f"{len(bundle.stitch.replacements)}, at {plural(sites, 'site')}")]
    if found:
        figures.append(("Gates", phrases.tally(found)))
    if ratios := [x.rho for gate in found if gate.gate == "model" for x in gate.draws if x.rho is not None]:
        figures.append(("Model's worst error", f"{max(ratios):.3g} x the yardstick"))
    timings = [gate.timing for gate in found if gate.gate == "speed" and gate.timing]
    if peaks := [
        (t.kopt_peak_bytes, t.baseline_peak_bytes) for t in timings if t.kopt_peak_bytes and t.baseline_peak_bytes
    ]:
        ours, theirs = max(peaks)
        figures.append(("Peak memory", f"{mebibytes(theirs)} \u2192 {mebibytes(ours)}"))
    if prepared := prepared_bytes(found):
        figures.append(("Prepared weights", mebibytes(prepared)))
    return tag("div.figures", (tag("div", tag("div.dim", name), tag("b", value)) for name, value in figures))


def _replacements(bundle: Bundle) -> list[Html]:
    cards: list[Html] = []
    for one in replacements(bundle):
        name = one.replacement.id
        before = _displaced(one.sites[0].displaces if one.sites else (), bundle.build.displaced.get(name))
        after = tag("h4", "kopt: ", tag("code", f"kernels/{name}.py")), code(bundle.sources[name])
        sources = (
            tag("summary", "Source, beside what it displaced"),
            tag("div.beside", tag("div", before), tag("div", after)),
        )
        shown = tag("details", sources, **{"open": ""} if len(cards) < _MOST_OPEN else {})
        cards.append(tag("article", _about(one), shown, id=f"r-{name}"))
    return cards


def _about(replaced: Replaced) -> Content:
    one, timing, names = replaced.replacement, replaced.alone, ops(replaced.ops, 12)
    region = f"{one.region[:8]}{f' ({names})' if names else ''}, at {plural(len(replaced.sites), 'site')}"
    alone = None
    if timing:
        alone = f"{median(timing.baseline_ms)} \u2192 {median(timing.kopt_ms)}, {phrases.speedup(timing)}"
    rows = [("Origin", one.origin), ("Region", region), ("Timed alone", alone)]
    rows += [("Config", settings(one.config)), ("Autotune", settings(one.autotune))]
    return tag("h3", tag("code", one.id)), tag("p", one.summary), facts(rows)


def _displaced(found: tuple[Launch, ...], sources: Displaced | None) -> Content:
    rows = [(tag("code", launch.name), launch.kind, milliseconds(launch.ms)) for launch in found]
    parts = [
        tag("h4", "torch.compile: the launches of one site"),
        table(("Launch", "Kind", "In the model"), rows, [2]),
    ]
    if sources is None:
        return parts, tag("p.dim", "This bundle does not record the displaced source.")
    parts += [tag("h4", "The region's ops"), code(sources.region)]
    return parts, ((tag("h4", "Inductor: ", tag("code", name)), code(text)) for name, text in sources.kernels.items())


def _bundle(opened: BundleFile) -> Html:
    stitch = opened.bundle.stitch
    signer = opened.signed_by and f"Names the key {opened.signed_by}. This report does not check the signature."
    return facts(
        [
            ("File", f"{os.path.basename(opened.path)}, format {opened.format}"),
            ("SHA-256", tag("code", opened.sha256)),
            ("Signature", signer or "None"),
            ("torch.compile arguments", settings(stitch.compile) or "The defaults"),
            *((f"Call {i}", tag("code", phrases.call_in_words(call))) for i, call in enumerate(stitch.calls)),
        ]
    )
