"""A replacement's Triton launches, which are either run at once or recorded in a trace."""

import functools
import hashlib
import inspect
import linecache
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt._torch.serving.launch_operands import order_interpreted_writes
from kopt._torch.serving.tensors import storage_id
from kopt._torch.serving.triton_launches import DEPENDENT, record_launch
from kopt.bundle.allowlist import check_source
from kopt.errors import ReplacementError

FILE_PREFIX = "<replacement "
# Inductor drops every other launch option, so the kernel that served would not be the one that was gated.
OPTIONS = {"num_warps": 4, "num_stages": 3}
# The instructions of PTX that touch global memory, and the wait for the launch before.
_WAIT = "griddepcontrol.wait"
_ACCESS = re.compile(rf"(?<![\w.])({_WAIT}|(?:ld|st|atom|red|cp)\.(?![\w.:]*prefetch)[\w.:]*global)")


@dataclass(frozen=True)
class KernelCall:
    """A launch with nothing left to decide: every argument by name, a grid of three numbers, and its options."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, int]

    def tensors(self) -> dict[str, torch.Tensor]:
        values = {name: x.base if isinstance(x, TensorDescriptor) else x for name, x in self.arguments.items()}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def descriptors(self) -> dict[str, list[int]]:
        return {name: x.block_shape for name, x in self.arguments.items() if isinstance(x, TensorDescriptor)}

    @property
    def is_dependent(self) -> bool:
        return bool(self.arguments.get(DEPENDENT))

    @property
    def all_options(self) -> dict[str, int]:
        return self.options | ({DEPENDENT: True} if self.is_dependent else {})

    def interpreted_arguments(self) -> dict[str, Any]:
        """The interpreter ends each launch before the next, and has no inline assembly."""
        return self.arguments | ({DEPENDENT: False} if DEPENDENT in self.arguments else {})


@functools.lru_cache(maxsize=128)
def execute(source: str) -> dict[str, Any]:
    """The names that a source defines, once it has passed the allow-list."""
    check_source(source)
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    filename = f"{FILE_PREFIX}{digest}>"
    # Triton reads a kernel's text back through `inspect`, and this way no file is written.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module: dict[str, Any] = {"__name__": f"replacement_{digest}"}
    exec(compile(source, filename, "exec", dont_inherit=True), module)
    return module


def is_kernel(value: Any) -> bool:
    return isinstance(value, JITFunction | Autotuner | Heuristics)


def autotune_choices(kernel: Any) -> int:
    """How many configs `@triton.autotune` lists for the kernel; 0 without it."""
    while isinstance(kernel, Heuristics):
        kernel = kernel.fn
    return len(kernel.configs) if isinstance(kernel, Autotuner) else 0


class Launcher:
    """Stands in for a kernel in `run`. It applies the frozen autotune config and the heuristics itself."""

    def __init__(self, kernel: Any, choice: int, launch: Callable[[KernelCall], None]) -> None:
        self.kernel, self.choice, self.launch = kernel, choice, launch

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self.launch(self._resolve(grid, args, kwargs))

    def _resolve(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
        kernel = self.kernel
        while not isinstance(kernel, JITFunction):
            if isinstance(kernel, Heuristics):
                for name, rule in kernel.values.items():
                    kwargs[name] = rule(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            else:
                config = kernel.configs[self.choice]
                if kernel.reset_to_zero or kernel.restore_value or config.pre_hook:
                    raise ReplacementError("Autotune hooks never run, as tuning is frozen. Zero buffers in `run`.")
                kwargs |= config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
            kernel = kernel.fn
        options = {name: kwargs.get(name, default) for name, default in OPTIONS.items()}
        kwargs = {name: value for name, value in kwargs.items() if name in kernel.arg_names or name not in options}
        try:
            bound = inspect.signature(kernel.fn).bind(*args, **kwargs)
        except TypeError as error:
            raise ReplacementError(
                f"The launch of {kernel.__name__} does not fit its parameters: {error}. "
                f"The only launch options are num_warps, num_stages and, if it is a parameter too, {DEPENDENT}."
            ) from None
        bound.apply_defaults()
        sizes = tuple(grid(bound.arguments | options) if callable(grid) else grid)
        call = KernelCall(kernel, (*sizes, 1, 1)[:3], dict(bound.arguments), options)
        for name in call.descriptors():
            given = call.arguments[name]
            if (tuple(given.shape), tuple(given.strides)) != (given.base.shape, given.base.stride()):
                raise ReplacementError(f"Descriptor {name} is not its tensor's. Use TensorDescriptor.from_tensor.")
        return call


def launch_now(call: KernelCall) -> None:
    gpus = [tensor.device for tensor in call.tensors().values() if tensor.is_cuda]
    if not gpus:
        from kopt._torch.serving.interpreter import interpret

        interpret(call.kernel, call.grid, call.interpreted_arguments())
        return
    with torch.cuda.device(gpus[0]):
        check_waits(call.kernel[call.grid](**(call.options | call.arguments)))


def check_waits(compiled: Any) -> None:
    """A dependent launch starts while earlier kernels still run. No draw could be relied on to show that race."""
    if getattr(compiled.metadata, DEPENDENT, False) and (first := _first_access(compiled.asm["ptx"])) != _WAIT:
        fault = f"has {first} before it waits" if first else "never waits"
        raise ReplacementError(f"{compiled.name} sets {DEPENDENT}, and {fault}. Call `gdc_wait()` first.")


@functools.lru_cache(maxsize=128)
def _first_access(ptx: str) -> str:
    return found[1] if (found := _ACCESS.search(ptx)) else ""


def record(call: KernelCall, source: str, read_only: Collection[int]) -> None:
    """Adds the launch to the trace in progress. `read_only` holds the storage ids of the replacement's inputs."""
    tensors, descriptors = call.tensors(), call.descriptors()
    for name in (parameter.name for parameter in call.kernel.params if parameter.is_constexpr):
        if isinstance(call.arguments[name], torch.SymInt):
            call.arguments[name] = int(call.arguments[name])  # which the trace notes as an assumption
    if any(tensor.is_cuda for tensor in tensors.values()):
        kernel = triton.autotune([triton.Config({}, **call.options)], key=[])(call.kernel)
        record_launch(kernel, call.grid, call.arguments | tensors, descriptors)
    else:
        from kopt._torch.serving.cpu_launches import record_interpreted

        order_interpreted_writes()
        written = [name for name, tensor in tensors.items() if storage_id(tensor) not in read_only]
        record_interpreted(call.kernel, source, call.grid, call.interpreted_arguments() | tensors, descriptors, written)
