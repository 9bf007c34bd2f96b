"""A model's own Triton launches as torch traces them, and tracing and compiling them without a GPU."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap
from torch._library.triton import triton_ops_to_kernels
from torch._prims_common import clone_preserve_strides
from torch.utils._pytree import tree_leaves, tree_map_only

from kopt._torch.serving import interpreter

# A launch in the model's own code. It returns, by name, new values for the arguments that it writes.
functional_launch = triton_kernel_wrap.triton_kernel_wrapper_functional
mutating_launch = triton_kernel_wrap.triton_kernel_wrapper_mutation
kernel_table = triton_kernel_wrap.kernel_side_table

_cpu_launches: list[Callable[..., list[torch.Tensor]]] = []


@contextlib.contextmanager
def tracing_kernels() -> Iterator[None]:
    """Has Dynamo capture a model's Triton launches without a GPU, as it does with one."""
    if torch.cuda.is_available():
        yield
        return
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.functions import TritonKernelVariable

    usual = VariableBuilder._wrap

    def wrap(builder: Any, value: Any) -> Any:
        if not issubclass(type(value), interpreter.KERNELS):
            return usual(builder, value)
        builder.install_guards(GuardBuilder.ID_MATCH)
        return TritonKernelVariable(value, None, None, source=builder.source)

    analyse = interpreter.targeting_a_gpu()(triton_kernel_wrap.generate_ttir)
    with (
        mock.patch.object(VariableBuilder, "_wrap", wrap),
        mock.patch.object(triton_kernel_wrap, "generate_ttir", analyse),
    ):
        yield


def analysing_once() -> contextlib.AbstractContextManager[Any]:
    """To learn what a launch writes, torch compiles its kernel to TTIR: four times, and again in each layer."""
    from torch._inductor.ir import TensorBox

    name = next(x for x in ("identify_accessed_tensors", "identify_mutated_tensors") if hasattr(triton_kernel_wrap, x))
    usual, known = getattr(triton_kernel_wrap, name), dict[object, Any]()

    def kind(value: Any) -> object:
        """As much of an argument as that analysis sees."""
        if isinstance(value, torch.SymInt | sympy.Expr):
            return None
        return value.dtype if isinstance(value, torch.Tensor | TensorBox) else repr(value)

    def analyse(kernel: Any, kwargs: dict[str, Any], tma_descriptor_metadata: Any) -> Any:
        key = kernel, repr(tma_descriptor_metadata), *((name, kind(value)) for name, value in kwargs.items())
        if key not in known:
            known[key] = usual(kernel, kwargs, tma_descriptor_metadata)
        return copy.deepcopy(known[key])

    return mock.patch.object(triton_kernel_wrap, name, analyse)


@contextlib.contextmanager
def launching_on_cpu(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[None]:
    """Inductor cannot launch Triton on a CPU, so there each launch becomes a custom op that interprets it."""
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs)
    if on_gpu or not _may_launch(module):
        yield
        return
    usual = type(functional_launch).__call__

    def divert(op: Any, **call: Any) -> dict[str, torch.Tensor]:
        given, written = call["kwargs"], call["tensors_to_clone"]
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in given.values()):
            return usual(op, **call)
        names = [*written, *(name for name, x in given.items() if isinstance(x, torch.Tensor) and name not in written)]
        # From torch 2.15, a written view comes with its base, for Inductor's sake. The interpreter gets real memory.
        call.pop("tensor_bases", None)
        rest = call | {"kwargs": {name: x for name, x in given.items() if name not in names}}
        sizes = [x for x in tree_leaves(rest) if isinstance(x, torch.SymInt)]

        def launch(tensors: list[torch.Tensor], numbers: list[int]) -> list[torch.Tensor]:
            known = iter(numbers)
            now = tree_map_only(torch.SymInt, lambda _: next(known), rest)
            with interpreter.interpreting():
                made = usual(op, **now | {"kwargs": now["kwargs"] | dict(zip(names, tensors, strict=True))})
            return [made[name] for name in written]

        _cpu_launches.append(launch)
        results = _launch_on_cpu(len(_cpu_launches) - 1, [given[name] for name in names], sizes, len(written))
        return dict(zip(written, results, strict=True))

    # A hit in AOTAutograd's cache would skip the trace that fills `_cpu_launches`.
    with (
        mock.patch.object(type(functional_launch), "__call__", divert),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def _may_launch(module: fx.GraphModule) -> bool:
    ops = {node.target for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes}
    names = {"::".join(str(op).split(".")[:2]) for op in ops}
    return bool(ops & {functional_launch, mutating_launch} or names & triton_ops_to_kernels.keys())


@torch.library.custom_op("kopt::launch_on_cpu", mutates_args=())
def _launch_on_cpu(number: int, tensors: list[torch.Tensor], sizes: list[int], written: int) -> list[torch.Tensor]:
    return _cpu_launches[number](tensors, sizes)


@_launch_on_cpu.register_fake
def _(number: int, tensors: list[torch.Tensor], sizes: list[int], written: int) -> list[torch.Tensor]:
    return list(map(clone_preserve_strides, tensors[:written]))
