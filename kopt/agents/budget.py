"""What a search has spent on its LLM, against what it may spend."""

import time
from collections.abc import Callable

from msgspec import Struct


class Usage(Struct, frozen=True):
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    largest_prompt_tokens: int = 0


class Budget:
    """The reasons name only the limits, never what was measured, so that a replay gives the same words."""

    def __init__(
        self, max_tokens: int | None, max_seconds: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.max_tokens = max_tokens
        self.max_seconds = None if max_seconds is None else float(max_seconds)
        self.usage = Usage()
        self._clock = clock
        self._start = clock()
        self._counted: set[str] = set()

    def count(self, key: str, prompt_tokens: int, completion_tokens: int) -> None:
        """A reply counts once, however often it is served."""
        if key not in self._counted:
            self._counted.add(key)
            self.usage = Usage(
                self.usage.calls + 1,
                self.usage.prompt_tokens + prompt_tokens,
                self.usage.completion_tokens + completion_tokens,
                max(self.usage.largest_prompt_tokens, prompt_tokens),
            )

    def seconds_left(self) -> float | None:
        return None if self.max_seconds is None else max(0.0, self.max_seconds - (self._clock() - self._start))

    def spent(self) -> str | None:
        """Why nothing more may be asked, or None."""
        if self.max_tokens is not None and self.usage.prompt_tokens + self.usage.completion_tokens >= self.max_tokens:
            return f"the budget of {self.max_tokens:,} tokens is spent"
        return self.out_of_time() if self.seconds_left() == 0 else None

    def out_of_time(self) -> str:
        return f"the budget of {self.max_seconds:g} seconds is spent"
