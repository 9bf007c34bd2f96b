"""Choosing regions and candidates, and the journal that lets a build resume."""
