"""Running a Triton kernel on the CPU without TRITON_INTERPRET, which would stop this process compiling for a GPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

# The interpreter has no libdevice. These have the same names and meanings in torch.
_MATH = """
acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot lgamma log log10
log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc
"""
_lock = threading.RLock()


def interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    from triton.runtime import interpreter

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        scope = interpreter._patch_lang(helper.fn)
        try:
            return _interpreted(helper.fn).rewrite()(*args, **kwargs)
        finally:
            scope.restore()

    def math(name: str, *operands: Any) -> Any:
        blocks = [x for x in operands if isinstance(x, tl.tensor)]
        values = (np.array(x.handle.data if isinstance(x, tl.tensor) else x, np.float64) for x in operands)
        result = getattr(torch, name)(*map(torch.from_numpy, values)).numpy().astype(blocks[0].handle.data.dtype)
        shaped = tl.block_type(blocks[0].dtype, list(result.shape)) if any(x.shape for x in blocks) else blocks[0].type
        return tl.tensor(interpreter.TensorHandle(result, blocks[0].dtype), shaped)

    library = {name: functools.partial(math, name) for name in _MATH.split()}
    helpers, quiet = mock.patch.object(JITFunction, "__call__", call_helper), np.errstate(all="ignore")
    with _lock, helpers, mock.patch.dict(vars(libdevice), library), quiet:
        _interpreted(kernel.fn)[grid](**arguments)


@functools.lru_cache(maxsize=256)
def _interpreted(fn: Callable[..., Any]) -> Any:
    from triton.runtime import interpreter

    return interpreter.InterpretedFunction(fn)
