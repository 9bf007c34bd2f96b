"""The Ray actor on each node: a shell round the same pools that run jobs on the build's own machine.

Jobs run in kopt's workers and not in Ray's, which have the node's credentials and no time limit.
"""

import asyncio
import contextlib
import hashlib
import os
import resource
import tempfile
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kopt.errors import Cause, KoptError, ResourceError
from kopt.version import VERSION
from kopt.workers.job import JobFailed
from kopt.workers.messages import Request
from kopt.workers.pool import PoolOptions

_GRACE_SECONDS = 2.0


class Outcome(Struct, frozen=True):
    """An encoded result, or the arguments of a job's JobFailed, or what is wrong with the node itself."""

    result: bytes = b""
    job_failure: tuple[str, Cause, str] | None = None
    node_failure: str | None = None


def installed_kopt() -> str:
    """With a digest of its code, since two installs from git may share a version."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return f"{VERSION} (code {hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:8]})"


class NodeActor:
    """Each call carries all that it needs, so Ray may restart the actor and repeat the call."""

    def __init__(self, options: PoolOptions, cpus: int, gpus: int) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each copy stays open
        self._held = contextlib.ExitStack()
        logs = self._held.enter_context(tempfile.TemporaryDirectory(prefix="kopt-logs-", ignore_cleanup_errors=True))
        self._pools = options.pools(Path(logs), range(gpus) or [None], cpus)
        self._copies: dict[str, asyncio.Task[str]] = {}

    async def check_kopt(self, expected: str) -> Outcome:
        found = installed_kopt()
        return Outcome(node_failure=None if found == expected else f"kopt is {found} there and {expected} here")

    async def run(
        self, device: int, request: Request, files: Mapping[str, Awaitable[Any]], affinity: str | None
    ) -> Outcome:
        """`files` refers to each input file in Ray's object store, by its path on the build's machine."""
        try:
            job = request.job()
            job = job.moved([await self._copy_once(path, files[path]) for path in job.input_files()])
            return Outcome(msgspec.msgpack.encode(await self._pools[device].run(job, affinity)))
        except JobFailed as failed:
            if failed.cause in (Cause.CRASH, Cause.KILLED):
                # A node that shuts down may kill its workers first. Then this must not live to blame the job.
                await asyncio.sleep(_GRACE_SECONDS)
            return Outcome(job_failure=(str(failed), failed.cause, failed.stage))
        except ResourceError as error:
            return Outcome(node_failure=str(error).rstrip("."))
        except KoptError as error:
            return Outcome(job_failure=(str(error), Cause.OTHER, ""))
        except OSError as error:
            return Outcome(node_failure=f"it could not write to its temporary folder: {error.strerror}")

    async def close(self) -> Outcome:
        await asyncio.gather(*(pool.close() for pool in self._pools))
        self._held.close()
        return Outcome()

    def _copy_once(self, path: str, content: Awaitable[Any]) -> Awaitable[str]:
        if path not in self._copies:
            self._copies[path] = asyncio.create_task(self._copy(content))
        return self._copies[path]

    async def _copy(self, content: Awaitable[Any]) -> str:
        """The copy has no name on the disk, so the kernel deletes it with this process, however that ends."""
        file = self._held.enter_context(tempfile.TemporaryFile(prefix="kopt-input-"))  # noqa: SIM115
        await asyncio.to_thread(file.write, await content)
        file.flush()
        return f"/proc/{os.getpid()}/fd/{file.fileno()}"
