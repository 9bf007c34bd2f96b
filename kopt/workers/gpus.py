"""A pool of workers for each of this machine's GPUs."""

import asyncio
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kopt.workers.balancer import Balancer, Device
from kopt.workers.job import Job
from kopt.workers.pool import Pool, PoolOptions


class GpuPools(Balancer):
    _pools: Sequence[Pool] = ()

    def use(self, gpus: Sequence[int], options: PoolOptions, log_dir: Path) -> None:
        """Of two GPUs that are equally busy, a job goes to the earlier."""
        self._pools = options.pools(log_dir, gpus)
        self._devices = [Device(pool.size, functools.partial(_run, pool)) for pool in self._pools]

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools))

    def warm(self, count: int) -> None:
        for position, pool in enumerate(self._pools):
            pool.warm(math.ceil((count - position) / len(self._pools)))


async def _run(pool: Pool, job: Job[Any], affinity: str | None) -> Any:
    return await pool.run(job.moved(job.input_files()), affinity)
