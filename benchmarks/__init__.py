"""Benchmarks, and the tables made from their results. docs/benchmarks.md gives the method."""
