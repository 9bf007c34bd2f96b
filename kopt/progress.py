"""Progress lines on stderr, with an estimate of the time left."""

import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_GUESS_WEIGHT = 2  # in finished steps


def printable(text: str) -> str:
    """Text from a model, a bundle or an LLM must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


@dataclass
class _Stage:
    """Its pace is the guess at first, and then more and more what its finished steps have taken.

    A step that has outlasted the pace sets it.
    """

    steps: int
    guess_s: float
    started: float | None = None
    latest: float = 0.0
    done: int = 0

    def left_s(self, now: float) -> float:
        spent, since = (0.0, 0.0) if self.started is None else (self.latest - self.started, now - self.latest)
        pace = max(since, (spent + _GUESS_WEIGHT * self.guess_s) / (self.done + _GUESS_WEIGHT))
        return max(0.0, pace * (self.steps - self.done) - min(since, pace / 2))


class Progress:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._start = time.monotonic()
        self._stages: dict[str, _Stage] = {}

    def say(self, text: str) -> None:
        if not self._quiet:
            now = time.monotonic()
            left = _about(sum(stage.left_s(now) for stage in self._stages.values()))
            print(f"[{now - self._start:6.1f} s{left}] {printable(text)[:300]}", file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)

    def expect(self, stage: str, steps: int, guess_s: float) -> None:
        """Adds a stage to the estimate, whose steps each take about `guess_s`."""
        self._stages[stage] = _Stage(steps, guess_s)

    def recount(self, stage: str, steps: int) -> None:
        if stage in self._stages:
            self._stages[stage].steps = steps

    async def step(self, stage: str, work: Awaitable[T]) -> T:
        """Awaits one step of a stage."""
        if (found := self._stages.get(stage)) and found.started is None:
            found.started = found.latest = time.monotonic()
        result = await work
        if found:
            found.done, found.latest = found.done + 1, time.monotonic()
        return result


def _about(seconds: float) -> str:
    if seconds >= 90:
        return f", about {seconds / 60:.0f} min left"
    return f", about {rounded} s left" if (rounded := round(seconds / 10) * 10) else ""
