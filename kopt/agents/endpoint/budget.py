"""What a search has spent on its LLM, against what it may spend."""

import time
from collections.abc import Callable

from kopt.agents.endpoint.chat import Reply
from kopt.bundle.schema import LlmUse


class Budget:
    """The reasons name only the limits, never what was measured, so that a replay gives the same words."""

    def __init__(
        self, max_tokens: int | None, max_seconds: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.max_tokens = max_tokens
        self.max_seconds = None if max_seconds is None else float(max_seconds)
        self._clock = clock
        self._start = clock()
        self._replies: dict[str, tuple[str, int, int]] = {}

    def count(self, key: str, reply: Reply, region: str) -> None:
        """A reply counts once, however often it is served."""
        self._replies[key] = region, reply.prompt_tokens, reply.completion_tokens

    def tokens(self, region: str | None = None) -> int:
        return sum(asked + said for where, asked, said in self._replies.values() if region in (None, where))

    def usage(self, model: str) -> LlmUse:
        prompts = [asked for _, asked, _ in self._replies.values()]
        return LlmUse(model, len(prompts), sum(prompts), self.tokens() - sum(prompts), max(prompts, default=0))

    def seconds_left(self) -> float | None:
        return None if self.max_seconds is None else max(0.0, self.max_seconds - (self._clock() - self._start))

    def spent(self) -> str | None:
        """Why nothing more may be asked, or None."""
        if self.max_tokens is not None and self.tokens() >= self.max_tokens:
            return f"the budget of {self.max_tokens:,} tokens is spent"
        return self.out_of_time() if self.seconds_left() == 0 else None

    def out_of_time(self) -> str:
        return f"the budget of {self.max_seconds:g} seconds is spent"
