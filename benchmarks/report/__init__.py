"""The tables and the chart of docs/benchmarks.md."""
