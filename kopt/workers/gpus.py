"""`--devices`: a pool of workers for each of this machine's GPUs."""

import asyncio
import functools
import math
import os
from typing import Any

from kopt.bundle.compat import kind
from kopt.bundle.schema import Environment
from kopt.capture.schema import Target
from kopt.errors import UsageError
from kopt.pipeline.device.jobs import ListGpus
from kopt.workers.job import Job
from kopt.workers.pool import Pool, region_pool, workers_each
from kopt.workers.spread import Lane, OnModel, Spread, moved


class Gpus(Spread):
    _visible: tuple[Environment, ...] = ()
    _pools: tuple[Pool, ...] = ()

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools))

    async def find(self, on_model: OnModel) -> None:
        self._visible = await on_model(ListGpus())
        if absent := [index for index in self._wanted if index >= len(self._visible)]:
            seen = ", ".join(f"{index}: {gpu.name}" for index, gpu in enumerate(self._visible)) or "no GPU"
            mask = os.environ.get("CUDA_VISIBLE_DEVICES")
            under = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}, and counts those from 0"
            raise UsageError(
                f"--devices names GPU {absent[0]}, and torch sees {seen}{under}. Name visible GPUs, or drop --devices."
            )

    async def enlist(self, target: Target) -> None:
        model = target.environment
        if model.device != "cuda":
            raise UsageError("--devices names GPUs, and the model is on the CPU. Move it to a GPU, or drop --devices.")
        for index in self._wanted:
            if (other := kind(self._visible[index])) != kind(model):
                raise UsageError(
                    f"GPU {index} is {other}, and the model's is {kind(model)}. Results from one do not hold for the "
                    f"other, so take {index} out of --devices."
                )
        size = workers_each(self._options.workers, len(self._wanted))
        # Ties go to the first lane, and the model's own GPU has other work.
        order = sorted(self._wanted, key=lambda index: index == target.index)
        self._pools = tuple(region_pool(size, self._options.job_timeout, self._logs, index) for index in order)
        self._lanes = [Lane(size, functools.partial(_run, pool)) for pool in self._pools]
        self._say(f"Candidates run on GPU {', '.join(map(str, self._wanted))}, and the model on GPU {target.index}")

    def warm(self, count: int) -> None:
        for position, pool in enumerate(self._pools):
            pool.warm(math.ceil((count - position) / len(self._pools)))

    @property
    def _wanted(self) -> list[int]:
        return sorted(set(self._options.devices or ()))


async def _run(pool: Pool, job: Job[Any], affinity: str | None) -> Any:
    return await pool.run(moved(job), affinity)
