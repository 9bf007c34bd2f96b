"""Correct replacements, from which the wrong ones are made by small edits."""
