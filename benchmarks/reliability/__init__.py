"""Whole builds in conditions that the tests cannot set up."""
