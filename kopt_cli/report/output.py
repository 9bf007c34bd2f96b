"""`kopt report`: which form to make, and where it goes."""

import os
import re
from pathlib import Path

from msgspec import structs

from kopt.bundle.reader import read_bundle
from kopt.errors import UsageError
from kopt_cli.report.html.page import page
from kopt_cli.report.markdown import markdown
from kopt_cli.report.summary import Report, summarise

_REPORT = re.compile(rb"### kopt: |<!doctype html>.*<title>kopt: ", re.DOTALL)
_HEAD_BYTES = 1 << 16


def make_report(path: str, output: str | None, as_markdown: bool) -> Report:
    opened = read_bundle(path)
    report = summarise(opened)
    text = markdown(opened.bundle, report) if as_markdown else None
    if output is not None:
        _write(output, text or page(opened, report))
    return structs.replace(report, markdown=text, written=output)


def reported(report: Report) -> list[str]:
    if report.written is None:
        return str(report.markdown).splitlines()
    warnings = [f"Warning: {text}" for text in report.warnings]
    return [f"{report.model}: {report.headline}", *warnings, f"Wrote {report.written}"]


def _write(output: str, text: str) -> None:
    try:
        if os.path.isfile(output) and not _is_replaceable(output):
            remedy = "Give -o another name, or delete it."
            raise UsageError(f"The report would overwrite {output}, which is not one of kopt's reports. {remedy}")
        Path(output).write_bytes(text.encode())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        remedy = "Give -o a file in a folder that you can write to."
        raise UsageError(f"Cannot write the report {output}: {str(error.strerror).lower()}. {remedy}") from None


def _is_replaceable(path: str) -> bool:
    """Whether the file is empty, or holds a report in either form."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or bool(_REPORT.match(head))
