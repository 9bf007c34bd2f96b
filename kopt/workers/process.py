"""One worker, seen from outside: starting it, following a job through it, and saying how it ended."""

import asyncio
import os
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from kopt.errors import Cause, KoptError, ResourceError, diagnose
from kopt.workers import main, messages
from kopt.workers.disk import disk_fault
from kopt.workers.job import Job, JobFailed, R, result_type

_START_SECONDS = 600.0  # Importing torch from a cold network disk can take minutes.
_DEATH_SECONDS = 5.0
_TAIL_BYTES = 1 << 16
_QUOTE_CHARACTERS = 1200
# A scheduler signals every process of a job, and the kernel kills one when memory runs out.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU)


class Worker:
    """A process group that serves one job at a time. The kernel kills it if the thread that started it ends."""

    def __init__(self, log_dir: Path, env: dict[str, str], preload: tuple[str, ...], name: str = "worker") -> None:
        self.affinity: str | None = None
        self._ready = False
        self._killed = False
        self._busy = False
        self._job = self._stage = ""
        self._log_start = 0
        try:
            self._spawn(log_dir, env, preload, name)
        except OSError as error:
            raise ResourceError(
                f"Could not start a worker with its log in {log_dir}: {error}. "
                "Check that the folder is writable and that the machine has disk space and memory left."
            ) from error

    def _spawn(self, log_dir: Path, env: dict[str, str], preload: tuple[str, ...], name: str) -> None:
        log_dir.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".log", f"{name}-", log_dir)
        self.log = Path(path)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # -P keeps files in the working folder from shadowing modules; -u gets output into the log before a crash.
        command = [sys.executable, "-P", "-u", "-m", main.__name__, str(theirs.fileno()), str(os.getpid()), *preload]
        with theirs, open(descriptor, "wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def ready(self) -> bool:
        """Whether it has finished starting."""
        with suppress(BlockingIOError):
            return self._ready or bool(self._socket.recv(1, socket.MSG_PEEK))
        return False

    @property
    def alive(self) -> bool:
        if not self._killed and self._process.poll() is not None:
            self._killed = True  # Its watcher kills the group, whose id is no longer ours to signal.
            self.kill()
        return not self._killed

    async def run(self, job: Job[R], limit: float) -> R:
        """The worker is killed unless it is fit for another job."""
        expected, request = result_type(job), messages.Request.of(job)
        self._job, self._stage, self._busy = type(job).__qualname__, "", True
        with suppress(OSError):
            self._log_start = self.log.stat().st_size if self._ready else 0
        fit = False
        try:
            answer = await self._follow(request, limit)
            fit = not isinstance(answer, messages.Raised) and not answer.retire
        except TimeoutError:
            raise self._failure(Cause.TIMEOUT, f"ran past its limit of {limit:g} s", self._output()) from None
        except (EOFError, ConnectionError, msgspec.DecodeError):
            self.kill()
            await self.wait()
            cause = Cause.KILLED if -(self._process.returncode or 0) in _FROM_OUTSIDE else Cause.CRASH
            raise self._failure(cause, f"crashed with {self._ending()}", self._output()) from None
        finally:
            self._busy = False
            if not fit:
                self.kill()
        if isinstance(answer, messages.Raised):
            raise self._failure(Cause.OTHER, "raised an exception", answer.summary)
        if isinstance(answer, messages.Refused):
            raise _rebuild(answer)
        try:
            return msgspec.msgpack.decode(answer.result, type=expected)
        except msgspec.ValidationError as error:
            raise self._failure(Cause.OTHER, "returned a result of the wrong type", str(error)) from None

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if not self._busy:  # Otherwise the loop is watching the socket, and `run` closes it.
            self._socket.close()

    async def wait(self) -> None:
        """Reap a killed worker, but give up on one that is stuck in a driver."""
        deadline = time.monotonic() + _DEATH_SECONDS
        while not self.reaped() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    def reaped(self) -> bool:
        return self._process.poll() is not None

    def _failure(self, cause: Cause, what: str, detail: str) -> KoptError:
        if cause in (Cause.CRASH, Cause.KILLED) and (fault := disk_fault(None, self.log.parent)):
            return fault
        detail = " ".join(detail.split())
        if len(detail) > _QUOTE_CHARACTERS:
            detail = f"{detail[: _QUOTE_CHARACTERS // 2]} ... {detail[-_QUOTE_CHARACTERS // 2 :]}"
        quote = f": {detail}" if detail else "."
        if not self._ready:  # No job is to blame, so none should be recorded as having failed.
            what = f"took over {_START_SECONDS:g} s" if cause is Cause.TIMEOUT else what
            return ResourceError(f"A worker {what} while starting (its log is {self.log}){quote}")
        where = f" ({self._stage})" if self._stage else ""
        return JobFailed(f"The job {self._job}{where} {what}{quote}", diagnose(detail) or cause, self._stage, self.log)

    async def _follow(self, request: messages.Request, limit: float) -> messages.Answer:
        loop = asyncio.get_running_loop()
        started, waiters, left, since = False, 0, limit, loop.time()
        async with asyncio.timeout(_START_SECONDS) as clock:
            await loop.sock_sendall(self._socket, messages.frame(request))
            while True:
                (size,) = messages.LENGTH.unpack(await self._receive(messages.LENGTH.size))
                message = msgspec.msgpack.decode(await self._receive(size), type=messages.Message)
                now = loop.time()
                if started and waiters <= 0:
                    left -= now - since
                since = now
                match message:
                    case messages.Ready():
                        self._ready = True
                    case messages.Started():
                        started = True
                    case messages.Stage(name):
                        self._stage = name
                    case messages.Waiting(change):
                        waiters += change
                    case _:
                        return message
                if started:
                    clock.reschedule(None if waiters > 0 else now + left)
                # A read that finds data does not yield, so a job that never stops reporting would starve the loop.
                await asyncio.sleep(0)

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            chunk = await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(data), 1 << 20))
            if not chunk:
                raise EOFError
            data += chunk
        return data

    def _ending(self) -> str:
        status = self._process.returncode
        if status is None:
            return "no exit status"
        if status >= 0:
            return f"exit status {status}"
        name = {known.value: known.name for known in signal.Signals}.get(-status, str(-status))
        return f"signal {name}" + (", which often means that memory ran out" if name == "SIGKILL" else "")

    def _output(self) -> str:
        """The last lines that this job printed. Of faulthandler's long dump, only the innermost frame is kept."""
        try:
            with self.log.open("rb") as log:
                log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = log.read().decode(errors="replace")
        except OSError:
            return ""
        printed, _, dump = text.partition("Fatal Python error")
        lines = [line.strip() for line in printed.splitlines() if line.strip()][-5:]
        if place := re.search(r'Current thread.*\n\s*File "(?:.*/)?(.*)", (line .*)', dump):
            lines.append(f"at {place[1]}, {place[2]}")
        return " | ".join(lines)


def _rebuild(answer: messages.Refused) -> KoptError:
    for name in answer.classes:
        with suppress(ImportError, AttributeError, ValueError):  # It is local, or only the worker has its module.
            cls = pkgutil.resolve_name(name)
            if isinstance(cls, type) and issubclass(cls, KoptError):
                return cls.__new__(cls, answer.message)  # Not __init__, which may build the message from other values.
    return KoptError(answer.message)
