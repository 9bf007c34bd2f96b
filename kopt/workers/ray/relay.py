"""The process that talks to Ray. It keeps an actor on each node that it hires, and passes orders on.

    python -m kopt.workers.ray.relay SOCKET_FD

As this is `__main__`, Ray sends what it defines by value. So a node with no kopt, or another one, can still say so.
"""

import asyncio
import hashlib
import importlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kopt.workers.ray.link import Ask, Offer, Reply, receive, send

_QUOTE_CHARACTERS = 300


def installed_kopt() -> str:
    """With a digest of its code, since two installs from git may share a version."""
    try:
        version = importlib.import_module("kopt.version")
    except ImportError:
        return "not installed"
    root = Path(str(version.__file__)).parent
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py"))))
    return f"{version.VERSION} (code {digest.hexdigest()[:8]})"


def free_resources() -> dict[str, dict[str, float]]:
    return importlib.import_module("ray._private.state").available_resources_per_node()


class KoptStation:
    """The actor. Candidates never run in it, but in the workers that its station starts."""

    station: Any = None

    async def kopt(self) -> str:
        return installed_kopt()

    async def obey(self, order: bytes) -> bytes:
        self.station = self.station or importlib.import_module("kopt.workers.ray.actor").Station()
        return await self.station.obey(order)


class Relay:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}

    async def answer(self, ask: Ask, writer: asyncio.StreamWriter) -> None:
        try:
            reply = Reply(ask.number, await self._do(ask) or b"")
        except ray.exceptions.RayActorError as error:
            print(error)
            reply = Reply(ask.number, error="it went down, or Ray stopped kopt's process on it")
        except Exception as error:  # noqa: BLE001 - Ray raises many kinds, and the build decides what each costs
            print(error)
            words = str(error.cause if isinstance(error, ray.exceptions.RayTaskError) else error)
            reply = Reply(ask.number, error=" ".join(words.split())[:_QUOTE_CHARACTERS].rstrip(".") or repr(error))
        send(writer, reply)

    async def _do(self, ask: Ask) -> bytes | None:
        match ask.verb:
            case "connect":
                await asyncio.to_thread(ray.init, ask.body.decode(), log_to_driver=False)
            case "survey":
                return msgspec.msgpack.encode(await asyncio.to_thread(_survey))
            case "hire":
                await self._hire(msgspec.msgpack.decode(ask.body, type=Offer))
            case "tell":
                return await self._actors[ask.node].obey.remote(ask.body)
            case "dismiss" if ask.node in self._actors:
                ray.kill(self._actors[ask.node])
        return None

    async def _hire(self, share: Offer) -> None:
        there = NodeAffinitySchedulingStrategy(share.id, soft=False)
        actor: Any = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus, scheduling_strategy=there)(KoptStation)
        self._actors[share.id] = actor.remote()
        if (theirs := await self._actors[share.id].kopt.remote()) != (ours := installed_kopt()):
            raise RuntimeError(f"kopt is {theirs} there and {ours} here")


def _survey() -> list[Offer]:
    # Only a process on the cluster can ask, and with a ray:// address this is none.
    free = ray.get(ray.remote(num_cpus=0)(free_resources).remote())
    nodes = [(node, free.get(node["NodeID"], {})) for node in ray.nodes() if node["Alive"]]
    return [
        Offer(node["NodeID"], node["NodeName"], int(left.get("CPU", 0)), int(left.get("GPU", 0)))
        for node, left in nodes
    ]


async def main(descriptor: str) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=int(descriptor)))
    relay = Relay()
    async with asyncio.TaskGroup() as tasks:
        try:
            while True:
                tasks.create_task(relay.answer(await receive(reader, Ask), writer))
        except (EOFError, ConnectionError):
            os._exit(0)  # The build has gone, and Ray ends the actors of a driver that has.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
