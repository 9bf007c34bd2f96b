"""kopt's end on one node of a cluster: its copies of captured tensors, and a pool of workers for each device.

It takes orders and gives outcomes as bytes, and knows nothing of what carries them.
"""

import asyncio
import contextlib
import os
import pkgutil
import resource
import shutil
import tempfile
from typing import IO, Any

import msgspec
from msgspec import Struct

from kopt.errors import Cause, KoptError, ResourceError
from kopt.workers.job import JobFailed
from kopt.workers.pool import Pool, region_pool

# These override the precision flags, and torch does not report them.
_PRECISION_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)
_GRACE_SECONDS = 2.0


class Open(Struct, frozen=True, tag=True):
    """With no GPUs, there is one pool for the CPU. Gives the node's precision variables."""

    gpus: int
    workers: int
    timeout: float


class Append(Struct, frozen=True, tag=True):
    """Adds to a tensor's file. Gives the path at which workers read it."""

    name: str
    content: bytes


class Run(Struct, frozen=True, tag=True):
    """Gives the result of a job, whose class is `name`."""

    pool: int
    name: str
    fields: bytes
    affinity: str | None


class Ping(Struct, frozen=True, tag=True):
    pass


class Close(Struct, frozen=True, tag=True):
    pass


class Done(Struct, frozen=True, tag=True):
    result: bytes


class Failed(Struct, frozen=True, tag=True):
    """The job's own failure."""

    message: str
    cause: Cause
    stage: str


class Broken(Struct, frozen=True, tag=True):
    """The node's own failure."""

    message: str


Order = Open | Append | Run | Ping | Close
Outcome = Done | Failed | Broken


def precision_variables() -> dict[str, str]:
    return {name: os.environ.get(name, "unset") for name in _PRECISION_VARIABLES}


class Station:
    def __init__(self) -> None:
        self._pools: list[Pool] = []
        self._files: dict[str, IO[bytes]] = {}
        self._held = contextlib.ExitStack()

    async def obey(self, order: bytes) -> bytes:
        outcome: Outcome
        try:
            outcome = Done(msgspec.msgpack.encode(await self._obey(msgspec.msgpack.decode(order, type=Order))))
        except JobFailed as failed:
            if failed.cause in (Cause.CRASH, Cause.KILLED):
                # A node that shuts down may kill its workers first. Then this must not live to blame the job.
                await asyncio.sleep(_GRACE_SECONDS)
            outcome = Failed(str(failed), failed.cause, failed.stage)
        except ResourceError as error:
            outcome = Broken(str(error))
        except KoptError as error:
            outcome = Failed(str(error), Cause.OTHER, "")
        except OSError as error:
            outcome = Broken(f"it could not write to its temporary folder: {error.strerror}")
        return msgspec.msgpack.encode(outcome)

    async def _obey(self, order: Order) -> Any:
        match order:
            case Open(gpus, workers, timeout):
                most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each tensor stays open
                logs = tempfile.mkdtemp(prefix="kopt-logs-")
                self._held.callback(shutil.rmtree, logs, ignore_errors=True)
                devices = range(gpus) if gpus else [None]
                self._pools = [region_pool(workers, timeout, logs, gpu) for gpu in devices]
                return precision_variables()
            case Append(name, content):
                return await asyncio.to_thread(_append, self._file(name), content)
            case Run(pool, name, fields, affinity):
                job = msgspec.msgpack.decode(fields, type=pkgutil.resolve_name(name))
                return await self._pools[pool].run(job, affinity)
            case Close():
                await asyncio.gather(*(pool.close() for pool in self._pools))
                self._held.close()
        return None

    def _file(self, name: str) -> IO[bytes]:
        """It has no name on the disk, so the kernel deletes it with this process, however that ends."""
        if name not in self._files:
            self._files[name] = self._held.enter_context(tempfile.TemporaryFile(prefix="kopt-tensor-"))  # noqa: SIM115
        return self._files[name]


def _append(file: IO[bytes], content: bytes) -> str:
    file.write(content)
    file.flush()
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
