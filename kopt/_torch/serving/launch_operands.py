"""When Inductor computes the values around a replacement's launches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx

from kopt._torch.serving.ops import tree_leaves


def in_memory(node: fx.Node) -> fx.Node:
    """The node's value, stored once. Inductor would compute a cheap one again for each launch that reads it."""
    from torch._inductor.inductor_prims import force_stride_order

    strides = node.graph.call_function(torch.ops.aten.sym_stride.default, (node,))
    # A copy that Inductor does not drop. Given a tensor in memory, the op below would alias it without saying so.
    copy = node.graph.call_function(torch.ops.aten.flip.default, (node, []))
    return node.graph.call_function(force_stride_order, (copy, strides))


@contextlib.contextmanager
def ordering_open_strides() -> Iterator[None]:
    """To lower `in_memory`, torch 2.11 sorts the strides without the sizes' ranges, and fails on those of a range."""
    from torch._inductor import inductor_prims, ir, lowering
    from torch._inductor.virtualized import V

    def lower(tensor: Any, strides: Any) -> Any:
        return ir.ExternKernel.require_stride_order(tensor, ir.get_stride_order(strides, V.graph.sizevars.shape_env))

    op = inductor_prims.force_stride_order
    usual, lowering.lowerings[op] = lowering.lowerings[op], lower
    try:
        yield
    finally:  # `mock.patch.dict` would also take back the lowerings that a compilation adds
        lowering.lowerings[op] = usual


def keeping_outputs_apart(module: fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Code made inside the block does not compute an input's new value in place if it returns a copy of that value.

    Inductor drops a copy such as `torch.stack([state])`, and would return the input's memory, which the next call
    changes. An output that `module` itself makes a view of the new value is meant to be that memory.
    """
    from torch._inductor.fx_passes import reinplace
    from torch._inductor.fx_utils import get_node_storage

    usual, new = reinplace.reinplace_inplaceable_ops_core, set(_writes(module.graph).values())
    views = {i for i, x in _outputs(module.graph) if _base(x) in new}

    def in_place(graph: fx.Graph) -> None:
        returned = {get_node_storage(x) for i, x in _outputs(graph) if i not in views} - {None}
        hidden = [write for write, value in _writes(graph).items() if get_node_storage(value) in returned]
        for write in hidden:
            write.target = torch.ops.aten.copy_  # which the pass does not take for a write
        usual(graph)
        for write in hidden:
            write.target = torch.ops.aten.copy_.default

    return mock.patch.object(reinplace, "reinplace_inplaceable_ops_core", in_place)


def _writes(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each write to an input, and the new value."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {x: x.all_input_nodes[-1] for x in copies if x.all_input_nodes[0].op == "placeholder"}


def _outputs(graph: fx.Graph) -> list[tuple[int, fx.Node]]:
    return [(i, x) for i, x in enumerate(tree_leaves(graph.output_node().args)) if isinstance(x, fx.Node)]


def _base(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


@functools.cache
def order_interpreted_writes() -> None:
    """Computes the readers of an old value before an interpreted launch writes it, as Inductor does for a real one."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    op = torch.ops.kopt.interpret.default
    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
    usual = lowering.lowerings[op]

    def lower(key: str, written: list[Any], *args: Any, **kwargs: Any) -> Any:
        for tensor in written:
            tensor.realize()
            V.graph.mark_buffer_mutated(tensor.get_name())
        return usual(key, written, *args, **kwargs)

    lowering.lowerings[op] = lower
