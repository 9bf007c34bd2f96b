"""A bundle's summary for a pull request."""

from collections.abc import Sequence

from kopt.bundle.schema import Bundle
from kopt_cli import blocks, phrases
from kopt_cli.formatting import mebibytes, median, milliseconds, ops, plural, printable
from kopt_cli.report.summary import Report, Speed, prepared_bytes, replacements

# Together these keep a summary within the 65,536 characters of a comment on GitHub.
_MOST_ROWS = 25
_MOST_CHARACTERS = 200
_MOST_IN_BLOCK = 4


def markdown(bundle: Bundle, report: Report) -> str:
    count = plural(len(bundle.stitch.replacements), "replacement")
    parts = [
        f"### kopt: {report.headline}",
        f"{_code(report.model)}: {count}." + "".join(f" Built on {_code(name)}." for name in report.machines[:1]),
        "\n".join(_first([f"- **Warning:** {_code(text)}" for text in report.warnings])),
        _speeds(report),
        _gates(bundle),
        _replacements(bundle),
        _blocks(bundle) if bundle.build.blocks or bundle.stitch.replacements else _kept_regions(bundle),
        "\n".join(_first([f"- {_code(note)}" for note in bundle.build.notes])),
        f"Bundle SHA-256: `{report.sha256}`",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _code(text: str) -> str:
    """Only in a code span are mentions, links and HTML all inert. A backtick would end it, and a pipe its cell."""
    text = printable(text).replace("`", r"\x60").replace("|", r"\x7c").strip()
    return f"`{text[:_MOST_CHARACTERS]}{'...' * (len(text) > _MOST_CHARACTERS)}`" if text else ""


def _first(lines: list[str]) -> list[str]:
    return lines[:_MOST_ROWS] + ["", f"And {len(lines) - _MOST_ROWS} more."] * (len(lines) > _MOST_ROWS)


def _table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([caption, "", *lines[:2], *_first(lines[2:])]) if rows else ""


def _speeds(report: Report) -> str:
    def row(speed: Speed) -> list[str]:
        times = ["-" if ms is None else milliseconds(ms) for ms in (speed.baseline_ms, speed.kopt_ms)]
        figure = "" if speed.speedup is None else f"**{speed.speedup:.2f}x** ({speed.low:.2f} to {speed.high:.2f})"
        where = [_code(report.machines[speed.evidence])] * several
        return [*where, f"{speed.call}: {_code(speed.inputs)}", *times, f"{figure} {speed.note}".strip()]

    several = len(report.machines) > 1
    header = [*["Machine"] * several, "Call", "torch.compile", "kopt", "Speedup (95% interval)"]
    rows = [row(speed) for speed in report.speeds if report.verdict != "baseline"]
    return _table("The whole model, as the median time of a call:", header, rows)


def _gates(bundle: Bundle) -> str:
    gates = [gate for each in bundle.evidence for gate in each.gates]
    if not gates or not bundle.stitch.replacements:
        return ""
    prepared = prepared_bytes(gates)
    return f"Gates: {phrases.tally(gates)}." + (f" Prepared weights take {mebibytes(prepared)}." if prepared else "")


def _blocks(bundle: Bundle) -> str:
    found, regions, rows = bundle.build.blocks, blocks.decided(bundle.build), []
    for block, title in zip(found, blocks.titles(found), strict=True):
        for i, (name, names, *figures, outcome) in enumerate(blocks.rows(block, regions)[:_MOST_IN_BLOCK]):
            rows.append((_code(title) * (i == 0), _code(name), _code(names), *figures, _code(outcome)))
    caption = (
        f"torch.compile's time by block, with the {_MOST_IN_BLOCK} regions of each that are most above their floor."
    )
    header = ("Block", *map(str.capitalize, blocks.HEADER), "Outcome")
    return _table(" ".join([caption, *blocks.legend(found)]), header, rows)


def _kept_regions(bundle: Bundle) -> str:
    """For a bundle that records no blocks."""
    rows = [(_code(ops(one.ops)), milliseconds(one.ms), _code(one.reason)) for one in bundle.build.decisions]
    return _table("The regions, by the time of their launches:", ("Ops", "torch.compile", "Why it stays"), rows)


def _replacements(bundle: Bundle) -> str:
    rows = []
    for one in replacements(bundle):
        alone = "not measured"
        if timing := one.alone:
            alone = f"{median(timing.baseline_ms)} to {median(timing.kopt_ms)}, {timing.speedup:.2f}x"
        name, method = _code(one.replacement.id), _code(one.replacement.summary)
        rows.append((name, _code(ops(one.ops)), str(len(one.sites)), alone, method))
    header = ("Replacement", "Ops", "Sites", "Time alone", "Method")
    return _table("Each replacement, timed on its region alone:", header, rows)
