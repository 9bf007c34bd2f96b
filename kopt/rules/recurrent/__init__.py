"""Recurrent layers and loops, which take several launches a step."""
