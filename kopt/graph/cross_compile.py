"""Compiling a replacement's kernels for a GPU that need not be there. Only a build needs this."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from kopt.graph.kernels import KernelCall, check_waits
from kopt.graph.replacement import LoadedReplacement, call_prepare


def cross_compile(
    replacement: LoadedReplacement,
    data: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    arch: int = 90,
    multiprocessors: int = 0,
) -> list[Any]:
    """Each launch's kernel, compiled for `arch` and not run. `multiprocessors` is for stand-ins on no GPU."""
    return [compile_for(call, arch) for call in launches_of(replacement, data, weights, multiprocessors)]


def launches_of(
    replacement: LoadedReplacement,
    data: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    multiprocessors: int = 0,
) -> list[KernelCall]:
    """Those of `prepare` and `run`, on stand-ins. None is made."""
    keywords = replacement.keywords([*data, *weights], multiprocessors=multiprocessors)
    calls: list[KernelCall] = []
    module = replacement.launching_with(calls.append)
    data, weights = (
        [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in group]
        for group in (data, weights)
    )
    with _OnMeta():
        module["run"](*data, *call_prepare(module, weights), **keywords)
    return calls


def compile_for(call: KernelCall, arch: int) -> Any:
    """The launch's kernel compiled for a CUDA architecture such as 90. Needs no GPU."""
    target = GPUTarget("cuda", arch, 32)
    backend = triton.compiler.make_backend(target)
    kernel, keywords = call.kernel, call.options | call.arguments
    bound, specialization, extra = create_function_from_signature(kernel.signature, kernel.params, backend)(**keywords)
    options, signature, constants, attributes = kernel._pack_args(
        backend, call.all_options, bound, specialization, extra
    )
    source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=target, options=options.__dict__)
    check_waits(compiled)
    return compiled


class _OnMeta(torch.overrides.TorchFunctionMode):
    """Keeps what a source makes for a named device, such as a mask, beside the stand-ins for its inputs."""

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return fn(*args, **kwargs | {"device": "meta"} if kwargs.get("device") else kwargs)
