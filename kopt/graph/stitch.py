"""Splicing traced replacements into an ATen graph."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt._torch.serving.launch_operands import in_memory
from kopt.graph.common_work import common_work, is_recomputed, read_by_launches
from kopt.graph.traced_prepare import storages

# They do nothing, and each node adds to the time that a graph takes to compile.
_RENAMINGS = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


@dataclass(frozen=True)
class Patch:
    """`module` computes `outputs` from `inputs` followed by `extra` new inputs of the graph: the prepared weights.

    `views` are outputs that view other outputs. The graph still makes those itself, so that they share memory.
    `shared` are values that several launches read, such as a mask. Each is computed once.
    """

    module: fx.GraphModule
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    extra: int
    views: Collection[fx.Node] = ()
    shared: Collection[fx.Node] = ()


def stitch(module: fx.GraphModule, patches: Sequence[Patch]) -> fx.GraphModule:
    """A copy of `module` with the patches in and what they made dead left out. Extra inputs come last, in order.

    What patches with one module compute from the same inputs alone is computed once.
    """
    graph = fx.Graph()
    constants: dict[str, Any] = {}
    made: dict[fx.Node, Any] = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    extras = [[graph.placeholder(f"prepared_{i}_{j}") for j in range(p.extra)] for i, p in enumerate(patches)]
    owner = {output: i for i, patch in enumerate(patches) for output in patch.outputs if output not in patch.views}
    shared = {node for patch in patches for node in patch.shared}
    uses = Counter((patch.module, *pair) for patch in patches for pair in enumerate(patch.inputs))
    common_of, done = functools.cache(common_work), dict[object, Any]()

    def needs(node: fx.Node) -> Sequence[fx.Node]:
        return patches[owner[node]].inputs if node in owner else node.all_input_nodes

    def copy(node: fx.Node, values: dict[fx.Node, Any], source: fx.GraphModule) -> fx.Node:
        new = graph.node_copy(node, values.__getitem__)
        if node.op == "get_attr":
            new.target = f"constant_{len(constants)}"
            constants[new.target] = operator.attrgetter(str(node.target))(source)
        return new

    def splice(index: int) -> None:
        patch = patches[index]
        given = [*(made[node] for node in patch.inputs), *extras[index]]
        values = dict(zip(patch.module.graph.find_nodes(op="placeholder"), given, strict=True))
        # An op such as `t_` changes one name of a tensor and not its others.
        reshapes = any(torch.Tag.inplace_view in getattr(x.target, "tags", ()) for x in patch.module.graph.nodes)
        same = {i: node for i, node in enumerate(patch.inputs) if uses[patch.module, i, node] > 1}
        common = common_of(patch.module, tuple(same)) if same and not reshapes else set()
        launched = read_by_launches(patch.module) if common else Counter[int]()
        for node in patch.module.graph.nodes:
            if (key := (node, *same.items())) in done:
                values[node] = done[key]
            elif node.op == "output":
                pairs = zip(patch.outputs, node.args[0], strict=True)
                made.update({output: values[result] for output, result in pairs if output in owner})
            elif node.target in _RENAMINGS and not reshapes:
                values[node] = values[node.args[0]]
            elif node.op != "placeholder":
                values[node] = copy(node, values, patch.module)
                values[node].meta = {"stack_trace": "a replacement"}  # or torch would take one for each node
                if node in common:
                    stored = is_recomputed(node) and any(map(launched.get, storages(node)))
                    done[key] = values[node] = in_memory(values[node]) if stored else values[node]

    live = _reachable([node for node in module.graph.nodes if node.is_impure()], needs)
    for root in module.graph.nodes:
        todo = [root] if root in live else []
        while todo:  # a patch's first output can come before its last input, which is then pulled forward
            node = todo[-1]
            if node in made:
                todo.pop()
            elif waiting := [need for need in needs(node) if need not in made]:
                if len(todo) > len(live):
                    raise ValueError("the replacements depend on each other in a cycle")
                todo.append(waiting[0])
            elif node in owner:
                splice(owner[node])
            else:
                new = copy(node, made, module)
                made[node] = in_memory(new) if node in shared else new
    root_module = torch.nn.Module()
    for name, value in constants.items():
        setattr(root_module, name, value)
    return fx.GraphModule(root_module, graph)


def drop_inputs(module: fx.GraphModule, positions: Collection[int]) -> list[int]:
    """Removes those of these inputs that nothing reads, and returns the old positions of all that remain."""
    kept = []
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if position in positions and not node.users:
            module.graph.erase_node(node)
        else:
            kept.append(position)
    module.recompile()
    return kept


def _reachable(roots: list[fx.Node], needs: Any) -> set[fx.Node]:
    seen = set(roots)
    while roots:
        fresh = [node for node in needs(roots.pop()) if node not in seen]
        seen.update(fresh)
        roots += fresh
    return seen
