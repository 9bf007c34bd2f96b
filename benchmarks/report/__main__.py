"""Writes the tables of docs/benchmarks.md and its chart from benchmarks/results."""

from benchmarks.report.page import ROOT, render

if __name__ == "__main__":
    for path, content in render(ROOT).items():
        path.write_text(content)
