"""The work that a traced replacement would repeat at each of its sites, such as the survey of a mask for all layers.

Inductor merges no equal ops, and a trace still writes its buffers in place. So dependence is followed by memory.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection

import torch
from torch import fx

from kopt._torch.serving.ops import OpOverload, schema_of, tree_leaves
from kopt._torch.serving.triton_launches import mutating_launch, written_by
from kopt.graph.convert import is_size
from kopt.graph.traced_prepare import storages

_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.constant_pad_nd.default)


def common_work(module: fx.GraphModule, positions: Collection[int]) -> set[fx.Node]:
    """The nodes that do the same wherever the inputs at these positions are the same. None of them makes a result."""
    found = _untouched(module, positions, lambda launch: ())
    if not any(node.target is mutating_launch or _computes(node) for node in found):
        return set()  # which spares the kernels an analysis
    return _untouched(module, positions, functools.cache(written_by))


def read_by_launches(module: fx.GraphModule) -> Counter[int]:
    """For each piece of memory, how many arguments of launches it is."""
    launches = module.graph.find_nodes(op="call_function", target=mutating_launch)
    given = (x for launch in launches for x in launch.kwargs["kwargs"].values() if isinstance(x, fx.Node))
    return Counter(memory for x in given for memory in storages(x))


def is_recomputed(node: fx.Node) -> bool:
    """Whether Inductor may compute it again for each launch that reads it."""
    return _computes(node) and (torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _COPIES)


def _computes(node: fx.Node) -> bool:
    read, made = storages(*node.all_input_nodes), storages(node)
    return bool(read and made) and read.keys().isdisjoint(made) and "empty" not in str(node.target)


def _untouched(
    module: fx.GraphModule, positions: Collection[int], writes_of_launch: Callable[[fx.Node], Collection[fx.Node]]
) -> set[fx.Node]:
    inputs = module.graph.find_nodes(op="placeholder")
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    others = (node for i, node in enumerate(inputs) if i not in positions)
    own, count = set(storages(*others, *module.graph.output_node().all_input_nodes)), -1
    while count < len(own):  # memory that is written late is a site's own from the start
        count, lent, found = len(own), set[int](), set[fx.Node]()
        for node in nodes:
            touched = storages(node, *node.all_input_nodes)
            written = storages(*(writes_of_launch(node) if node.target is mutating_launch else _writes_of_op(node)))
            # Done once, a write would also show to what each later site reads before it.
            stays = own.isdisjoint(touched) and lent.isdisjoint(written)
            if stays and all(x in found or x.op != "call_function" or is_size(x) for x in node.all_input_nodes):
                found.add(node)
            else:
                own.update(storages(node), written)
                lent.update(touched)
    return found


def _writes_of_op(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload) or not (schema := schema_of(node.target)).is_mutable:
        return []
    given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    written = [given.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node)]
