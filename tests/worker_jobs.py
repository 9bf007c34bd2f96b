"""Jobs that behave and misbehave, in a module that workers can import."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from msgspec import Struct

from kopt.errors import SpecError
from kopt.workers.job import Job, retire, stage
from kopt.workers.lock import device_lock


class Payload(Struct, frozen=True):
    data: bytes
    numbers: tuple[float, ...]


class Echo(Job[Payload], frozen=True):
    payload: Payload

    def execute(self):
        print("to stdout")
        os.write(2, b"\xff to stderr\n")
        return self.payload


class Pid(Job[int], frozen=True):
    sleep: float = 0.0

    def execute(self):
        time.sleep(self.sleep)
        return os.getpid()


class Surroundings(Job[tuple[dict[str, str], str, list[str]]], frozen=True):
    def execute(self):
        return dict(os.environ), os.getcwd(), list(sys.modules)


class Script(Job[int], frozen=True):
    """Runs statements with this module's names, and returns the worker's pid."""

    code: str

    def execute(self):
        stage("scripting")
        exec(self.code, {**globals(), "retire": retire, "device_lock": device_lock})
        return os.getpid()


class WrongType(Job[int], frozen=True):
    def execute(self):
        return "seven"


class Worded(SpecError):
    def __init__(self, found, expected):
        super().__init__(f"Found {found}, expected {expected}.")


def hang_with_children(path):
    """Write the pids of this process and of two children, then block in native code with the GIL held."""
    spawned = subprocess.Popen(["sleep", "60"]).pid
    forked = os.fork()
    if forked == 0:
        time.sleep(60)
        os._exit(0)
    Path(f"{path}.part").write_text(f"{os.getpid()} {spawned} {forked}")
    os.rename(f"{path}.part", path)
    ctypes.PyDLL(None).sleep(60)


def is_dead(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def until(condition):
    """Wait for something that must happen. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def python(code):
    """Start a script that can import what the tests can."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-u", "-c", code], env=env, stdout=subprocess.PIPE, text=True)
