"""From the graph that Dynamo hands a backend to a functional, non-decomposed ATen graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from kopt._torch.serving import tracing
from kopt._torch.serving.tracing import FunctionalGraph, has_fused_layers
from kopt.graph.convert import from_module
from kopt.graph.ir import Graph
from kopt.graph.weights import owned_tensors

if TYPE_CHECKING:
    from kopt.graph.symbolic import Symbolic

# A subclass may give its ops any meaning, so no replacement prepares one.
_PLAIN = (torch.Tensor, torch.nn.Parameter)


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


def trace(module: fx.GraphModule, inputs: Sequence[Any]) -> FunctionalGraph:
    """With torch's fused encoder layers spelled out. `FunctionalGraph` itself leaves them whole."""
    if not has_fused_layers(module):
        return FunctionalGraph(module, inputs)
    from kopt._torch.serving.encoder_layer import spelling_out

    with spelling_out(module):
        return FunctionalGraph(module, inputs)


def weight_positions(functional: FunctionalGraph, model: Any) -> set[int]:
    """The inputs that the model owns."""
    owned = {id(tensor) for tensor in owned_tensors(model) if type(tensor) in _PLAIN}
    return {i for i, x in functional.inputs.items() if i in functional.static and id(x) in owned}


def trace_function(fn: Callable[..., Any], tensors: Sequence[torch.Tensor], weights: int = 0) -> Graph:
    """The graph of a function without side effects, whose last `weights` arguments are weights."""
    module = tracing.trace_ops(fn, tensors)
    module.graph.eliminate_dead_code()
    return from_module(module, range(len(tensors) - weights, len(tensors)))[0]
