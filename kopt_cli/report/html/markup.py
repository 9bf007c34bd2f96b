"""HTML in which every string is escaped unless `tag` made it."""

import html
import keyword
import re
from collections.abc import Iterable, Sequence

from kopt_cli.formatting import printable

_TOKEN = re.compile(
    r'(?P<comment>#.*)|(?P<string>"""[\s\S]*?(?:"""|\Z)|"[^"\n]*"?|\'[^\'\n]*\'?)|(?P<number>\d[\w.]*)|(?P<word>@?\w+)'
)


class Html(str):
    """Markup that is safe as it is."""


Content = str | None | Iterable["Content"]


def joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape("\n".join(map(printable, content.expandtabs(4).split("\n")))))
    return Html("".join(map(joined, content or ())))


def tag(name: str, *content: Content, **attributes: str) -> Html:
    """`name` may end in classes, as in `td.number.dim`. It is never a bundle's text."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    given = "".join(f' {key.replace("_", "-")}="{joined(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{given}>{joined(content)}</{name}>")


def section(anchor: str, title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content, id=anchor)


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], numbers: Sequence[int] = ()) -> Html:
    """`numbers` are the columns to align right."""

    def row(kind: str, cells: Sequence[Content]) -> Html:
        return tag("tr", (tag(kind + ".number" * (i in numbers), cell) for i, cell in enumerate(cells)))

    body = [row("td", cells) for cells in rows]
    return tag("div.scroll", tag("table", tag("thead", row("th", header)), tag("tbody", body))) if body else Html()


def facts(pairs: Iterable[tuple[str, Content]]) -> Html:
    return tag("dl", ((tag("dt", name), tag("dd", value)) for name, value in pairs if value))


def bar(kind: str, value: float | None, most: float) -> Html:
    share = min(max(value / most, 0), 1) if value and most > 0 else 0
    return tag("div.track", tag(f"div.bar.{kind}", style=f"width:{share:.1%}") if value is not None else None)


def badge(status: str) -> Html:
    """`status` is one of the schema's literals."""
    return tag(f"span.badge.{status}", status)


def replacement_link(name: str) -> Html:
    return tag("a", tag("code", name), href=f"#r-{name}")


def code(source: str) -> Html:
    """With Python's comments, strings, numbers and keywords coloured."""
    pieces: list[Content] = []
    end = 0
    for token in _TOKEN.finditer(source):
        if token.lastgroup != "word" or keyword.iskeyword(token[0]) or token[0].startswith("@"):
            pieces += [source[end : token.start()], tag(f"span.{token.lastgroup}", token[0])]
            end = token.end()
    return tag("pre", tag("code", pieces, source[end:]), tabindex="0")
