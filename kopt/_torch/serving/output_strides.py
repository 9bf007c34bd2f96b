"""Giving a compiled graph's outputs the strides that they have in eager mode.

Inductor rewrites some ops in a way that changes their result's strides, such as a `cat` onto an empty cache. An output
may be an argument of the next call, which a bundle covers only with the strides that the build recorded.
"""

import math
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kopt._torch.serving.tensors import storage_id

aten = torch.ops.aten
# `contiguous` leaves the stride of an axis of size 1, which Dynamo guards. Inductor drops a clone that changes nothing.
_JOINS = (torch.cat, torch.concat, aten.cat.default)


def keep_contiguous_outputs(module: fx.GraphModule) -> None:
    """For Dynamo's graph or an ATen one. Where strides stay as they were, the nodes that this adds cost nothing."""
    graph, changed = module.graph, False
    returned = {storage_id(x) for node in graph.output_node().all_input_nodes if (x := _traced(node)) is not None}
    for node in list(graph.nodes):
        if (value := _traced(node)) is not None and storage_id(value) in returned:
            returned.remove(storage_id(value))  # later nodes only view it
            if node.op.startswith("call") and _is_contiguous(value):
                users, changed = list(node.users), True
                with graph.inserting_after(node):
                    op = aten.clone if node.target in _JOINS else aten.contiguous
                    kept = graph.call_function(op.default, (node,), {"memory_format": torch.contiguous_format})
                kept.meta = dict(node.meta)
                for user in users:
                    user.replace_input_with(node, kept)
    if changed:
        module.recompile()


def _traced(node: fx.Node) -> torch.Tensor | None:
    value = node.meta.get("example_value", node.meta.get("val"))
    return value if type(value) is FakeTensor and value.layout == torch.strided else None


def _is_contiguous(value: Any) -> bool:
    """Unlike torch's own test, it adds no guard on a size."""
    return value.ndim > 1 and all(
        statically_known_true(size == 1) or statically_known_true(step == math.prod(value.shape[axis + 1 :]))
        for axis, (size, step) in enumerate(zip(value.shape, value.stride(), strict=True))
    )
