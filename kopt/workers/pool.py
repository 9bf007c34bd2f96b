"""A pool of long-lived worker processes. One that crashes, hangs or is left in doubt is replaced."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec

from kopt.errors import Cause, KoptError, ResourceError
from kopt.workers.job import Job, R, result_type
from kopt.workers.process import Worker
from kopt.workers.serve import Request, class_name
from kopt.workers.slots import Slots

_LLM_KEYS = ("KOPT_API_KEY", "OPENAI_API_KEY")
# Whole words or word endings, so that TOKENIZERS_PARALLELISM, MAX_TOKENS and TORCH_COMPILE_CACHE_KEY_TAG stay.
_CREDENTIAL_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|SECRET|PRIVATE)KEY"
    r"|(?<![A-Z])((?<!CACHE_)KEYS?|PASS|AUTH|CREDS|PAT))(?![A-Z])",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@:\s]*:[^/@\s]+@")
_MAX_DEFAULT_WORKERS = 8
_REGION_MODULES = ("kopt.pipeline.device.region_gates", "torch._inductor.compile_fx")


def child_environment(extra: Mapping[str, str], keep_credentials: bool) -> dict[str, str]:
    """For a process that kopt starts. It never holds an LLM key."""
    env = {
        name: value
        for name, value in os.environ.items()
        if keep_credentials or not (_CREDENTIAL_NAME.search(name) or _URL_WITH_PASSWORD.search(value))
    }
    # kopt's own folder comes last, in case it was found through a working folder that has since changed.
    folders = [*sys.path, str(Path(__file__).parents[2])]
    env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in folders)
    return {name: value for name, value in (env | dict(extra)).items() if name not in _LLM_KEYS}


def workers_each(workers: int | None, devices: int = 1, cores: int | None = None) -> int:
    """A device's share of a machine's workers."""
    cores = len(os.sched_getaffinity(0)) if cores is None else cores
    return max(1, (workers or min(_MAX_DEFAULT_WORKERS * devices, cores // 2)) // devices)


class Pool:
    """Runs jobs on up to `size` workers, each job within `timeout` seconds. Use it from one event loop.

    Workers get this process's environment without its credentials, and then `env`. `keep_credentials` is for a worker
    that runs the user's own model code. The LLM keys reach no worker.
    """

    def __init__(
        self,
        size: int,
        timeout: float,
        log_dir: str | os.PathLike[str],
        env: Mapping[str, str] = {},
        preload: tuple[str, ...] = (),
        *,
        keep_credentials: bool = False,
    ) -> None:
        if size < 1:
            raise ValueError(f"A pool needs at least 1 worker, not {size}.")
        self.size = size
        self.timeout = timeout
        self._log_dir = Path(log_dir).absolute()
        self._env = dict(env)
        self._preload = preload
        self._keep_credentials = keep_credentials
        self._slots = Slots(size)
        self._workers: list[Worker] = []  # All that are not yet reaped.
        self._idle: list[Worker] = []  # The longest idle comes first.
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Kill every worker, and all that they started."""
        self._closed = True
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            await worker.wait()

    def warm(self, count: int) -> None:
        """Start workers until there are `count`, without waiting for their imports."""
        self._require_open()
        for _ in range(min(count, self.size) - sum(worker.alive for worker in self._workers)):
            self._idle.append(self._start())

    def rest(self) -> None:
        """Ends the idle workers, and so frees their memory. A later job starts a new one."""
        while self._idle:
            self._idle.pop().kill()

    async def run(self, job: Job[R], affinity: str | None = None, timeout: float | None = None) -> R:
        """The job's result, by preference from the idle worker that last served `affinity`.

        The time limit leaves out the worker's start, and waits for a free worker or for the device lock. Raises the
        job's own KoptError, JobFailed, or ResourceError if no worker can start.
        """
        expected = result_type(job)
        name = class_name(type(job))
        if name.startswith("__main__:") or "<locals>" in name:
            raise TypeError(f"A worker cannot import {name}. Define the job at the top level of a module.")
        request = Request(name, msgspec.Raw(msgspec.msgpack.encode(job)))
        async with self._slots.hold(affinity):
            self._require_open()
            worker = self._take(affinity)
            try:
                result = await worker.ask(request, self.timeout if timeout is None else timeout)
            except KoptError:
                self._require_open()  # A job that `close` killed did not crash.
                raise
            finally:
                if worker.alive:
                    self._idle.append(worker)
        try:
            return msgspec.msgpack.decode(result, type=expected)
        except msgspec.ValidationError as error:
            raise worker.failure(Cause.OTHER, "returned a result of the wrong type", str(error)) from None

    def _take(self, affinity: str | None) -> Worker:
        # A worker that died while idle is dropped here, so that the next job is not blamed.
        self._idle = [worker for worker in self._idle if worker.alive]
        self._workers = [worker for worker in self._workers if worker.alive or not worker.reaped()]
        if self._idle:
            worker = max(self._idle, key=lambda idle: (idle.ready, idle.affinity == affinity, idle.affinity is None))
            self._idle.remove(worker)
        else:
            worker = self._start()
        if affinity is not None:
            worker.affinity = affinity
        return worker

    def _start(self) -> Worker:
        try:
            worker = Worker(self._log_dir, child_environment(self._env, self._keep_credentials), self._preload)
        except OSError as error:
            raise ResourceError(
                f"Could not start a worker with its log in {self._log_dir}: {error}. "
                "Check that the folder is writable and that the machine has disk space and memory left."
            ) from error
        self._workers.append(worker)
        return worker

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The pool is closed. Await its jobs inside its `async with` block.")


def region_pool(size: int, timeout: float, log_dir: str | os.PathLike[str], gpu: int | None = None) -> Pool:
    """Workers for candidates. With `gpu`, an index as this process counts, they see that one alone, as their GPU 0."""
    # A region has few kernels, and Inductor's own pool of compilers takes longer to start than they do to compile.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        env["CUDA_VISIBLE_DEVICES"] = str(gpu) if visible is None else visible.split(",")[gpu].strip()
    return Pool(size, timeout, log_dir, env, _REGION_MODULES)
