"""Integers that a call counts up in its arguments, as a sliding window's cache counts its tokens.

Dynamo passes them through the graph. Where no kernel reads them, one CUDA graph serves all their values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import get_local_source_name
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, UserDefinedObjectVariable


class Counters:
    """`positions` are among the graph's inputs. `kinds` are the types of the objects that `accept` has let through."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.kinds: set[type] = set()
        inputs = module.graph.find_nodes(op="placeholder")
        self.positions = [i for i, node in enumerate(inputs) if _stays_on_host(node)]
        graph, copies = fx.Graph(), {inputs[i]: inputs[i] for i in self.positions}
        for node in module.graph.nodes:
            if node in copies or (node.op != "output" and any(x in copies for x in node.all_input_nodes)):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].type = None
        graph.output([(i, copies[x]) for i, x in enumerate(module.graph.output_node().args[0]) if x in copies])  # type: ignore[arg-type]
        self._nodes, self._count = {node.name for node in copies}, fx.GraphModule({}, graph).forward

    def accept(self, changed: Any, stores: dict[str, Any] | None) -> bool:
        """Whether Dynamo's record of a changed object shows only such integers, in a plain object of an argument."""
        is_plain = type(changed) is UserDefinedObjectVariable and type(changed.value).__setattr__ is object.__setattr__
        if not (stores and is_plain and get_local_source_name(changed.source) in ("args", "kwargs")):
            return False
        if accepted := all(map(self._is_count, stores.values())):
            self.kinds.add(type(changed.value))
        return accepted

    def mend(self, outputs: list[Any], values: Sequence[int]) -> None:
        """Puts the counts for these values of the counters into a recording's outputs."""
        for position, count in self._count(*values):
            outputs[position] = count

    def _is_count(self, stored: Any) -> bool:
        if isinstance(stored, SymNodeVariable):
            return stored.proxy.node.name in self._nodes
        return isinstance(stored, ConstantVariable) and type(stored.value) is int


def _stays_on_host(node: fx.Node) -> bool:
    """Whether it is an integer that reaches only the graph's outputs, by arithmetic with constants."""
    return isinstance(node.meta.get("example_value"), torch.SymInt) and all(
        user.op == "output" or (user.op == "call_function" and user.all_input_nodes == [node] and _stays_on_host(user))
        for user in node.users
    )
