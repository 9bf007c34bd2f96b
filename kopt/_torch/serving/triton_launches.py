"""Triton launches as torch traces them."""

import contextlib
import copy
import inspect
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap
from torch._library.triton import triton_ops_to_kernels
from triton.tools.tensor_descriptor import TensorDescriptor

# A launch in the model's own code. It returns, by name, new values for the arguments that it writes.
functional_launch = triton_kernel_wrap.triton_kernel_wrapper_functional
mutating_launch = triton_kernel_wrap.triton_kernel_wrapper_mutation
kernel_table = triton_kernel_wrap.kernel_side_table
# Triton's option for a programmatic dependent launch. A replacement's kernel takes it as a constant too.
DEPENDENT = "launch_pdl"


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
        # The wait is inline assembly, at which the analysis would give up and take every argument to be written.
        kwargs = kwargs | {DEPENDENT: False} if DEPENDENT in kwargs else kwargs
        key = kernel, repr(tma_descriptor_metadata), *((name, kind(value)) for name, value in kwargs.items())
        if key not in known:
            known[key] = usual(kernel, kwargs, tma_descriptor_metadata)
        return copy.deepcopy(known[key])

    return mock.patch.object(triton_kernel_wrap, name, analyse)


def launching_dependents() -> contextlib.AbstractContextManager[Any]:
    """Inductor gives the option only to its own kernels. One that does not get it is slower, and still right."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    usual, option = PythonWrapperCodegen.define_kernel, f"{DEPENDENT!r}: True"

    def define(wrapper: Any, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> Any:
        if option in kernel_body and "user_autotune" in kernel_body:  # among its constants
            kernel_body = kernel_body.replace("triton_meta={", f"triton_meta={{{option}, ", 1)
        return usual(wrapper, kernel_name, kernel_body, *args, **kwargs)

    return mock.patch.object(PythonWrapperCodegen, "define_kernel", define)


def written_by(launch: fx.Node) -> list[fx.Node]:
    """The arguments that a traced launch writes. Where torch cannot tell, that is all of them."""
    given: Any = launch.kwargs
    values = fx.map_arg(given["kwargs"], lambda node: node.meta["val"])
    with analysing_once():
        names = triton_kernel_wrap.get_mutated_tensors(
            given["kernel_idx"], given["constant_args_idx"], dict(values), given["tma_descriptor_metadata"]
        )
    return [x for name, x in given["kwargs"].items() if name in names and isinstance(x, fx.Node)]


def may_launch(module: fx.GraphModule) -> bool:
    """Whether it launches Triton kernels, itself or inside a `torch.library.triton_op`."""
    ops = {node.target for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes}
    names = {"::".join(str(op).split(".")[:2]) for op in ops}
    return bool(ops & {functional_launch, mutating_launch} or names & triton_ops_to_kernels.keys())


def record_launch(
    kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], descriptors: dict[str, list[int]]
) -> None:
    """Adds a Triton launch to the trace in progress. This is `wrap_triton`'s last step, which drops descriptors."""
    # Torch 2.11 fails on a plain int that needs 64 bits, and takes the same number in symbolic form.
    varying = {parameter.name for parameter in kernel.fn.params if not parameter.is_constexpr}
    wide = {name: x for name, x in arguments.items() if name in varying and isinstance(x, int) and x >= 2**31}
    arguments = arguments | {name: sympy.Integer(x) for name, x in wide.items()}
    in_graph = {name: value for name, value in arguments.items() if isinstance(value, fx.node.base_types)}
    others = {name: value for name, value in arguments.items() if name not in in_graph}
    mutating_launch(
        kernel_idx=kernel_table.add_kernel(kernel),
        constant_args_idx=kernel_table.add_constant_args(others),
        grid=[grid],  # type: ignore[list-item]
        tma_descriptor_metadata={name: _descriptor_metadata(list(block)) for name, block in descriptors.items()},
        kwargs=in_graph,
    )


def _descriptor_metadata(block: list[Any]) -> Any:
    create: Any = triton_kernel_wrap.create_tma_stable_metadata
    if "descriptor_class" in inspect.signature(create).parameters:  # from torch 2.16
        return create(block, TensorDescriptor.__module__, TensorDescriptor.__name__)
    return create(block)
