"""One lock a device, shared by every thread, process and user on the machine, so that no timing is disturbed."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from kopt.errors import ResourceError
from kopt.workers.job import waiting

_NOTE_BYTES, _NOTES = 48, 64
_DEATH_SECONDS = 10.0
# Shared work that has waited this long for others to finish their timings gets a turn of this length.
_PATIENCE_SECONDS, _TURN_SECONDS = 10.0, 3.0


class _Hold(NamedTuple):
    mode: int  # as for flock
    descriptor: int
    start: float
    owed: float  # the seconds for which it need not give way


class DeviceLock:
    """An flock that belongs to a thread. `held`, `shared` and `released` nest in any order.

    Each hold opens the file anew, so the flock keeps threads apart just as it does processes. The file names the
    holders meanwhile: a killed one loses its flock before the driver has stopped its kernels and freed its memory.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.before_release: Callable[[], None] | None = None
        self._descriptors: set[int] = set()  # The holders' and the waiters'.
        self._holds: dict[int, _Hold] = {}  # By thread.
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """How long this process has held the lock, the present holds included."""
        return self._seconds + sum(time.monotonic() - hold.start for hold in list(self._holds.values()))

    @property
    def is_held(self) -> bool:
        """Whether this thread holds the lock, and no other does."""
        return self._mode == fcntl.LOCK_EX

    @property
    def path(self) -> Path:
        # /tmp comes before TMPDIR, which often differs between the users and batch jobs that share a GPU.
        folder = os.environ.get("KOPT_LOCK_DIR") or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
        return Path(folder, f"kopt-{quote(self.name, safe='')}.lock")

    def held(self) -> AbstractContextManager[None]:
        return self._as(fcntl.LOCK_EX)

    def shared(self) -> AbstractContextManager[None]:
        """For work that times nothing, and so may run beside other such work."""
        return self._as(fcntl.LOCK_SH)

    def released(self) -> AbstractContextManager[None]:
        """Let others have the device for a while, if this thread holds it."""
        return self._as(fcntl.LOCK_UN)

    def give_way(self) -> None:
        """Between two steps of shared work: lets those go first who wait to have the device alone."""
        hold = self._holds.get(threading.get_ident())
        if hold and hold.mode == fcntl.LOCK_SH and time.monotonic() - hold.start >= hold.owed:
            with self._opened(self._queue) as queue:
                is_wanted = not _try_flock(queue, fcntl.LOCK_EX)
            if is_wanted:
                self._switch(fcntl.LOCK_UN)
                self._switch(fcntl.LOCK_SH)

    @property
    def _mode(self) -> int:
        hold = self._holds.get(threading.get_ident())
        return hold.mode if hold else fcntl.LOCK_UN

    @property
    def _queue(self) -> Path:
        """Those who wait to have the device alone share a lock on this. Without it, they might never get a turn."""
        return self.path.with_suffix(".queue")

    @contextmanager
    def _as(self, mode: int) -> Iterator[None]:
        before, process = self._mode, os.getpid()
        try:
            self._switch(mode)
            yield
        finally:
            self._switch(before if os.getpid() == process else fcntl.LOCK_UN)

    def _switch(self, mode: int) -> None:
        if self._mode == mode:
            return
        self._release()
        try:
            while self._mode != mode:
                self._lock(mode)
        except OSError as error:
            raise ResourceError(
                f"Could not lock the device through {self.path}: {error.strerror}. "
                "Set KOPT_LOCK_DIR to a local folder that everyone who uses the device can write to."
            ) from error

    def _lock(self, mode: int) -> None:
        path, alone = self.path, mode == fcntl.LOCK_EX
        self._descriptors.add(descriptor := _open_shared(path))
        try:
            with self._opened(self._queue) as queue:
                if alone:
                    _flock(queue, fcntl.LOCK_SH)
                owed = 0.0 if alone or _empties(queue) else _TURN_SECONDS
                _flock(descriptor, mode)
            # If a cleaner removed the file during the wait, newcomers lock another one, and so must we.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    _outlive_others(descriptor, mode)
                    _note(descriptor, mode, _identity(os.getpid()))
                    self._holds[threading.get_ident()] = _Hold(mode, descriptor, time.monotonic(), owed)
        finally:
            if self._mode != mode:
                self._close(descriptor)

    def _release(self) -> None:
        if (hold := self._holds.get(threading.get_ident())) is None:
            return
        try:
            if self.before_release:
                self.before_release()
        finally:
            del self._holds[threading.get_ident()]
            self._seconds += time.monotonic() - hold.start
            _note(hold.descriptor, hold.mode, b"")
            self._close(hold.descriptor)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[int]:
        self._descriptors.add(descriptor := _open_shared(path))
        try:
            yield descriptor
        finally:
            self._close(descriptor)

    def _close(self, descriptor: int) -> None:
        self._descriptors.discard(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a forked child has a copy.
        finally:
            os.close(descriptor)

    def _forget(self) -> None:
        """In a forked child: close the copies, which would outlive a dead holder. Unlocking would rob the parent."""
        while self._descriptors:
            os.close(self._descriptors.pop())
        self._holds, self._seconds = {}, 0.0


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _flock(descriptor: int, mode: int) -> None:
    if not _try_flock(descriptor, mode):
        with waiting():
            fcntl.flock(descriptor, mode)


def _empties(queue: int) -> bool:
    """Waits until nobody wants the device alone, or else gives up."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with waiting():
        while not (is_empty := _try_flock(queue, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(0.005)
    fcntl.flock(queue, fcntl.LOCK_UN)
    return is_empty


def _note(descriptor: int, mode: int, holder: bytes) -> None:
    """The first note is that of a holder who is alone."""
    place = 0 if mode == fcntl.LOCK_EX else 1 + os.getpid() % (_NOTES - 1)
    with suppress(OSError):  # The lock works on a full disk too.
        os.pwrite(descriptor, holder.ljust(_NOTE_BYTES), place * _NOTE_BYTES)


def _outlive_others(descriptor: int, mode: int) -> None:
    """A note is a dead holder's if that one could not hold the lock beside this one."""
    notes = os.pread(descriptor, _NOTE_BYTES * (_NOTES if mode == fcntl.LOCK_EX else 1), 0)
    for start in range(0, len(notes), _NOTE_BYTES):
        _outlive(notes[start : start + _NOTE_BYTES].strip())
    if mode == fcntl.LOCK_EX and len(notes) > _NOTE_BYTES:
        os.ftruncate(descriptor, 0)


def _identity(pid: int) -> bytes:
    """The pid with its start time, which no other process shares. Empty once all its threads have ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return b""
    return b"" if state in b"ZX" and int(fields[16]) <= 1 else b"%d %s" % (pid, fields[18])


def _outlive(holder: bytes) -> None:
    """Wait for the end of a holder that did not release the lock, but give up on one that is stuck in a driver."""
    if (pid := holder.partition(b" ")[0]).isdigit():
        deadline = time.monotonic() + _DEATH_SECONDS
        with waiting():
            while _identity(int(pid)) == holder and time.monotonic() < deadline:
                time.sleep(0.005)


def _open_shared(path: Path) -> int:
    """Open a file that any user may have made. Linux refuses O_CREAT on another user's file in /tmp."""
    flags = os.O_RDWR | os.O_NOFOLLOW
    while True:
        with suppress(FileNotFoundError):
            return os.open(path, flags)
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
            os.fchmod(descriptor, 0o666)  # Whatever the umask.
            return descriptor


_locks: dict[str, DeviceLock] = {}


def device_lock(name: str) -> DeviceLock:
    """This process's lock for a device, named by its GPU's UUID or "cpu"."""
    return _locks.setdefault(name, DeviceLock(name))


def _after_fork() -> None:
    for lock in _locks.values():
        lock._forget()


os.register_at_fork(after_in_child=_after_fork)
