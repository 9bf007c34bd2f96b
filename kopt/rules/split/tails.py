"""What follows a product and is worth taking into its kernel: a pointwise chain, then a reduction or a triangle."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import RECURRENT, Graph
from kopt.graph.regions import Cutter
from kopt.rules import chains
from kopt.rules.linear import LIBRARY_CALLS, RESHAPES, only_user

_REDUCTIONS = {
    **dict.fromkeys(("aten.sum.dim_IntList", "aten.sum.default", "aten.mean.dim", "aten.mean.default"), "sum"),
    **dict.fromkeys(("aten.amax.default", "aten.max.dim", "aten.max.default"), "max"),
    **dict.fromkeys(("aten.amin.default", "aten.min.dim", "aten.min.default"), "min"),
    "aten.logsumexp.default": "logsumexp",
}


class Tail(Struct, frozen=True):
    """`value` is the chain's result, or the product. `ending` names what node `last` then does to it, if anything."""

    nodes: tuple[int, ...]
    value: int
    ending: str = ""
    last: int = -1


def follow(cutter: Cutter, product: int) -> Tail:
    graph = cutter.graph
    nodes = chains.after(cutter, [product])
    value = nodes[-1] if nodes else product
    views, last = [value], only_user(cutter, value)
    while last is not None and graph.nodes[last].op in RESHAPES:
        views.append(last)
        last = only_user(cutter, last)
    if last is not None and (ending := _ending(cutter, last, views[-1], graph.tensor(product).shape)):
        return Tail((*nodes, *views[1:], last), value, ending, last)
    # A kernel of Inductor's that reads the result anyway computes the chain while it waits for memory. Here it would
    # keep the tensor cores waiting. The region's own timing cannot show that.
    if all(_is_library_call(graph, i) for i in _readers(cutter, value)):
        return Tail(tuple(nodes), value)
    return Tail((), product)


def _readers(cutter: Cutter, number: int) -> Iterator[int]:
    for user in cutter.users[number]:
        if cutter.graph.nodes[user].kind == "view" or cutter.graph.nodes[user].op == "getitem":
            yield from _readers(cutter, user)
        else:
            yield user


def _is_library_call(graph: Graph, number: int) -> bool:
    node = graph.nodes[number]
    return node.name in (*LIBRARY_CALLS, "_cudnn_rnn") or node.op in RECURRENT or "attention" in node.name


def _ending(cutter: Cutter, number: int, operand: int, product: tuple[int, ...]) -> str:
    node, tensor = cutter.graph.nodes[number], cutter.graph.tensor(operand)
    if node.op in ("aten.triu.default", "aten.tril.default"):
        return node.name if tensor.shape[-2:] == product[-2:] else ""
    if node.op not in _REDUCTIONS or "dtype" in node.kwargs or tensor.dtype != "float32":
        return ""
    dims = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    dims = (dims,) if isinstance(dims, int) else dims
    over_columns = not dims or (isinstance(dims, tuple) and (-1 in dims or len(tensor.shape) - 1 in dims))
    items = [i for i in cutter.users[number] if cutter.graph.nodes[i].op == "getitem"]
    indices = any(cutter.graph.nodes[i].args[1] and (cutter.users[i] or i in cutter.graph.outputs) for i in items)
    return _REDUCTIONS[node.op] if over_columns and tensor.shape[-1:] == product[-1:] and not indices else ""
