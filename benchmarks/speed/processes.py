"""What Linux says of a process and of those below it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy

_INTERVAL = 0.5  # seconds
_PARENT, _TICKS = 1, slice(11, 15)  # among the fields of `stat`. The ticks include those of children that have ended.


class BusyClock:
    """Counts the time in which a process or any below it computes. A wait for a GPU spins, unlike one for a lock.

    So it leaves out the waits for other cases. It reads high if those keep apart work that would have run side by side.
    """

    def __init__(self, root: int) -> None:
        self._root, self._used = root, 0.0
        self._readings = [(time.monotonic(), 0.0)]

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        def keep_reading() -> None:
            while not done.wait(_INTERVAL):
                self.read()

        done, thread = threading.Event(), threading.Thread(target=keep_reading)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join()

    def read(self) -> None:
        ticks = sum(int(one) for fields in _tree(self._root).values() for one in fields[_TICKS])
        now, used, (then, seconds) = time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), self._readings[-1]
        self._readings.append((now, seconds + max(0.0, min(now - then, used - self._used))))
        self._used = used

    def seconds(self, until: float = math.inf) -> float:
        """`until` is a time of `time.monotonic`."""
        times, seconds = zip(*self._readings, strict=True)
        return float(numpy.interp(until, times, seconds))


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
