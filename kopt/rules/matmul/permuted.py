"""An epilogue that follows a permutation of the product, as in a channels-last block of a convolutional network."""

import math
from collections.abc import Sequence

from kopt.rules import chains, emitter
from kopt.rules.draft import RETURN, Call, Function, Hook
from kopt.rules.linear import RESHAPES
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import any_first, integers

PERMUTE = "aten.permute.default"


def chain_after(graph: RuleGraph, product: int) -> list[int]:
    """Reshapes of the product's rows, a permutation, and a chain whose result still lies in the product's order."""
    path = [product]
    while (user := graph.only_user(path[-1])) is not None and graph.nodes[user].op in RESHAPES:
        path.append(user)
    if user is None or graph.nodes[user].op != PERMUTE:
        return []
    chain, turned = chains.after(graph, [user]), graph.tensor(user)
    if not chain or graph.tensor(path[-1]).shape[-1:] != graph.tensor(product).shape[-1:] or len(turned.shape) < 2:
        return []
    result = graph.tensor(chain[-1])
    return [*path[1:], user, *chain] if (result.shape, result.stride) == (turned.shape, turned.stride) else []


def find(graph: RuleGraph, chain: Sequence[int]) -> int | None:
    return next((i for i in chain if graph.nodes[i].op == PERMUTE), None)


def hook(region: Region, name: str, permute: int, result: int) -> Hook:
    """Takes a row and a column of the product, like any other, and turns them into the chain's own indices."""
    shape, order = _operand(region, permute)
    made = emitter.emit(region, f"{name}_permuted", [permute], result, region.tensor(permute).shape)
    inner, operands = made.name, list(made.operands)
    steps = [made.size(math.prod(shape[axis + 1 : -1])) for axis in range(len(shape) - 1)]
    sizes = [f"M // {steps[0]}", *map(made.size, shape[1:])]
    indices = [f"m // {step}" + f" % {sizes[axis]}" * (axis > 0) for axis, step in enumerate(steps)] + ["n"]
    arguments = ["v", *operands, *(indices[axis] for axis in order), *(sizes[axis] for axis in order)]
    made.name = name
    made.functions.append(Function(name, ["v", *made.operands, "m", "n", "M", "N"], [Call(inner, arguments, RETURN)]))
    return made


def view(region: Region, permute: int) -> str:
    """The method calls that give the product's matrix the result's shape."""
    shape, order = _operand(region, permute)
    return f"view({any_first(shape)}).permute({order})"


def _operand(region: Region, permute: int) -> tuple[tuple[int, ...], list[int]]:
    shape = region.tensor(region.operand(permute)).shape
    return shape, [axis % len(shape) for axis in integers(region.nodes[permute].args[1])]
