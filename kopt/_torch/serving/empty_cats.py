"""A `cat` onto an empty tensor, as when a cache gets its first keys.

In eager mode its result is contiguous. Inductor drops the empty operand and keeps the other's strides, so the next call
would bring a cache that the bundle does not cover.
"""

import torch
from torch import fx

from kopt._torch.serving.tensors import is_strided

_CATS = (torch.cat, torch.concat, torch.concatenate, torch.ops.aten.cat.default)


def keep_contiguous(module: fx.GraphModule) -> None:
    """For Dynamo's graph or an ATen one. Inductor fuses the copy that this adds with its own."""
    graph, clone = module.graph, torch.ops.aten.clone.default
    cats = [node for node in graph.nodes if node.target in _CATS and "out" not in node.kwargs]
    cats = [node for node in cats if any(map(_is_empty, node.all_input_nodes))]
    for node in cats:
        with graph.inserting_after(node):
            kept = graph.call_function(clone, (), {"memory_format": torch.contiguous_format})
        node.replace_all_uses_with(kept, propagate_meta=True)
        kept.args = (node,)
    if cats:
        module.recompile()


def _is_empty(node: fx.Node) -> bool:
    value = node.meta.get("example_value", node.meta.get("val"))
    return is_strided(value) and any(type(size) is int and size == 0 for size in value.shape)
