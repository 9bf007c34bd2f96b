"""What Linux says of a process and of those below it."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

_INTERVAL = 0.5  # seconds
_PARENT, _TICKS = 1, slice(11, 15)  # among the fields of `stat`. The ticks include those of children that have ended.


class BusyClock:
    """Counts the time in which a process or any below it computes. A wait for a GPU spins, unlike one for a lock.

    So it leaves out the waits for other cases. It reads high if those keep apart work that would have run side by side.
    """

    def __init__(self, root: int) -> None:
        self.seconds = 0.0
        self._root, self._read_at, self._used = root, time.monotonic(), 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        async def keep_reading() -> None:
            while True:
                await asyncio.sleep(_INTERVAL)
                self.read()

        task = asyncio.create_task(keep_reading())
        try:
            yield self
        finally:
            task.cancel()

    def read(self) -> None:
        ticks = sum(int(one) for fields in _tree(self._root).values() for one in fields[_TICKS])
        now, used = time.monotonic(), ticks / os.sysconf("SC_CLK_TCK")
        self.seconds += max(0.0, min(now - self._read_at, used - self._used))
        self._read_at, self._used = now, used


def below(root: int) -> set[int]:
    return _tree(root).keys() - {root}


def _tree(root: int) -> dict[int, list[bytes]]:
    stats = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has just ended
            if fields := Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split():
                stats[int(pid)] = fields
    found = {root}
    while children := {pid for pid, fields in stats.items() if int(fields[_PARENT]) in found} - found:
        found |= children
    return {pid: stats[pid] for pid in found & stats.keys()}
