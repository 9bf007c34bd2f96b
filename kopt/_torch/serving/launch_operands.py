"""When Inductor computes the values around a replacement's launches."""

import functools
from typing import Any

import torch
from torch import fx


def in_memory(node: fx.Node) -> fx.Node:
    """The node's value, stored once. Inductor would compute a cheap one again for each launch that reads it."""
    from torch._inductor.inductor_prims import force_stride_order

    strides = node.graph.call_function(torch.ops.aten.sym_stride.default, (node,))
    # A copy that Inductor does not drop. Given a tensor in memory, the op below would alias it without saying so.
    copy = node.graph.call_function(torch.ops.aten.flip.default, (node, []))
    return node.graph.call_function(force_stride_order, (copy, strides))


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
