"""Where region jobs run: beside the model, on `--devices` or on `--ray`. Only a device like the model's will do."""

import functools
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from kopt.bundle.compat import kind
from kopt.bundle.schema import Environment
from kopt.capture.schema import Target
from kopt.errors import UsageError
from kopt.options import Options
from kopt.pipeline.device.jobs import DescribeDevice, ListGpus
from kopt.progress import Progress
from kopt.workers.balancer import RunJob
from kopt.workers.gpus import GpuPools
from kopt.workers.job import Job
from kopt.workers.pool import Pool, PoolOptions
from kopt.workers.ray.cluster import Cluster

OnModel = Callable[[Job[Any]], Awaitable[Any]]

_PRELOAD = ("kopt.pipeline.device.region_gates", "torch._inductor.compile_fx")
# A region has few kernels, and Inductor's own pool of compilers takes longer to start than they do to compile.
_ENV = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
# These override the precision flags, and torch does not report them.
_PRECISION_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)


class LocalGpus(GpuPools):
    def __init__(self, options: Options, logs: Path, progress: Progress) -> None:
        super().__init__()
        self._options, self._logs, self._progress = options, logs, progress
        self._wanted = sorted(set(options.devices or ()))

    async def find(self, on_model: OnModel) -> None:
        self._visible: tuple[Environment, ...] = await on_model(ListGpus())
        if absent := [index for index in self._wanted if index >= len(self._visible)]:
            seen = ", ".join(f"{index}: {gpu.name}" for index, gpu in enumerate(self._visible)) or "no GPU"
            mask = os.environ.get("CUDA_VISIBLE_DEVICES")
            under = "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}, and counts those from 0"
            raise UsageError(
                f"--devices names GPU {absent[0]}, and torch sees {seen}{under}. Name visible GPUs, or drop --devices."
            )

    async def choose(self, target: Target) -> None:
        model = target.environment
        if model.device != "cuda":
            raise UsageError("--devices names GPUs, and the model is on the CPU. Move it to a GPU, or drop --devices.")
        for index in self._wanted:
            if (other := kind(self._visible[index])) != kind(model):
                raise UsageError(
                    f"GPU {index} is {other}, and the model's is {kind(model)}. Results from one do not hold for the "
                    f"other, so take {index} out of --devices."
                )
        # The model's own GPU comes last, since it has other work.
        order = sorted(self._wanted, key=lambda index: index == target.index)
        self.use(order, _pool_options(self._options), self._logs)
        gpus = ", ".join(map(str, self._wanted))
        self._progress.say(f"Candidates run on GPU {gpus}, and the model on GPU {target.index}")


class RayNodes(Cluster):
    async def find(self, on_model: OnModel) -> None:
        await self.join()

    async def choose(self, target: Target) -> None:
        model = target.environment
        await self.reserve(model.device == "cuda", functools.partial(_differences, model))
        self._progress.say(f"The model's own jobs run here, on {model.name}")


# `find` refuses what is wrong whatever the model, before that is loaded. `choose` takes the devices like the model's.
Spread = LocalGpus | RayNodes


def spread_for(options: Options, logs: Path, progress: Progress) -> Spread | None:
    if options.ray is None:
        return LocalGpus(options, logs, progress) if options.devices else None
    if options.devices:
        raise UsageError("--devices and --ray are two ways to spread a build. Give one of them.")
    return RayNodes(options.ray, _pool_options(options), logs, progress)


def region_pool(options: Options, logs: Path) -> Pool:
    """Workers for the model's own device."""
    return _pool_options(options).pools(logs)[0]


def _pool_options(options: Options) -> PoolOptions:
    return PoolOptions(options.workers, options.job_timeout, _ENV, _PRELOAD)


async def _differences(model: Environment, run: RunJob) -> str:
    """How a node's device differs from the model's."""
    device, variables = await run(DescribeDevice(model, _PRECISION_VARIABLES), None)
    there = _facts(device) | variables
    here = _facts(model) | {name: os.environ.get(name, "unset") for name in _PRECISION_VARIABLES}
    unlike = [what for what in here if what in there and there[what] != here[what]]
    return ", ".join(f"{what} is {there[what]} there and {here[what]} here" for what in unlike)


def _facts(environment: Environment) -> dict[str, str]:
    facts = {"the device": kind(environment), "torch": environment.torch, "Triton": environment.triton}
    return facts | {f"the flag {flag}": value for flag, value in environment.precision.items()}
