"""The report's command."""

from pathlib import Path

import click

from benchmarks.jsonl import read_rows
from benchmarks.report.page import ROOT, render
from benchmarks.report.serving import serving_tables
from benchmarks.speed.rows import Row


@click.command()
@click.argument("results", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
def main(results: Path | None) -> None:
    """Writes the tables of docs/benchmarks.md and its chart from benchmarks/results.

    Given RESULTS, it only prints the serving set's tables for that file.
    """
    if results:
        click.echo(serving_tables(read_rows(results, Row)) or f"{results} holds no build of the serving set.")
        return
    for path, content in render(ROOT).items():
        path.write_text(content)


if __name__ == "__main__":
    main()
