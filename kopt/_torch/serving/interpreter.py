"""Running a Triton kernel on the CPU without TRITON_INTERPRET, which would stop this process compiling for a GPU."""

import contextlib
import dataclasses
import functools
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

KERNELS = (JITFunction, Autotuner)

# The interpreter has no libdevice. These have the same names and meanings in torch.
_MATH = """
acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot lgamma log log10
log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
_lock = threading.RLock()


def interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    from triton.runtime import interpreter

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)

    def math(name: str, *operands: Any) -> Any:
        blocks = [x for x in operands if isinstance(x, tl.tensor)]
        values = (np.array(x.handle.data if isinstance(x, tl.tensor) else x, np.float64) for x in operands)
        result = getattr(torch, name)(*map(torch.from_numpy, values)).numpy().astype(blocks[0].handle.data.dtype)
        shaped = tl.block_type(blocks[0].dtype, list(result.shape)) if any(x.shape for x in blocks) else blocks[0].type
        return tl.tensor(interpreter.TensorHandle(result, blocks[0].dtype), shaped)

    def patch_tensors(kind: Any, scope: Any, usual: Callable[..., None] = interpreter._patch_lang_tensor) -> None:
        usual(kind, scope)
        # Triton 3.6 calls `int` on an array of one value, which NumPy 2.4 refuses.
        scope.set_attr(kind, "__index__", lambda x: int(x.handle.data.item()))

    def binary_op(*operands: Any, usual: Callable[..., Any] = interpreter.InterpreterBuilder.binary_op) -> Any:
        """Triton gives a comparison its operands' type, so a broadcast one is numbers, which 3.9 refuses as a mask."""
        result = usual(builder, *operands)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    library = {name: functools.partial(math, name) for name in _MATH.split()}
    helpers = mock.patch.object(JITFunction, "__call__", call_helper)
    # Triton tests every int32 operation for overflow, and then drops the verdict unless it is debugging.
    builder = interpreter.interpreter_builder
    unchecked = mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    indices = mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensors)
    comparisons = mock.patch.object(builder, "binary_op", binary_op)
    with _lock, helpers, mock.patch.dict(vars(libdevice), library), _quiet(), unchecked, indices, comparisons:
        # Triton patches the modules that a function sees, which is slow. Helpers may see either, so both go at once.
        scope = interpreter._patch_lang(types.FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core}))
        try:
            _interpreted(kernel.fn)[grid](**arguments)
        finally:
            scope.restore()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A GPU says nothing of overflows and NaNs. NumPy warns of some, as of an all-NaN row, whatever its error state."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@contextlib.contextmanager
def around_launches(launch: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, each `run(kernel, ...)` of a model's own kernels becomes `launch(run, kernel, ...)`."""
    hidden = torch.compiler.disable(launch)  # Dynamo would trace it after a graph break

    def around(usual: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: hidden(usual, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for kind in KERNELS:
            stack.enter_context(mock.patch.object(kind, "run", around(kind.run)))
        yield


def interpreting() -> contextlib.AbstractContextManager[None]:
    """Inside the block, a model's own launches on CPU tensors are interpreted."""

    def launch(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*args, *kwargs.values()))
        return (usual if on_gpu else run_on_cpu)(*args, **kwargs)

    return around_launches(launch)


def run_on_cpu(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """In place of a kernel's `run`. The interpreter's times say nothing, so autotuning takes the first config."""
    if isinstance(kernel, Autotuner):
        inner = kernel.fn
        run = functools.partial(run_on_cpu, inner) if isinstance(inner, JITFunction) else inner.run
        run(*args, grid=grid, warmup=warmup, **kwargs | kernel.configs[0].all_kwargs())
        return
    given = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **given)
    bound.apply_defaults()
    interpret(kernel, tuple(grid(bound.arguments) if callable(grid) else grid), dict(bound.arguments))


@functools.lru_cache(maxsize=256)
def _interpreted(fn: types.FunctionType) -> Any:
    """Of a copy, since the interpreter adds its own names to a function's globals, and ignores its closure."""
    from triton.runtime import interpreter

    cells = {name: cell.cell_contents for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)}
    copy = types.FunctionType(fn.__code__, fn.__globals__ | cells, fn.__name__, fn.__defaults__, fn.__closure__)
    return interpreter.InterpretedFunction(functools.update_wrapper(copy, fn))
