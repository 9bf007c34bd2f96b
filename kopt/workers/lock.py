"""One lock a device, shared by every thread, process and user on the machine, so that no timing is disturbed."""

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from kopt.errors import ResourceError
from kopt.workers.job import waiting

_NOTE_BYTES = 48
_DEATH_SECONDS = 10.0


class DeviceLock:
    """An flock that belongs to a thread. `held` and `released` nest in any order.

    Each hold opens the file anew, so the flock keeps threads apart just as it does processes. The file names the
    holder meanwhile: a killed one loses its flock before the driver has stopped its kernels and freed its memory.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.before_release: Callable[[], None] | None = None
        self._descriptors: set[int] = set()  # The holder's and the waiters'.
        self._hold: tuple[int, int, float] | None = None  # Thread, descriptor, start.
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """How long this process has held the lock, the present hold included."""
        hold = self._hold
        return self._seconds + (time.monotonic() - hold[2] if hold else 0.0)

    @property
    def is_held(self) -> bool:
        """Whether this thread holds the lock."""
        hold = self._hold
        return hold is not None and hold[0] == threading.get_ident()

    @property
    def path(self) -> Path:
        # /tmp comes before TMPDIR, which often differs between the users and batch jobs that share a GPU.
        folder = os.environ.get("KOPT_LOCK_DIR") or ("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
        return Path(folder, f"kopt-{quote(self.name, safe='')}.lock")

    @contextmanager
    def held(self) -> Iterator[None]:
        if self.is_held:
            yield
            return
        try:
            self._acquire()
            yield
        finally:
            self._release()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Let others have the device for a while, if this thread holds it."""
        if not self.is_held:
            yield
            return
        try:
            self._release()
            yield
        finally:
            self._acquire()

    def _acquire(self) -> None:
        path = self.path
        try:
            while not self.is_held:
                self._lock(path)
        except OSError as error:
            raise ResourceError(
                f"Could not lock the device through {path}: {error.strerror}. "
                "Set KOPT_LOCK_DIR to a local folder that everyone who uses the device can write to."
            ) from error

    def _lock(self, path: Path) -> None:
        descriptor = _open_shared(path)
        self._descriptors.add(descriptor)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with waiting():
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            # If a cleaner removed the file during the wait, newcomers lock another one, and so must we.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    _outlive(os.pread(descriptor, _NOTE_BYTES, 0).strip())
                    _note(descriptor, _identity(os.getpid()))
                    self._hold = (threading.get_ident(), descriptor, time.monotonic())
        finally:
            if not self.is_held:
                self._close(descriptor)

    def _release(self) -> None:
        hold = self._hold
        if hold is None or not self.is_held:  # The wait was interrupted, or this is a forked child.
            return
        try:
            if self.before_release:
                self.before_release()
        finally:
            self._hold = None
            self._seconds += time.monotonic() - hold[2]
            _note(hold[1], b"")
            self._close(hold[1])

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
        self._hold, self._seconds = None, 0.0


def _note(descriptor: int, holder: bytes) -> None:
    with suppress(OSError):  # The lock works on a full disk too.
        os.pwrite(descriptor, holder.ljust(_NOTE_BYTES), 0)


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
