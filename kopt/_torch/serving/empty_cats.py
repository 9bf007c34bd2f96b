"""A `cat` onto an empty tensor, as when a cache gets its first keys.

In eager mode its result is contiguous. Inductor drops the empty operand and keeps the other's strides, so the next call
would bring a cache that the bundle does not cover.
"""

from typing import Any

import torch
from torch import fx

_CATS = (torch.cat, torch.concat, torch.concatenate, torch.ops.aten.cat.default)


def keep_contiguous(module: fx.GraphModule) -> None:
    """For Dynamo's graph or an ATen one. Inductor fuses the copy that this adds with its own."""
    graph = module.graph
    cats = [node for node in graph.nodes if node.target in _CATS and "out" not in node.kwargs]
    if cats := [node for node in cats if any(map(_is_empty, node.all_input_nodes))]:
        for node in cats:
            with graph.inserting_after(node):
                clone = torch.ops.aten.clone.default
                kept = graph.call_function(clone, (node,), {"memory_format": torch.contiguous_format})
            kept.meta = dict(node.meta)
            for user in set(node.users) - {kept}:
                user.replace_input_with(node, kept)
        module.recompile()


def _is_empty(node: fx.Node) -> bool:
    value: Any = node.meta.get("example_value", node.meta.get("val"))
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and any(type(size) is int and size == 0 for size in value.shape)
