"""An epilogue that follows a permutation of the product, as in a channels-last block of a convolutional network."""

import math
from collections.abc import Sequence

from msgspec import structs

from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter
from kopt.rules import chains, emitter, source
from kopt.rules.linear import RESHAPES, only_user

PERMUTE = "aten.permute.default"


def chain_after(cutter: Cutter, product: int) -> list[int]:
    """Reshapes of the product's rows, a permutation, and a chain whose result still lies in the product's order."""
    graph, path = cutter.graph, [product]
    while (user := only_user(cutter, path[-1])) is not None and graph.nodes[user].op in RESHAPES:
        path.append(user)
    if user is None or graph.nodes[user].op != PERMUTE:
        return []
    chain, turned = chains.after(cutter, [user]), graph.tensor(user)
    if not chain or graph.tensor(path[-1]).shape[-1:] != graph.tensor(product).shape[-1:] or len(turned.shape) < 2:
        return []
    result = graph.tensor(chain[-1])
    return [*path[1:], user, *chain] if (result.shape, result.stride) == (turned.shape, turned.stride) else []


def find(graph: Graph, chain: Sequence[int]) -> int | None:
    return next((i for i in chain if graph.nodes[i].op == PERMUTE), None)


def hook(region: Graph, name: str, permute: int, result: int) -> source.Hook:
    """Takes a row and a column of the product, like any other, and turns them into the chain's own indices."""
    shape, order = _operand(region, permute)
    inner = emitter.emit(region, f"{name}_permuted", [permute], result, region.tensor(permute).shape)
    steps = [math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)]
    indices = [f"m // {step}" + f" % {shape[axis]}" * (axis > 0) for axis, step in enumerate(steps)] + ["n"]
    sizes = [f"M // {steps[0]}", *map(str, shape[1:])]
    arguments = ["v", *inner.operands, *(indices[axis] for axis in order), *(sizes[axis] for axis in order)]
    body = [f"return {inner.name}({', '.join(arguments)})"]
    outer = source.function(name, ["v", *inner.operands, "m", "n", "M", "N"], body)
    return structs.replace(inner, name=name, text=f"{inner.text}\n\n\n@triton.jit\n{outer}")


def view(region: Graph, permute: int) -> str:
    """The method calls that give the product's matrix the result's shape."""
    shape, order = _operand(region, permute)
    return f"view({(-1, *shape[1:])}).permute({order})"


def _operand(region: Graph, permute: int) -> tuple[tuple[int, ...], list[int]]:
    node = region.nodes[permute]
    shape, axes = region.tensor(next(node.reads())).shape, node.args[1]
    assert isinstance(axes, tuple)
    return shape, [axis % len(shape) for axis in axes if isinstance(axis, int)]
