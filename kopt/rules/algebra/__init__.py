"""Rewrites that do less work than the graph states."""
