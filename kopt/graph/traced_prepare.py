"""A replacement's `prepare` as a graph, for a live model to run on every call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt._torch.serving.ops import OpOverload, schema_of, tree_leaves
from kopt._torch.serving.tensors import storage_id
from kopt._torch.serving.triton_launches import mutating_launch

_NARROW = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64)


@dataclass(frozen=True)
class TracedPrepare:
    """`constants` are the positions of the results that depend on no weight, which alone are kept between calls.

    `nbytes` is the memory that the others take.
    """

    module: fx.GraphModule
    constants: tuple[int, ...]
    nbytes: int

    def arguments(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`run`'s arguments, from the data, the weights and the constants."""
        end = len(inputs) - len(self.constants)
        start = end - len(self.module.graph.find_nodes(op="placeholder"))
        kept = dict(zip(self.constants, inputs[end:], strict=True))
        return [*inputs[:start], *(kept.get(i, made) for i, made in enumerate(self.module(*inputs[start:end])))]


def analyse(module: fx.GraphModule) -> TracedPrepare:
    """`module` goes from the weights to a tuple of tensors."""
    weights = storages(*module.graph.find_nodes(op="placeholder"))
    reached = set(weights)  # by memory, since a write shows in every view
    for node in module.graph.nodes:
        read = storages(*node.all_input_nodes)
        if node.op == "call_function" and not reached.isdisjoint(read):
            reached.update(storages(node), read if _may_write(node) else ())
    results: Any = module.graph.output_node().args[0]
    constants = tuple(i for i, node in enumerate(results) if reached.isdisjoint(storages(node)))
    nbytes = sum(size for storage, size in storages(*results).items() if storage in reached - weights.keys())
    _keep_roundings(module, set(weights))
    return TracedPrepare(module, constants, nbytes)


def storages(*nodes: fx.Node) -> dict[int, int]:
    """The memory behind these nodes' values, with its size."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return {storage_id(x): x.untyped_storage().nbytes() for x in values if isinstance(x, torch.Tensor)}


def _may_write(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return schema_of(node.target).is_mutable
    return node.target is mutating_launch


def _keep_roundings(module: fx.GraphModule, weights: set[int]) -> None:
    """Inductor drops a cast to 16 bits and back, so `w - w.half().float()` would be 0. It keeps work on the bits."""
    graph, view, widened = module.graph, torch.ops.aten.view.dtype, set[int]()
    for node in list(graph.nodes):
        widens = getattr(node.meta.get("val"), "dtype", None) in _WIDE and node.target is not view
        for read in node.all_input_nodes:
            dtype, memory = getattr(read.meta.get("val"), "dtype", None), storages(read)
            # Where one result is what another's rounding left over, `run` needs that rounding too.
            returned = node.op == "output" and not widened.isdisjoint(memory)
            if dtype in _NARROW and weights.isdisjoint(memory) and (widens or returned):
                with graph.inserting_before(node):
                    bits = graph.call_function(view, (read, torch.int16))
                    for _ in range(2):
                        bits = graph.call_function(torch.ops.aten.bitwise_not.default, (bits,))
                    node.replace_input_with(read, graph.call_function(view, (bits, dtype)))
                widened.update(memory)
    module.recompile()
