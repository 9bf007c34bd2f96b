"""`kopt report`: which form to make, and where it goes."""

import os
import zipfile
from pathlib import Path

from msgspec import structs

from kopt.bundle.archive import read_bundle
from kopt.errors import UsageError
from kopt_cli.markdown import summary
from kopt_cli.page import page
from kopt_cli.verdict import Report, judge


def make_report(path: str, output: str | None, as_markdown: bool) -> Report:
    opened = read_bundle(path)
    report = judge(opened)
    markdown = summary(opened.bundle, report) if as_markdown else None
    if output is not None:
        _write(output, markdown or page(opened, report))
    return structs.replace(report, markdown=markdown, written=output)


def reported(report: Report) -> list[str]:
    if report.written is None:
        return str(report.markdown).splitlines()
    warnings = [f"Warning: {text}" for text in report.warnings]
    return [f"{report.model}: {report.headline}", *warnings, f"Wrote {report.written}"]


def _write(output: str, text: str) -> None:
    if os.path.isfile(output) and zipfile.is_zipfile(output):
        raise UsageError(f"The report would overwrite {output}, which is a bundle or an archive. Give -o another name.")
    try:
        Path(output).write_bytes(text.encode())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        remedy = "Give -o a file in a folder that you can write to."
        raise UsageError(f"Cannot write the report {output}: {str(error.strerror).lower()}. {remedy}") from None
