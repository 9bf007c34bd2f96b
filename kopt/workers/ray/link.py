"""The line to a Ray cluster: starting the relay, and the messages between it and a build.

Ray runs in the relay and not in the build's process. It cannot be interrupted while it connects, it ends its process
when the head is lost, and the caller may have a Ray connection of its own. The relay also holds no LLM key.
"""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from kopt.errors import ResourceError, UsageError
from kopt.workers.pool import child_environment
from kopt.workers.process import START_SECONDS
from kopt.workers.serve import LENGTH
from kopt.workers.spread import Lost

T = TypeVar("T")
Verb = Literal["greet", "connect", "survey", "hire", "tell", "dismiss"]

_KNOCK_SECONDS = 5.0
_CONNECT_SECONDS = 20.0
# Under `uv run`, Ray would otherwise upload the working folder to every node.
_RELAY_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Ask(Struct, frozen=True):
    number: int
    verb: Verb
    node: str
    body: bytes


class Reply(Struct, frozen=True):
    number: int
    body: bytes = b""
    error: str | None = None


class Offer(Struct, frozen=True):
    """What a node has free, or what is taken of it."""

    id: str
    name: str
    cpus: int
    gpus: int


def send(writer: asyncio.StreamWriter, message: Ask | Reply) -> None:
    body = msgspec.msgpack.encode(message)
    writer.write(LENGTH.pack(len(body)) + body)


async def receive(reader: asyncio.StreamReader, kind: type[T]) -> T:
    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)


class Link:
    def __init__(self, address: str, logs: Path) -> None:
        self._address, self._logs = address, logs
        self._endpoint = _endpoint(address)
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._held = contextlib.ExitStack()

    async def connect(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs Ray, which is not installed. Run: pip install 'kopt-sdk[ray]'")
        try:
            if self._endpoint:  # Ray itself would keep trying for minutes
                _, knock = await asyncio.wait_for(asyncio.open_connection(*self._endpoint), _KNOCK_SECONDS)
                knock.close()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer"
            raise ResourceError(
                f"Nothing answers at the Ray address {self._address}: {why}. Check it with `ray status`."
            ) from None
        try:
            await self._start()
            await asyncio.wait_for(self.ask("greet"), START_SECONDS)
            await asyncio.wait_for(self.ask("connect", body=self._address.encode()), _CONNECT_SECONDS)
        except (Lost, OSError) as error:
            why = str(error) or f"no answer in {_CONNECT_SECONDS:g} s"
            raise ResourceError(
                f"Could not join the Ray cluster at {self._address}: {why}. Check it with `ray status`. This machine "
                "must be one of its nodes, unless the address starts with ray://."
            ) from None

    async def ask(self, verb: Verb, node: str = "", body: bytes = b"") -> bytes:
        """Raises Lost if the node or the cluster has gone."""
        if self._listener.done():
            raise Lost(self._ended)
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            send(self._writer, Ask(number, verb, node, body))
            reply = await self._waiting[number]
        finally:
            del self._waiting[number]
        if reply.error is not None:
            raise Lost(reply.error)
        return reply.body

    def close(self) -> None:
        """Ray then ends whatever the relay still has on the nodes."""
        self._held.close()

    async def _start(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(".log", "ray-", self._logs)
        self._ended = f"the connection to the cluster ended (see {path})"
        ours, theirs = socket.socketpair()
        with theirs, open(descriptor, "wb") as log:
            relay = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "kopt.workers.ray.relay", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._logs,  # Ray puts this on the nodes' import paths
                env=child_environment(_RELAY_ENV, keep_credentials=True),  # the cluster may want a token
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._held.callback(relay.wait)
        self._held.callback(relay.kill)
        reader, self._writer = await asyncio.open_connection(sock=ours)
        self._held.callback(self._writer.transport.abort)
        self._listener = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._settle(await receive(reader, Reply))
        for number in self._waiting:
            self._settle(Reply(number, error=self._ended))

    def _settle(self, reply: Reply) -> None:
        if (future := self._waiting.get(reply.number)) and not future.done():
            future.set_result(reply)


def _endpoint(address: str) -> tuple[str, int] | None:
    if address == "auto":
        return None
    with contextlib.suppress(ValueError):
        bare = address.removeprefix("ray://")
        parts = urlsplit(f"//{bare}")
        if parts.hostname and parts.port and parts.netloc == bare and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise UsageError(f"{address!r} is not a Ray address. Give HOST:PORT, ray://HOST:PORT or auto.")
