"""Compiling a graph with Inductor."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._dynamo.source import ConstantSource

from kopt._torch.serving.call_overhead import without_idle_wrapper
from kopt._torch.serving.empty_cats import keep_contiguous
from kopt._torch.serving.launch_operands import keeping_outputs_apart, ordering_open_strides
from kopt._torch.serving.tracing import FUSED_CONVOLUTIONS, autocast_off
from kopt._torch.serving.triton_launches import (
    analysing_once,
    functional_launch,
    kernel_table,
    launching_dependents,
    may_launch,
    mutating_launch,
)


def config_for(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's settings for these torch.compile arguments. Raises RuntimeError for an unknown mode or option."""
    wrapper = torch._TorchCompileInductorWrapper(arguments.get("mode"), arguments.get("options"), None)
    return dict(wrapper.config)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], config: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx

    keep_contiguous(module)
    with contextlib.ExitStack() as stack:
        if not any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs) and may_launch(module):
            from kopt._torch.serving.cpu_launches import diverting_launches

            stack.enter_context(diverting_launches())
        compiled: Any = compile_fx.compile_fx(module, list(inputs), config_patches=_float_settings(module) | {**config})
    return compiled


def compile_aten(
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
    with (
        autocast_off(),
        without_idle_wrapper(),
        analysing_once(),
        launching_dependents(),
        keeping_outputs_apart(module),
        ordering_open_strides(),
    ):
        compiled = compile_graph(module, inputs, _launch_settings(module) | dict(config))
    # Dynamo hides whatever a backend returns from itself, so the wrapper that does the same here only costs time.
    compiled = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    # Inductor reads these again when it loads the kernels, so they are saved with precompiled code.
    vars(compiled)["_kopt_settings"] = _launch_settings(module)
    return compiled


def _float_settings(module: fx.GraphModule) -> dict[str, Any]:
    """Triton passes a Python float as float32. As Inductor's float64, it would change a kernel or break it."""
    for node in module.graph.nodes:
        if node.target is mutating_launch or node.target is functional_launch:
            given = kernel_table.get_constant_args(node.kwargs["constant_args_idx"]) | node.kwargs["kwargs"]
            if any(isinstance(value, float) for value in given.values()):
                return {"_use_fp64_for_unbacked_floats": False}
    return {}


def _launch_settings(module: fx.GraphModule) -> dict[str, Any]:
    launches = module.graph.find_nodes(op="call_function", target=mutating_launch)
    theirs = module.graph.find_nodes(op="call_function", target=functional_launch)
    settings = _float_settings(module)
    if launches and not any(node.kwargs["tma_descriptor_metadata"] for node in (*launches, *theirs)):
        # The quick launcher that Inductor uses for its own kernels. It cannot pass descriptors.
        settings["static_launch_user_defined_triton_kernels"] = True
    elif launches:
        # A descriptor needs 16-byte alignment. Inductor copies an input that lacks it, but by default only if the
        # input that it compiled for had it.
        settings["assume_aligned_inputs"] = True
    return settings


def _keep_layouts(module: fx.GraphModule) -> None:
    """Inductor would hand a fused convolution contiguous operands, which it would then copy."""
    from torch._inductor import lowering

    for op in FUSED_CONVOLUTIONS:
        if module.graph.find_nodes(op="call_function", target=op):
            lowering.make_fallback(op, lowering.constrain_to_fx_strides, warn=False)
