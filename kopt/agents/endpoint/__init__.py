"""Asking an LLM, through an endpoint or batch files."""
