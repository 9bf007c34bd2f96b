"""The program that a worker runs.

python -m kopt.workers.main SOCKET_FD PARENT_PID [MODULE_TO_PRELOAD ...]
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import msgspec

from kopt.errors import KoptError, ResourceError
from kopt.workers import messages
from kopt.workers.disk import disk_fault
from kopt.workers.job import report_to

_PR_SET_PDEATHSIG = 1


class _Server:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._sending = threading.Lock()
        self._retire = False

    def stage(self, name: str) -> None:
        self._send(messages.Stage(name))

    def waiting(self, change: int) -> None:
        self._send(messages.Waiting(change))

    def retire(self) -> None:
        self._retire = True

    def disconnect(self) -> None:
        report_to(None)
        self._socket.close()

    def serve(self) -> None:
        self._send(messages.Ready())
        while header := self._receive(messages.LENGTH.size):
            request = msgspec.msgpack.decode(self._receive(*messages.LENGTH.unpack(header)), type=messages.Request)
            self._send(self._answer(request))

    def _answer(self, request: messages.Request) -> messages.Answer:
        try:
            job = request.job()
            self._send(messages.Started())
            return messages.Done(msgspec.msgpack.encode(job.execute()), self._retire)
        except BaseException as error:  # noqa: BLE001 - a job runs foreign code, which may even call sys.exit
            with contextlib.suppress(OSError):  # The log's disk may be full.
                traceback.print_exc()
            known = disk_fault(error, *_log_folder()) or error
            if isinstance(known, KoptError):
                classes = tuple(messages.class_name(cls) for cls in type(known).__mro__ if issubclass(cls, KoptError))
                # A compiler remembers what it failed to build, and would go on without it.
                retire = self._retire or isinstance(known, ResourceError)
                return messages.Refused(classes, _encodable(str(known)), retire)
            return messages.Raised(_encodable("".join(traceback.format_exception_only(error))))

    def _send(self, message: messages.Message) -> None:
        with self._sending:
            self._socket.sendall(messages.frame(message))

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
    gc.disable()  # What is imported lives to the end, and searching it for garbage takes a fifth of a start.
    for module in preload:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    report_to(server)
    server.serve()
    os._exit(0)  # Tearing torch down takes seconds, and nothing here needs it.


if __name__ == "__main__":
    main(*sys.argv[1:])
