"""The private names by which code inspects ATen ops and their nested arguments."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree

# What a trace raises where the code asks for a tensor's values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
OpOverload = torch._ops.OpOverload
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def schema_of(op: Any) -> Any:
    return op._schema
