"""The worker process, and the messages between it and its pool.

    python -m kopt.workers.serve SOCKET_FD PARENT_PID [MODULE_TO_PRELOAD ...]

A frame is a length and then msgpack. The worker sends Ready once. It answers each Request with Started, any number of
Stage and Waiting, and then one of Done, Refused and Raised.
"""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import pkgutil
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from pathlib import Path

import msgspec
from msgspec import Struct

from kopt.errors import KoptError, ResourceError
from kopt.workers.disk import disk_fault
from kopt.workers.job import report_to

LENGTH = struct.Struct("<Q")
_PR_SET_PDEATHSIG = 1


class Request(Struct, frozen=True):
    """A job's class, as module:qualname, and its fields."""

    name: str
    fields: msgspec.Raw


class Ready(Struct, frozen=True, tag=True):
    """The preloaded modules are imported."""


class Started(Struct, frozen=True, tag=True):
    """The job's module is imported, and its time starts now."""


class Stage(Struct, frozen=True, tag=True):
    name: str


class Waiting(Struct, frozen=True, tag=True):
    """A thread began (+1) or ended (-1) a wait for the device lock."""

    change: int


class Done(Struct, frozen=True, tag=True):
    result: bytes
    retire: bool


class Refused(Struct, frozen=True, tag=True):
    """A KoptError. `classes` names its class and then its bases, since the pool may be unable to import the first."""

    classes: tuple[str, ...]
    message: str
    retire: bool


class Raised(Struct, frozen=True, tag=True):
    """Any other exception."""

    summary: str


Answer = Done | Refused | Raised
Message = Ready | Started | Stage | Waiting | Answer


def frame(message: Request | Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._sending = threading.Lock()
        self._retire = False

    def stage(self, name: str) -> None:
        self._send(Stage(name))

    def waiting(self, change: int) -> None:
        self._send(Waiting(change))

    def retire(self) -> None:
        self._retire = True

    def disconnect(self) -> None:
        report_to(None)
        self._socket.close()

    def serve(self) -> None:
        self._send(Ready())
        while header := self._receive(LENGTH.size):
            request = msgspec.msgpack.decode(self._receive(*LENGTH.unpack(header)), type=Request)
            self._send(self._answer(request))

    def _answer(self, request: Request) -> Answer:
        try:
            job = msgspec.msgpack.decode(request.fields, type=pkgutil.resolve_name(request.name))
            self._send(Started())
            return Done(msgspec.msgpack.encode(job.execute()), self._retire)
        except BaseException as error:  # noqa: BLE001 - a job runs foreign code, which may even call sys.exit
            with contextlib.suppress(OSError):  # The log's disk may be full.
                traceback.print_exc()
            known = disk_fault(error, *_log_folder()) or error
            if isinstance(known, KoptError):
                classes = tuple(class_name(cls) for cls in type(known).__mro__ if issubclass(cls, KoptError))
                # A compiler remembers what it failed to build, and would go on without it.
                return Refused(classes, _encodable(str(known)), self._retire or isinstance(known, ResourceError))
            return Raised(_encodable("".join(traceback.format_exception_only(error))))

    def _send(self, message: Message) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def _receive(self, size: int) -> bytearray:
        """`size` bytes, or fewer once the pool has gone."""
        data = bytearray()
        while len(data) < size and (chunk := self._socket.recv(min(size - len(data), 1 << 20))):
            data += chunk
        return data


def _log_folder() -> list[Path]:
    log = Path("/proc/self/fd/2").resolve()
    return [log.parent] if log.is_file() else []


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies, and a watcher then kill the rest of its group.

    A thread could do neither while native code holds the GIL, and a closed socket is no sign while the parent's forked
    children live.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent:
        os._exit(1)
    worker = os.getpid()
    if os.fork() == 0:
        try:
            while os.getppid() == worker:
                time.sleep(0.1)
            os.killpg(worker, signal.SIGKILL)
        finally:
            os._exit(0)


def main(descriptor: str, parent: str, *preload: str) -> None:
    server = _Server(int(descriptor))
    os.register_at_fork(after_in_child=server.disconnect)
    _die_with(int(parent))
    with contextlib.suppress(OSError):  # When memory runs out, the kernel is to take a worker and spare the build.
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    del sys.argv[1:]  # A model's file may parse the command line when it is imported.
    for module in preload:
        importlib.import_module(module)
    report_to(server)
    server.serve()
    os._exit(0)  # Tearing torch down takes seconds, and nothing here needs it.


if __name__ == "__main__":
    main(*sys.argv[1:])
