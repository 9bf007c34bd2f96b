"""Numbers, lists and JSON as strings, for every form of output."""

import itertools
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

import msgspec


def printable(line: str) -> str:
    """With control characters as escapes, so that text from a bundle cannot move the cursor or forge a line."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def json_text(result: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(msgspec.to_builtins(result)), indent=indent)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, and a failed gate's error ratio can be either."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def milliseconds(ms: float) -> str:
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:.2f} ms" if ms >= 1 else f"{ms * 1000:.1f} us"


def median(samples_ms: Sequence[float]) -> str:
    return milliseconds(statistics.median(samples_ms)) if samples_ms else "-"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def ops(names: Sequence[str], most: int = 5) -> str:
    """`mm, add x2, relu`, cut short if it is long."""
    runs = [(name, len(list(run))) for name, run in itertools.groupby(names)]
    shown = [name if count == 1 else f"{name} x{count}" for name, count in runs[:most]]
    rest = sum(count for _, count in runs[most:])
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
