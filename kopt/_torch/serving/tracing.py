"""Tracing to ATen ops, at fixed or symbolic sizes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._higher_order_ops import triton_kernel_wrap
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from triton.tools.tensor_descriptor import TensorDescriptor


def autocast_off() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


@dataclass
class Functionalized:
    """AOTAutograd's view of a Dynamo graph. `wrapper` runs `slot[0]` with whatever the ATen graph leaves out."""

    module: fx.GraphModule
    fakes: list[Any]
    static: list[int]
    inputs: dict[int, Any]  # those of Dynamo's inputs that the ATen graph takes as they are, by its positions
    plain: bool  # the ATen graph takes and returns exactly what Dynamo's does, so `wrapper` adds nothing
    wrapper: Callable[..., Any]
    slot: list[Callable[..., Any]]


def functionalize(module: fx.GraphModule, inputs: Sequence[Any]) -> Functionalized:
    slot: list[Callable[..., Any]] = []
    seen: list[Any] = []

    def keep(aten: fx.GraphModule, fakes: list[Any]) -> Callable[..., Any]:
        seen.extend([aten, list(fakes), torch._guards.TracingContext.get().fw_metadata])

        def boxed(args: list[Any]) -> Any:
            return slot[0](*args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    wrapper = aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)(module, list(inputs))
    aten, fakes, meta = seen
    outputs, promised = (len(_pytree.tree_leaves(x.graph.output_node().args)) for x in (aten, module))
    plain = (
        len(fakes) == len(inputs)
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor))
        and outputs == promised
        and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.tokens)
        and meta.grad_enabled_mutation is None
    )
    return Functionalized(aten, fakes, list(meta.static_input_indices), _passed_on(aten, inputs), plain, wrapper, slot)


def _passed_on(aten: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, Any]:
    placeholders = aten.graph.find_nodes(op="placeholder")
    if not any(map(is_traceable_wrapper_subclass, inputs)):
        return dict(enumerate(inputs)) if len(inputs) == len(placeholders) else {}
    # Each such tensor has given way to those inside it.
    origins = enumerate(node.meta.get("desc") for node in placeholders)
    return {position: inputs[origin.idx] for position, origin in origins if isinstance(origin, PlainAOTInput)}


def as_fakes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Inside a backend, stand-ins that belong to its trace; elsewhere the tensors themselves."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fake_mode is None:
        return list(tensors)
    # One each: a tensor that comes twice today would be traced as one input, and may be two after weights change.
    return [context.fake_mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in tensors]


def trace_ops(fn: Callable[..., Any], likes: Sequence[torch.Tensor | Callable[[], torch.Tensor]]) -> fx.GraphModule:
    """The ATen ops that `fn` runs, on stand-ins for tensors, or for what tensor factories would make."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), autocast_off(), mode:
        fakes = [x() if callable(x) else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                 for x in likes]  # fmt: skip
        return make_fx(lambda *args: fn(*args))(*fakes)


def trace_open(
    fn: Callable[..., Any], ranges: Mapping[str, tuple[int, int, int]], make: Callable[..., Sequence[torch.Tensor]]
) -> tuple[fx.GraphModule, list[str]]:
    """The ops of `fn(*sizes, *make(*sizes))`, and what they assume of the sizes besides (example, least, most)."""
    known = ShapeEnv()
    mode, sizes, names = FakeTensorMode(allow_non_fake_inputs=True, shape_env=known), [], {}
    for name, (example, least, most) in ranges.items():
        symbol = known.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        known.constrain_symbol_range(symbol, least, most)
        sizes.append(known.create_symintnode(symbol, hint=example))
        names[symbol] = type(symbol)(name)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), autocast_off(), mode:
        module = make_fx(lambda *args: fn(*args), tracing_mode="symbolic")(*sizes, *make(*sizes))
    return module, [str(guard.expr.xreplace(names)) for guard in known.guards]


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
    table = triton_kernel_wrap.kernel_side_table
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=table.add_kernel(kernel),
        constant_args_idx=table.add_constant_args(others),
        grid=[grid],  # type: ignore[list-item]
        tma_descriptor_metadata={name: _descriptor_metadata(list(block)) for name, block in descriptors.items()},
        kwargs=in_graph,
    )


def _descriptor_metadata(block: list[Any]) -> Any:
    create: Any = triton_kernel_wrap.create_tma_stable_metadata
    if "descriptor_class" in inspect.signature(create).parameters:  # from torch 2.16
        return create(block, TensorDescriptor.__module__, TensorDescriptor.__name__)
    return create(block)


def symbol_of(size: Any) -> Any:
    """The symbol that a symbolic size is; None for a number or a formula."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def evaluator(symbols: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Gives a symbolic number's value, which is symbolic if the symbols' are. An unknown symbol is a KeyError."""
    value = functools.cache(functools.partial(sympy_interp, PythonReferenceAnalysis, dict(symbols)))
    return lambda x: value(x.node.expr) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x


def state_bound(size: torch.SymInt, most: int) -> None:
    torch._check(size <= most)


def _fused_convolution_type(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, stride, padding, dilation, groups = args
    shape = torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups).shape
    layouts = set(map(suggest_memory_format, (x, weight))) - {torch.contiguous_format}
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))


# torch cannot trace these, because nothing tells it their results' shapes.
FUSED_CONVOLUTIONS = (torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default)
_shapes = torch.library.Library("aten", "IMPL", "Meta")
for _op in FUSED_CONVOLUTIONS:
    if not _op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        _shapes.impl(_op, _fused_convolution_type)
