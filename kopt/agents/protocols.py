"""All that the agents need from a build. The pipeline provides both."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol, TypeVar

from kopt.gates.candidate import Candidate
from kopt.profile.schema import Counters

T = TypeVar("T")


class Evaluator(Protocol):
    """Runs code on the build's device. A region is named by its fingerprint."""

    async def try_source(self, region: str, source: str, origin: str, summary: str) -> Candidate:
        """Takes a source through gates 1 and 2."""

    async def profile(self, region: str, candidate: Candidate | None) -> Counters:
        """Profiles a candidate that has passed, or Inductor's code if it is None."""

    async def saved_in_block(self, candidate: Candidate) -> float | None:
        """The milliseconds that it saves each time it runs inside its block, or None if that is not timed."""


class Journal(Protocol):
    """Keeps answers by key, so that a rerun of the build pays for none twice."""

    def key(self, *parts: Any) -> str: ...

    def get(self, key: str, type: type[T]) -> T | None: ...

    def put(self, key: str, kind: str, value: Any) -> None: ...

    def entries(self, kind: str, type: type[T]) -> Iterator[T]: ...

    async def once(self, key: str, kind: str, type: type[T], compute: Callable[[], Awaitable[T]]) -> T: ...
