"""The messages between a worker and the process that started it.

A frame is a length and then msgpack. The worker sends Ready once. It answers each Request with Started, any number of
Stage and Waiting, and then one of Done, Refused and Raised.
"""

import pkgutil
import struct
from typing import Any, Self

import msgspec
from msgspec import Struct

from kopt.workers.job import Job

LENGTH = struct.Struct("<Q")


class Request(Struct, frozen=True):
    """A job's class, as module:qualname, and its encoded fields."""

    name: str
    fields: bytes

    @classmethod
    def of(cls, job: Job[Any]) -> Self:
        name = class_name(type(job))
        if name.startswith("__main__:") or "<locals>" in name:
            raise TypeError(f"A worker cannot import {name}. Define the job at the top level of a module.")
        return cls(name, msgspec.msgpack.encode(job))

    def job(self) -> Job[Any]:
        return msgspec.msgpack.decode(self.fields, type=pkgutil.resolve_name(self.name))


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
