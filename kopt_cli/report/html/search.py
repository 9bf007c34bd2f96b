"""The page's account of the search: each region's fate, and the tree of its candidates."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kopt.bundle.schema import Bundle, Decision, Tried
from kopt_cli import phrases
from kopt_cli.formatting import milliseconds, ops, plural
from kopt_cli.report.html.markup import Content, Html, badge, replacement_link, table, tag

_MEANINGS = {
    "kept": "in the bundle",
    "unused": "passed gates 1 and 2, but not chosen",
    "slower": "not faster than Inductor on its region",
    "dropped": "passed on its region, then fell at a later gate",
    "failed": "did not pass gates 1 and 2",
    "unfinished": "cut short",
}
_MOST_DEPTH = 12
_MOST_ROWS = 20


def search(bundle: Bundle) -> list[Html]:
    build = bundle.build
    parts = [tag("p", note) for note in (*build.notes, *phrases.llm_use(build.llm))]
    if build.tried:
        parts.append(_trees(bundle))
    elif build.decisions:
        absent = "No candidate was tried." if build.profiles else "This bundle records no search tree."
        parts.append(tag("p.dim", absent))
    if build.decisions:
        method = (
            "Time is the region's share of torch.compile's launches, at all its sites. Regions overlap, so the "
            "times do not add up. The floor is an estimate from the machine's measured bandwidth and arithmetic rate."
        )
        first, rest = build.decisions[:_MOST_ROWS], build.decisions[_MOST_ROWS:]
        more = (
            tag("details", tag("summary", plural(len(rest), "more region")), _regions(bundle, rest)) if rest else None
        )
        parts.append(tag("article", tag("h3", "Every region"), tag("p.dim", method), _regions(bundle, first), more))
    return parts


def _regions(bundle: Bundle, decisions: Sequence[Decision]) -> Html:
    rows = []
    for one in decisions:
        link = (replacement_link(one.replacement), " ") if one.replacement in bundle.sources else None
        times = milliseconds(one.ms), milliseconds(one.floor_ms)
        where = tag("div.dim", tag("code.id", one.region[:8]), f", {plural(one.count, 'site')}")
        rows.append(((ops(one.ops), where), (link, one.reason), *times))
    return table(("Region", "Outcome", "Time", "Floor"), rows, [2, 3])


def _trees(bundle: Bundle) -> Html:
    tried, names = bundle.build.tried, {one.region: ops(one.ops) for one in bundle.build.decisions}
    roots, children = defaultdict[str, list[int]](list), defaultdict[int, list[int]](list)
    depths: list[int] = []
    for i, one in enumerate(tried):
        # Only an earlier entry can be a parent, so that no bundle can make a cycle.
        parent = one.parent if one.parent is not None and 0 <= one.parent < i else None
        if parent is not None and depths[parent] == _MOST_DEPTH:
            parent = None
        depths.append(0 if parent is None else depths[parent] + 1)
        (roots[one.region] if parent is None else children[parent]).append(i)

    def tree(numbers: list[int]) -> Html | None:
        items = [tag("li", _candidate(bundle, i), tree(children[i])) for i in numbers]
        return tag("ul.tree", items) if items else None

    counts = Counter[str](one.outcome for one in tried)
    key = (tag("div", badge(name), f"{counts[name]} {text}") for name, text in _MEANINGS.items() if name in counts)
    groups = (
        tag(
            "div.group",
            tag("h4", "Region ", tag("code", region[:8]), " ", tag("span.dim", names.get(region))),
            tree(top),
        )
        for region, top in roots.items()
    )
    caption = "Each candidate stands under the one that it started from. Speedups are on the region alone."
    title = tag("h3", plural(len(tried), "candidate"))
    return tag("article", title, tag("p.dim", caption), tag("div.legend", key), groups)


def _candidate(bundle: Bundle, number: int) -> Html:
    one = bundle.build.tried[number]
    speedup = None if one.speedup is None else tag("b", f"{one.speedup:.2f}x ")
    line = badge(one.outcome), speedup, one.direction or one.summary, " ", tag("span.dim", _provenance(one, number))
    link = tag("p", replacement_link(one.id)) if one.id in bundle.sources else None
    texts = [("Plan", one.plan), ("Summary", one.summary if one.direction else ""), ("Outcome", one.detail)]
    texts += [(f"Attempt {n}", text) for n, text in enumerate(one.rejected, 1)]
    more: list[Content] = [(tag("div.dim", name), tag("pre.prose", text)) for name, text in texts if text]
    return tag("details.result", tag("summary", line), more, link) if more or link else tag("div.result", line)


def _provenance(one: Tried, number: int) -> str:
    words = [f"#{number} {one.origin}"]
    words += [f"from #{one.parent}"] * (one.parent is not None) + [f"iteration {one.iteration}"] * bool(one.iteration)
    words += [plural(len(one.rejected), "failed attempt")] * bool(one.rejected)
    return ", ".join(words)
