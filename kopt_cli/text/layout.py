"""Tables and sections, as lines."""

from collections.abc import Iterable, Sequence

from kopt_cli.formatting import printable


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] if len(cells) > 1 else []


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *indented(lines)] if lines else []
