"""What follows a product and is worth taking into its kernel: a pointwise chain, then a reduction or a triangle."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import RECURRENT
from kopt.graph.open_sizes import varies
from kopt.rules import chains
from kopt.rules.linear import LIBRARY_CALLS, RESHAPES
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import reduced_dims

_REDUCTIONS = {
    **dict.fromkeys(("aten.sum.dim_IntList", "aten.sum.default", "aten.mean.dim", "aten.mean.default"), "sum"),
    **dict.fromkeys(("aten.amax.default", "aten.max.dim", "aten.max.default"), "max"),
    **dict.fromkeys(("aten.amin.default", "aten.min.dim", "aten.min.default"), "min"),
    "aten.logsumexp.default": "logsumexp",
}


class Epilogue(Struct, frozen=True):
    """`value` is the chain's result, or the product. `ending` names what node `last` then does to it, if anything."""

    nodes: tuple[int, ...]
    value: int
    ending: str = ""
    last: int = -1

    def inside(self, region: Region) -> "Epilogue":
        """By the region's node numbers."""
        last = region.inner(self.last) if self.ending else -1
        return Epilogue(tuple(map(region.inner, self.nodes)), region.inner(self.value), self.ending, last)


def follow(graph: RuleGraph, product: int) -> Epilogue:
    nodes = chains.after(graph, [product])
    value = nodes[-1] if nodes else product
    views, last = [value], graph.only_user(value)
    while last is not None and graph.nodes[last].op in RESHAPES:
        views.append(last)
        last = graph.only_user(last)
    if last is not None and (ending := _ending(graph, last, views[-1], graph.tensor(product).shape)):
        return Epilogue((*nodes, *views[1:], last), value, ending, last)
    # A kernel of Inductor's that reads the result anyway computes the chain while it waits for memory. Here it would
    # keep the tensor cores waiting. The region's own timing cannot show that.
    if all(_is_library_call(graph, i) for i in _readers(graph, value)):
        return Epilogue(tuple(nodes), value)
    return Epilogue((), product)


def _readers(graph: RuleGraph, number: int) -> Iterator[int]:
    for user in graph.users[number]:
        if graph.nodes[user].kind == "view" or graph.nodes[user].op == "getitem":
            yield from _readers(graph, user)
        else:
            yield user


def _is_library_call(graph: RuleGraph, number: int) -> bool:
    node = graph.nodes[number]
    return node.name in (*LIBRARY_CALLS, "_cudnn_rnn") or node.op in RECURRENT or "attention" in node.name


def _ending(graph: RuleGraph, number: int, operand: int, product: tuple[int, ...]) -> str:
    node, tensor = graph.nodes[number], graph.tensor(operand)
    if node.op in ("aten.triu.default", "aten.tril.default"):
        return node.name if tensor.shape[-2:] == product[-2:] and not varies(*node.kwargs.values()) else ""
    if node.op not in _REDUCTIONS or "dtype" in node.kwargs or tensor.dtype != "float32":
        return ""
    over_columns = len(tensor.shape) - 1 in reduced_dims(node, len(tensor.shape))
    items = [i for i in graph.users[number] if graph.nodes[i].op == "getitem"]
    indices = any(graph.nodes[i].args[1] and graph.is_used(i) for i in items)
    return _REDUCTIONS[node.op] if over_columns and tensor.shape[-1:] == product[-1:] and not indices else ""
