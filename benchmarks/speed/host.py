"""Giving a timing the host to itself: every other process of the run is stopped meanwhile."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from benchmarks.speed.processes import below


class Host(Struct, frozen=True):
    """A run is the processes below `runner`. The file `pauses` has a line for each time that they were stopped."""

    runner: int
    pauses: str

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the device's lock, so that no process is stopped with it or in the middle of a timing of its own."""
        stopped, start = set[int](), time.monotonic()
        try:
            while others := below(self.runner) - stopped - {os.getpid()}:  # one may have forked meanwhile
                stopped |= others
                _send(signal.SIGSTOP, others)
            yield
        finally:
            try:
                with open(self.pauses, "a") as file:
                    print(time.monotonic() - start, file=file)
            finally:
                _send(signal.SIGCONT, stopped)

    def resume(self) -> None:
        """For when a timing's process cannot be relied on to do so."""
        _send(signal.SIGCONT, below(self.runner))

    def seconds(self) -> float:
        """A clock that stands still while the run's processes do."""
        path = Path(self.pauses)
        return time.monotonic() - sum(map(float, path.read_text().split() if path.exists() else ()))


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
