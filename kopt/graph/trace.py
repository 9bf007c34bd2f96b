"""From the graph that Dynamo hands a backend to a functional, non-decomposed ATen graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from kopt._torch.serving import tracing
from kopt._torch.serving.encoder_layer import spelling_out
from kopt._torch.serving.tracing import autocast_off, autocast_on, functionalize
from kopt.graph.convert import from_module
from kopt.graph.ir import Graph
from kopt.graph.weights import owned_tensors

if TYPE_CHECKING:
    from kopt.graph.symbolic import Symbolic

# A subclass may give its ops any meaning, so no replacement prepares one.
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Traced:
    """One graph of a model. Writes to its inputs are `copy_` nodes at the end of `module`."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._aot = functionalize(module, inputs)
        self.module = self._aot.module
        self.fakes = self._aot.fakes
        self.static = self._aot.static
        self.direct = self._aot.plain  # whether `bind` is `bind_directly`
        self.inputs = self._aot.inputs  # by position in `module`, without the tensors inside a subclass

    def convert(self, model: Any) -> tuple[Graph, list[fx.Node]]:
        """The graph as data, and the fx node behind each of its nodes."""
        return from_module(self.module, self.weights(model))

    def weights(self, model: Any) -> set[int]:
        owned = {id(tensor) for tensor in owned_tensors(model) if type(tensor) in _PLAIN}
        return {i for i, x in self.inputs.items() if i in self.static and id(x) in owned}

    def bind(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What a backend returns to have `fn` run in place of `module`."""
        if self.direct:
            return bind_directly(fn)
        self._aot.slot.append(fn)
        return self._aot.wrapper


def bind_directly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` comes from Inductor with a wrapper of its own, and a second one would cost time on every call."""
    if not autocast_on():
        return fn

    def without_autocast(*args: Any) -> Any:
        with autocast_off():
            return fn(*args)

    return without_autocast


def trace(module: fx.GraphModule, inputs: Sequence[Any]) -> Traced:
    """With torch's fused encoder layers spelled out. `Traced` itself leaves them whole."""
    with spelling_out(module):
        return Traced(module, inputs)


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)


def trace_function(fn: Callable[..., Any], tensors: Sequence[torch.Tensor], weights: int = 0) -> Graph:
    """The graph of a function without side effects, whose last `weights` arguments are weights."""
    module = tracing.trace_ops(fn, tensors)
    module.graph.eliminate_dead_code()
    return from_module(module, range(len(tensors) - weights, len(tensors)))[0]


@dataclass(frozen=True)
class AtenGraph:
    """An ATen graph in both forms, with real inputs, the inputs to compile for, and which of them stay in place."""

    module: fx.GraphModule
    graph: Graph
    origins: Sequence[fx.Node]
    inputs: Sequence[Any]
    examples: Sequence[Any]
    static: Sequence[int]
    symbolic: "Symbolic | None" = None
