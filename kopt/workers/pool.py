"""A pool of long-lived worker processes. One that crashes, hangs or is left in doubt is replaced."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct

from kopt.errors import KoptError
from kopt.workers.environment import child_environment, only_gpu
from kopt.workers.job import Job, R
from kopt.workers.process import Worker
from kopt.workers.slots import Slots

_MAX_DEFAULT_WORKERS = 8  # for each device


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
        async with self._slots.hold(affinity):
            self._require_open()
            worker = self._take(affinity)
            try:
                return await worker.run(job, self.timeout if timeout is None else timeout)
            except KoptError:
                self._require_open()  # A job that `close` killed did not crash.
                raise
            finally:
                if worker.alive:
                    self._idle.append(worker)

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
        worker = Worker(self._log_dir, child_environment(self._env, self._keep_credentials), self._preload)
        self._workers.append(worker)
        return worker

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("The pool is closed. Await its jobs inside its `async with` block.")


class PoolOptions(Struct, frozen=True):
    """For a machine with a pool on each of its devices. `workers` is its total, and None gives it half its cores."""

    workers: int | None
    timeout: float
    env: dict[str, str] = {}
    preload: tuple[str, ...] = ()

    def pool_size(self, devices: int, cores: int | None = None) -> int:
        cores = len(os.sched_getaffinity(0)) if cores is None else cores
        return max(1, (self.workers or min(_MAX_DEFAULT_WORKERS * devices, cores // 2)) // devices)

    def pools(self, log_dir: Path, gpus: Sequence[int | None] = (None,), cores: int | None = None) -> list[Pool]:
        """The workers of each see its GPU alone. With None, they see what this process does."""
        size = self.pool_size(len(gpus), cores)
        envs = [self.env if gpu is None else self.env | only_gpu(gpu) for gpu in gpus]
        return [Pool(size, self.timeout, log_dir, env, self.preload) for env in envs]
