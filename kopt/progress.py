"""Progress lines on stderr."""

import sys
import time


def printable(text: str) -> str:
    """Text from a model, a bundle or an LLM must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


class Progress:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._start = time.monotonic()

    def say(self, text: str) -> None:
        if not self._quiet:
            print(f"[{time.monotonic() - self._start:6.1f} s] {printable(text)[:300]}", file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)
