"""Tracing a model's own Triton launches on a machine without a GPU."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable
from torch._higher_order_ops import triton_kernel_wrap
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def tracing_kernels() -> Iterator[None]:
    """Has Dynamo capture a model's Triton launches without a GPU, as it does with one."""
    usual = VariableBuilder._wrap

    def wrap(builder: Any, value: Any) -> Any:
        if not issubclass(type(value), JITFunction | Autotuner):
            return usual(builder, value)
        builder.install_guards(GuardBuilder.ID_MATCH)
        return TritonKernelVariable(value, None, None, source=builder.source)

    analyse = targeting_a_gpu()(triton_kernel_wrap.generate_ttir)
    with (
        mock.patch.object(VariableBuilder, "_wrap", wrap),
        mock.patch.object(triton_kernel_wrap, "generate_ttir", analyse),
    ):
        yield


@contextlib.contextmanager
def targeting_a_gpu() -> Iterator[None]:
    """Lets Triton make a kernel's IR, from which torch learns what the kernel writes."""
    driver = types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield
