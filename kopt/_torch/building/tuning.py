"""Inductor's tuning during a build: the same search, with less waiting, and once for each kernel."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes

from kopt._torch.building.parallel_tuning import Context, PutOff, allowing_rounds, compiling_neighbours


@contextlib.contextmanager
def quick_tuning(compiling: Context, timing: Context) -> Iterator[None]:
    """Inside the block, Inductor's tuner compiles within `compiling()` and measures within `timing()`.

    Inductor finds a tuned config by the kernel's name, which holds its place in the graph. So each stitched version of
    a model would tune the kernels that it kept again, and gate 4 would compare the luck of two searches.
    """
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    measure, survey = benchmarker.benchmark_gpu, CachingAutotuner.benchmark_all_configs
    descend, to_host = CachingAutotuner._coordinate_descent_tuning, CachingAutotuner.copy_args_to_cpu_if_needed

    def measure_bare(*args: Any, **kwargs: Any) -> Any:
        # A graph's first run is watched in Python, which slows each of the hundreds of ops in a measurement.
        with timing(), torch._C.DisableTorchFunction(), _disable_current_modes():
            return measure(*args, **kwargs)

    def to_host_if_full(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # Rather than raise the peak of memory, Inductor would restore what a kernel overwrites from the host, within
        # each timed run. That takes many times as long as the kernel, and hides the differences between configs.
        return {} if _can_clone(kernel, args, kwargs) else to_host(kernel, *args, **kwargs)

    def survey_once(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return dict.fromkeys(kernel.launchers, 0.0) if _recall(kernel) else survey(kernel, *args, **kwargs)

    def descend_once(kernel: Any, start: Any, *args: Any, **kwargs: Any) -> Any:
        if known := _recall(kernel):
            # Inductor marks the very object that it gets as tuned, and then takes the launcher of an equal one.
            best = start.config if start.config == known else known
            with mock.patch.object(kernel.coordesc_tuner, "autotune", lambda *_: best):
                return descend(kernel, start, *args, **kwargs)
        try:
            with compiling_neighbours(kernel):
                launcher = descend(kernel, start, *args, **kwargs)
        except PutOff:
            return start
        _remember(kernel, launcher.config)
        return launcher

    with (
        allowing_rounds(compiling),
        mock.patch.object(benchmarker, "benchmark_gpu", measure_bare),
        mock.patch.object(CachingAutotuner, "copy_args_to_cpu_if_needed", to_host_if_full),
        mock.patch.object(CachingAutotuner, "benchmark_all_configs", survey_once),
        mock.patch.object(CachingAutotuner, "_coordinate_descent_tuning", descend_once),
    ):
        yield


def _can_clone(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the arguments that it overwrites take under half of the device's free memory."""
    named = dict(zip(kernel.fn.arg_names, args, strict=False)) | dict(kwargs)
    written = [x for name, x in named.items() if name in kernel.mutated_arg_names and x.is_cuda]
    needed = sum(x.untyped_storage().nbytes() for x in written)
    return not written or 2 * needed < torch.cuda.mem_get_info(written[0].device)[0]


def _record(kernel: Any) -> Path | None:
    """In Inductor's cache, by all of a kernel but its name. Only coordinate descent leaves one.

    Its text alone would not do: the code around it can rely on a value in its config, such as a reduction's split.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    meta = kernel.inductor_meta
    cached = meta.get("autotune_local_cache") and not meta.get("force_disable_caches")
    if not (cached and meta.get("coordinate_descent_tuning")) or kernel.deterministic_mode:
        return None
    unnamed = meta | {"kernel_name": "", "autotune_hints": sorted(map(str, meta.get("autotune_hints", ())))}
    facts = kernel.fn.src.partition("(")[2], kernel.size_hints, kernel.heuristic_type, kernel.triton_meta, unnamed
    digest = hashlib.sha256(repr(facts).encode())
    return Path(cache_dir(), "kopt", f"{digest.hexdigest()}.json")


def _recall(kernel: Any) -> triton.Config | None:
    with contextlib.suppress(OSError, ValueError):
        if path := _record(kernel):
            return triton.Config(**json.loads(path.read_bytes()))
    return None


def _remember(kernel: Any, config: triton.Config) -> None:
    from torch._inductor.codecache import write_atomic

    if path := _record(kernel):
        fields = {name: getattr(config, name) for name in ("kwargs", "num_warps", "num_stages")}
        write_atomic(str(path), json.dumps(fields), make_dirs=True)
