"""Tracing to ATen ops."""

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kopt._torch.serving.ops import tree_leaves


def autocast_off() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


class FunctionalGraph:
    """AOTAutograd's view of a graph of Dynamo's. Writes to its inputs are `copy_` nodes at the end of `module`.

    `inputs` holds those of Dynamo's that `module` takes as they are, by its positions. It is `direct` if it takes and
    returns exactly what Dynamo's graph does, so that AOTAutograd's wrapper has nothing to add.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        seen: list[Any] = []
        slot = self._slot = list[Callable[..., Any]]()

        def keep(aten: fx.GraphModule, fakes: list[Any]) -> Callable[..., Any]:
            seen.extend([aten, list(fakes), torch._guards.TracingContext.get().fw_metadata])
            return _boxed(lambda args: slot[0](*args))

        self._wrapper = aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)(module, list(inputs))
        self.module, self.fakes, meta = seen
        self.order: tuple[int, ...] | None = None  # of the inputs that `module` takes, once some are left out
        self.static, self.inputs = list(meta.static_input_indices), _passed_on(self.module, inputs)
        outputs, promised = (len(tree_leaves(x.graph.output_node().args)) for x in (self.module, module))
        self.direct = (
            len(self.fakes) == len(inputs)
            and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor))
            and outputs == promised
            and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.tokens)
            and meta.grad_enabled_mutation is None
        )

    def order_inputs(self, sizes: Collection[fx.Node]) -> None:
        """Leaves `module` with these sizes, and then with the other inputs that it reads, in the order that it does.

        Dynamo's own order follows the caller's containers, and it passes a size for every symbol that it has made up,
        such as one for a slice's offset.
        """
        graph = self.module.graph
        before = list(graph.find_nodes(op="placeholder"))
        symbols = {str(node.meta["val"]): node for node in sizes}
        for node in (node for node in before if isinstance(node.meta.get("val"), torch.SymInt)):
            if (same := symbols.setdefault(str(node.meta["val"]), node)) is not node:
                node.replace_all_uses_with(same)
        reads = (read for node in graph.nodes for read in node.all_input_nodes if read.op == "placeholder")
        kept = dict.fromkeys((*sizes, *reads))
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for node in kept:
            first.prepend(node)
        for node in (node for node in before if node not in kept):
            graph.erase_node(node)
        self.module.recompile()
        positions = {node: position for position, node in enumerate(before)}
        self.order = order = tuple(positions[node] for node in kept)
        self.fakes, static = [self.fakes[old] for old in order], set(self.static)
        self.static = [new for new, old in enumerate(order) if old in static]
        self.inputs = {new: self.inputs[old] for new, old in enumerate(order) if old in self.inputs}

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What a backend returns to have `fn` run in place of `module`."""
        fn = in_order(fn, self.order)
        if self.direct:
            return bind_directly(fn)
        self._slot.append(fn)
        return self._wrapper


def in_order(fn: Callable[..., Any], order: Sequence[int] | None) -> Callable[..., Any]:
    """`fn` is given the arguments at these positions."""
    if order is None:
        return fn
    pick = picker(order)
    return lambda *args: fn(*pick(args))


def stand_ins(module: fx.GraphModule) -> list[Any]:
    """For the inputs of a graph of Dynamo's, with their symbolic sizes."""
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) < 2:
        return lambda args: [args[position] for position in positions]
    return operator.itemgetter(*positions)


def _boxed(fn: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    fn._boxed_call = True  # type: ignore[attr-defined]
    return fn


def bind_directly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` comes from Inductor with a wrapper of its own, and a second one would cost time on every call."""
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return fn

    def without_autocast(*args: Any) -> Any:
        with autocast_off():
            return fn(*args)

    return without_autocast


def has_fused_layers(module: fx.GraphModule) -> bool:
    """Whether Dynamo's graph calls the fast path of `nn.TransformerEncoderLayer`."""
    return any(node.target is torch._transformer_encoder_layer_fwd for node in module.graph.nodes)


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


def _fused_convolution_type(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    *_, stride, padding, dilation, groups = args
    shape = torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups).shape
    layouts = set(map(suggest_memory_format, (x, weight))) - {torch.contiguous_format}
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))


# torch cannot trace these, because nothing tells it their results' shapes.
FUSED_CONVOLUTIONS = (torch.ops.aten.cudnn_convolution_relu.default, torch.ops.aten.cudnn_convolution_add_relu.default)
_shapes = torch.library.Library("aten", "IMPL", "Meta")
for _op in FUSED_CONVOLUTIONS:
    if not _op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        _shapes.impl(_op, _fused_convolution_type)
