"""A bar for each problem's speedup, on a logarithmic axis, as SVG."""

import html
import math
from collections.abc import Sequence

from benchmarks.rows import Row

_WIDTH, _LEFT, _RIGHT, _TOP, _STEP = 720, 80, 90, 70, 17
_GAIN, _LOSS, _GRID, _INK = "#2a6fb0", "#c2452d", "#d5d9de", "#24292f"


def chart(rows: Sequence[Row], title: str, subtitle: str) -> str:
    rows = sorted(rows, key=lambda row: -row.speedup)
    low = min(0, math.floor(math.log2(rows[-1].speedup)))
    high = max(1, math.ceil(math.log2(rows[0].speedup)))
    bottom = _TOP + _STEP * len(rows)

    def x(speedup: float) -> float:
        return round(_LEFT + (math.log2(speedup) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT), 1)

    parts = [_text(12, 22, title, 'font-size="14" font-weight="bold"'), _text(12, 40, subtitle)]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(tick)} {_TOP - 4}V{bottom}" stroke="{_INK if tick == 1 else _GRID}"/>')
        parts.append(_text(x(tick), _TOP - 9, f"{tick:g}x", 'text-anchor="middle"'))
    for i, row in enumerate(rows):
        y, (start, end) = _TOP + _STEP * i, sorted((x(1), x(row.speedup)))
        colour = _GAIN if row.speedup >= 1 else _LOSS
        parts.append(f'<rect x="{start}" y="{y + 2}" width="{end - start:.1f}" height="{_STEP - 5}" fill="{colour}"/>')
        parts.append(_text(_LEFT - 8, y + 12, row.problem, 'text-anchor="end"'))
        parts.append(_text(round(end + 5, 1), y + 12, row.outcome if row.speedup == 1 else f"{row.speedup:.2f}x"))
    size = f'width="{_WIDTH}" height="{bottom + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11" fill="{_INK}">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(words)}</text>'
