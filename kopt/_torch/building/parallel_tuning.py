"""Coordinate descent for all of a graph's kernels side by side.

Inductor finishes one kernel before it starts the next, and compiles one config at a time. On a shared device, each step
then waits its turn. Here a kernel that needs new configs is put off, and the graph runs again once all are compiled.
The tuner keeps its timings, so it retraces its steps without measuring, and the search is the one that it would make.
"""

import concurrent.futures
import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kopt._torch.serving.cuda_graphs import may_capture

Context = Callable[[], contextlib.AbstractContextManager[Any]]
Wanted = list[tuple[Any, Any]]  # kernels, each with a config

_ALIGNMENT = 16
_compiling = contextvars.ContextVar[Context | None]("compiling", default=None)
_wanted = contextvars.ContextVar[Wanted | None]("wanted", default=None)


class PutOff(Exception):
    """The descent goes on at the kernel's next launch."""


@contextlib.contextmanager
def allowing_rounds(compiling: Context) -> Iterator[None]:
    from torch._inductor import compile_fx

    cudagraphify = compile_fx.cudagraphify

    def bypassed(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """A second run would record the CUDA graph, in which nothing can be timed."""
        graphed = cudagraphify(model, *args, **kwargs)

        def run(inputs: list[Any]) -> Any:
            if _wanted.get() is None:
                return graphed(inputs)
            if not any(isinstance(x, torch.Tensor) and x.data_ptr() % _ALIGNMENT for x in inputs):
                return model(inputs)
            with _setting(_wanted, None):  # only the CUDA graph's wrapper aligns them
                return graphed(inputs)

        return run

    with _setting(_compiling, compiling), mock.patch.object(compile_fx, "cudagraphify", bypassed):
        yield


def tune(run: Callable[[], object]) -> None:
    """Calls `run` at least once, and until the kernels that it launches are tuned."""
    if _compiling.get() is None:
        run()
        return
    while True:
        wanted: Wanted = []
        try:
            with _setting(_wanted, wanted), _setting(may_capture, False):
                run()
        finally:
            for kernel, _ in wanted:
                kernel._cached_launcher = None  # with one, a newer torch skips the tuner
        if not wanted:
            return
        _compile(wanted)


def compiling_neighbours(kernel: Any) -> contextlib.AbstractContextManager[Any]:
    """Around a descent: the neighbours of each new best config are compiled together. Within `tune`, raises PutOff."""
    tuner, seen = kernel.coordesc_tuner, vars(kernel).setdefault("_kopt_seen", set())
    compare = tuner.compare_config

    def compile_and_compare(measure: Any, candidate: Any, best: Any, timing: float) -> Any:
        if str(best) not in seen:
            seen.add(str(best))
            steps = [(kernel, config) for config in _neighbours(tuner, best)]
            if steps and (wanted := _wanted.get()) is not None:
                wanted += steps
            else:
                _compile(steps)
        if any(other is kernel for other, _ in _wanted.get() or ()):
            raise PutOff
        return compare(measure, candidate, best, timing)

    return mock.patch.object(tuner, "compare_config", compile_and_compare)


def _neighbours(tuner: Any, best: Any) -> Iterator[Any]:
    from torch._inductor.runtime import coordinate_descent_tuner as descent

    for name in tuner.tunable_fields:
        now = descent.get_field(best, name)
        for value in () if now is None else tuner.get_neighbour_values(name, now):
            descent.set_field(config := copy.deepcopy(best), name, value)
            if tuner.is_valid_config(config) and tuner.lookup_in_cache(config) is None:
                yield config


def _compile(wanted: Wanted) -> None:
    """Fills Triton's cache. The tuner meets any error again itself."""
    if wanted and (compiling := _compiling.get()):
        with compiling(), concurrent.futures.ThreadPoolExecutor() as threads:
            for kernel, config in wanted:
                threads.submit(kernel._precompile_config, config)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
