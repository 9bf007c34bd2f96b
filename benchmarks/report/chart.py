"""A bar for each problem's speedup, on a logarithmic axis, as SVG."""

import html
import math
import statistics
import textwrap
from collections.abc import Mapping, Sequence

from benchmarks.speed.rows import Row

_WIDTH, _HEIGHT, _LEFT, _TOP, _GAP = 720, 280, 52, 70, 20
_SUBTITLE_CHARACTERS = 115
_GAIN, _LOSS, _GRID, _INK = "#2a6fb0", "#c2452d", "#d5d9de", "#24292f"


def chart(levels: Mapping[str, Sequence[Row]], title: str, subtitle: str) -> str:
    """Upright bars, level beside level, each named by its tooltip."""
    every = [row for rows in levels.values() for row in rows]
    powers = [math.log2(row.speedup) for row in every]
    low, high = min(0, math.floor(min(powers))), max(1, math.ceil(max(powers)))
    left: float = _LEFT
    step = (_WIDTH - left - _GAP * len(levels)) / len(every)

    def y(speedup: float) -> float:
        return round(_TOP + (high - math.log2(speedup)) / (high - low) * _HEIGHT, 1)

    parts = []
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{left} {y(tick)}H{_WIDTH - _GAP}" stroke="{_INK if tick == 1 else _GRID}"/>')
        parts.append(_text(left - 6, y(tick) + 4, f"{tick:g}x", 'text-anchor="end"'))
    for name, rows in levels.items():
        geomean = statistics.geometric_mean(row.speedup for row in rows)
        parts.append(_text(round(left, 1), _TOP + _HEIGHT + 18, f"{name}: {geomean:.2f}x"))
        for i, row in enumerate(sorted(rows, key=lambda row: -row.speedup)):
            top, bottom = sorted((y(1), y(row.speedup)))
            parts.append(_bar(row, left + i * step, top, 0.8 * step, bottom - top))
        left += step * len(rows) + _GAP
    return _page(title, subtitle, parts, _TOP + _HEIGHT + 30)


def _bar(row: Row, x: float, y: float, width: float, height: float) -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    tooltip = html.escape(f"{row.problem}: " + (row.outcome if row.speedup == 1 else f"{row.speedup:.2f}x"))
    return f'<rect {box} fill="{_GAIN if row.speedup >= 1 else _LOSS}"><title>{tooltip}</title></rect>'


def _page(title: str, subtitle: str, parts: Sequence[str], height: int) -> str:
    size = f'width="{_WIDTH}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11" fill="{_INK}">'
    subtitle = textwrap.shorten(subtitle, _SUBTITLE_CHARACTERS, placeholder=" ...")
    titles = [_text(12, 22, title, 'font-size="14" font-weight="bold"'), _text(12, 40, subtitle)]
    return "\n".join([head, f'<rect {size} fill="white"/>', *titles, *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(words)}</text>'
