"""The page's time by launch. A build times the baseline's launches in place, and each replacement on its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kopt.bundle.schema import Bundle, GraphProfile, Launch, Placement, Timing
from kopt.bundle.sizes import describe
from kopt_cli import phrases
from kopt_cli.formatting import median, milliseconds, ops, plural
from kopt_cli.report.html.markup import Content, Html, bar, replacement_link, tag
from kopt_cli.report.summary import median_ms, region_timings

_MOST_ROWS = 12
_IN_PART, _STAYS = "Replaced in part", "Not replaced"  # no replacement's id has a capital


@dataclass
class _Row:
    name: Content
    note: str
    kind: str = "before"
    count: int = 0
    ms: float = 0.0


def launches(bundle: Bundle) -> list[Html]:
    charts = [chart for index in range(len(bundle.stitch.calls)) if (chart := _call(bundle, index))]
    if not charts:
        return []
    key = [tag("p", tag("span.swatch.before"), tag("b", "Before: "), "torch.compile's launches, timed in the model.")]
    if bundle.stitch.replacements:
        text = (
            "each replacement, timed on its region alone. The stitched model is timed only as a whole, so these "
            "need not add up to the times above."
        )
        key.append(tag("p", tag("span.swatch.after"), tag("b", "After: "), text))
    scope = "Each is device time on the machine that built the bundle, summed over one call."
    if not bundle.build.profiles:
        scope += " This bundle records only the launches that were displaced."
    return [*key, tag("p.dim", scope), *charts]


def _call(bundle: Bundle, index: int) -> Html | None:
    groups = _groups(bundle, index)
    if not groups:
        return None
    most = max(row.ms for rows in groups.values() for row in rows)
    titles = {_IN_PART: (_IN_PART, tag("span.dim", ": Inductor compiles their other ops anew")), _STAYS: _STAYS}
    parts = []
    for name in sorted(groups, key=lambda name: (name in titles, name == _STAYS, -sum(row.ms for row in groups[name]))):
        title = titles.get(name) or ("Replaced by ", replacement_link(name))
        before = sorted((row for row in groups[name] if row.kind == "before"), key=lambda row: -row.ms)
        lines = [_line(row, most) for row in before]
        if rest := before[_MOST_ROWS:]:
            more = f"{plural(len(rest), 'more row')}, taking {milliseconds(sum(row.ms for row in rest))}"
            lines[_MOST_ROWS:] = [tag("details", tag("summary", more), lines[_MOST_ROWS:])]
        after = (_line(row, most) for row in groups[name] if row.kind == "after")
        parts.append(tag("div.group", tag("h4", title), lines, after))
    sizes = next((describe(profile.sizes) for profile in bundle.build.profiles if profile.call == index), "")
    inputs = f"at {sizes}" if sizes else phrases.call_in_words(bundle.stitch.calls[index], 2)
    return tag("article", tag("h3", f"Call {index} ", tag("code.dim", inputs)), parts)


def _line(row: _Row, most: float) -> Html:
    name = tag("div", row.name, f" \u00d7 {row.count}" * (row.count > 1), tag("div.dim", row.note))
    return tag("div.launch", name, bar(row.kind, row.ms, most), tag("span.number", milliseconds(row.ms)))


def _groups(bundle: Bundle, index: int) -> dict[str, list[_Row]]:
    """Each launch once: under the replacement that takes all its ops, or with those that stay, whole or in part."""
    profiles = {profile.graph: profile for profile in bundle.build.profiles if profile.call == index}
    replaced_ops = {decision.replacement: decision.ops for decision in bundle.build.decisions}
    rows = defaultdict[str, dict[object, _Row]](dict)
    sites = Counter[str]()

    def add(group: str, key: object, blank: _Row, count: int, ms: float) -> None:
        row = rows[group].setdefault(key, blank)
        row.count += count
        row.ms += ms

    for number, graph in enumerate(bundle.stitch.calls[index].graphs):
        profile = profiles.get(number) or GraphProfile(index, number, 1, 0, 0.0, ())
        takers = defaultdict[Launch, list[Placement]](list)
        for placement in graph.placements:
            sites[placement.replacement] += profile.runs
            for launch in placement.displaces:
                takers[launch].append(placement)
        listed = list((Counter(profile.launches) | Counter(takers.keys())).elements())
        for launch in listed:
            group, note = _fate(launch, takers.get(launch, []), replaced_ops)
            blank = _Row(tag("code", launch.name), note)
            add(group, (launch.name, note), blank, profile.runs, launch.ms * profile.runs)
        if (unlisted := profile.count - len(listed)) > 0:
            blank = _Row("Smaller launches", "too many for the bundle to list")
            add(_STAYS, None, blank, unlisted * profile.runs, (profile.ms - sum(x.ms for x in listed)) * profile.runs)
    for name, row in _after(sites, region_timings(bundle)):
        rows[name][None] = row
    return {name: list(found.values()) for name, found in rows.items()}


def _fate(launch: Launch, takers: list[Placement], replaced_ops: dict[str | None, tuple[str, ...]]) -> tuple[str, str]:
    note = ": ".join(filter(None, ("library call" if launch.kind == "vendor" else launch.kind, ops(launch.ops))))
    if not takers:
        return _STAYS, note
    # A launch's nodes include views, which a region may leave out, so its ops have a say too.
    left = Counter(launch.ops) - Counter(op for taker in takers for op in replaced_ops.get(taker.replacement, ()))
    if not left or set(launch.nodes) <= {node for taker in takers for node in taker.nodes}:
        return max(takers, key=lambda taker: len(set(taker.nodes) & set(launch.nodes))).replacement, note
    return _IN_PART, f"{note}; leaves {ops(list(left.elements()))}"


def _after(sites: Counter[str], timings: dict[str, Timing]) -> Iterator[tuple[str, _Row]]:
    for name, count in sites.items():
        if (timing := timings.get(name)) and (ms := median_ms(timing.kopt_ms)) is not None:
            each = " each" * (count > 1)
            note = f"{milliseconds(ms)}{each}, against {median(timing.baseline_ms)} for Inductor's code alone"
            yield name, _Row("The replacement, alone", note, "after", count, ms * count)
