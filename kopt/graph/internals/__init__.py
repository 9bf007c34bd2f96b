"""Every use of torch's private APIs, so that a new torch version is checked in one place.

This file compiles with Inductor, and gathers the names that the rest of kopt uses.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _python_dispatch, _pytree

from kopt._torch.tensors import storage_id, version
from kopt.graph.internals.fast_path import fused_layers, spelling_out
from kopt.graph.internals.frames import compile_apart, dynamic_axes, recompile_unless
from kopt.graph.internals.hooks import around_compiler, recording_output
from kopt.graph.internals.launches import analysing_once, kernel_table, launching_on_cpu, mutating_launch, own_launch
from kopt.graph.internals.recurrent import RECURRENT_OPS, depends_on_values, recurrent_layers
from kopt.graph.internals.rounds import tune
from kopt.graph.internals.tracing import (
    as_fakes,
    autocast_off,
    autocast_on,
    evaluator,
    functionalize,
    record_launch,
    state_bound,
    symbol_of,
    trace_open,
    trace_ops,
)
from kopt.graph.internals.trimming import trusting_last_inputs, without_idle_wrapper

__all__ = [
    "NEEDS_VALUES",
    "RECURRENT_OPS",
    "OpOverload",
    "TorchDispatchMode",
    "around_compiler",
    "as_fakes",
    "autocast_off",
    "autocast_on",
    "compile_apart",
    "depends_on_values",
    "dynamic_axes",
    "evaluator",
    "functionalize",
    "fused_layers",
    "inductor",
    "inductor_config",
    "inductor_for_aten",
    "keep_gpu_busy",
    "mutating_launch",
    "own_launch",
    "recompile_unless",
    "record_launch",
    "recording_output",
    "recurrent_layers",
    "schema_of",
    "spelling_out",
    "state_bound",
    "storage_id",
    "symbol_of",
    "trace_open",
    "trace_ops",
    "tree_leaves",
    "tree_map_only",
    "trusting_last_inputs",
    "tune",
    "version",
    "without_idle_wrapper",
]

# What a trace raises where the code asks for a tensor's values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def inductor_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for these torch.compile arguments. Raises RuntimeError for an unknown mode or option."""
    wrapper = torch._TorchCompileInductorWrapper(arguments.get("mode"), arguments.get("options"), None)
    return dict(wrapper.config)


def inductor(module: fx.GraphModule, inputs: Sequence[Any], config: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx

    with launching_on_cpu(module, inputs):
        compiled: Any = compile_fx.compile_fx(module, list(inputs), config_patches=_float_settings(module) | {**config})
    return compiled


def inductor_for_aten(
    module: fx.GraphModule, inputs: Sequence[Any], static: Iterable[int], config: Mapping[str, Any]
) -> Callable[..., Any]:
    """Compiles an ATen graph. CUDA graphs would copy every input that is not marked static on each call."""
    static = set(static)
    module.meta["dynamo_compile_id"] = torch._guards.CompileContext.current_compile_id()
    constants = itertools.chain(module.named_parameters(), module.named_buffers())
    module._param_name_to_source = {name: ConstantSource(name) for name, _ in constants}  # type: ignore[assignment]
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node._dynamo_source = None
        if position in static:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    _keep_layouts(module)
    with autocast_off(), without_idle_wrapper(), analysing_once():
        compiled = inductor(module, inputs, _launch_settings(module) | dict(config))
    # Dynamo hides whatever a backend returns from itself, so the wrapper that does the same here only costs time.
    compiled = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    # Inductor reads these again when it loads the kernels, so `portable.save` keeps them.
    vars(compiled)["_kopt_settings"] = _launch_settings(module)
    return compiled


def _float_settings(module: fx.GraphModule) -> dict[str, Any]:
    """Triton passes a Python float as float32. As Inductor's float64, it would change a kernel or break it."""
    for node in module.graph.nodes:
        if node.target is mutating_launch or node.target is own_launch:
            given = kernel_table.get_constant_args(node.kwargs["constant_args_idx"]) | node.kwargs["kwargs"]
            if any(isinstance(value, float) for value in given.values()):
                return {"_use_fp64_for_unbacked_floats": False}
    return {}


def _launch_settings(module: fx.GraphModule) -> dict[str, Any]:
    launches = module.graph.find_nodes(op="call_function", target=mutating_launch)
    theirs = module.graph.find_nodes(op="call_function", target=own_launch)
    settings = _float_settings(module)
    if launches and not any(node.kwargs["tma_descriptor_metadata"] for node in (*launches, *theirs)):
        # The quick launcher that Inductor uses for its own kernels. It cannot pass descriptors.
        settings["static_launch_user_defined_triton_kernels"] = True
    elif launches:
        # A descriptor needs 16-byte alignment. Inductor copies an input that lacks it, but by default only if the
        # input that it compiled for had it.
        settings["assume_aligned_inputs"] = True
    return settings


def _fused_convolution_type(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, stride, padding, dilation, groups = args
    shape = torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups).shape
    layouts = set(map(suggest_memory_format, (x, weight))) - {torch.contiguous_format}
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))


# torch cannot trace these, because nothing tells it their results' shapes.
_FUSED_CONVOLUTIONS = (torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default)
_shapes = torch.library.Library("aten", "IMPL", "Meta")
for _op in _FUSED_CONVOLUTIONS:
    if not _op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        _shapes.impl(_op, _fused_convolution_type)


def _keep_layouts(module: fx.GraphModule) -> None:
    """Inductor would hand a fused convolution contiguous operands, which it would then copy."""
    from torch._inductor import lowering

    for op in _FUSED_CONVOLUTIONS:
        if module.graph.find_nodes(op="call_function", target=op):
            lowering.make_fallback(op, lowering.constrain_to_fx_strides, warn=False)


def schema_of(op: Any) -> Any:
    return op._schema


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
