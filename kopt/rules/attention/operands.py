"""Reading attention's operands, and writing its result, past the copies and views around them."""

import itertools
import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from kopt.graph.ir import Node
from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph
from kopt.rules.pointwise import FLOATS, is_cast, keeps_order
from kopt.rules.shapes import integers

# A batch as sizes in row-major order, each with whether the operand has that axis or is broadcast over it.
Factors = tuple[tuple[int, bool], ...]


class Operand(Struct, frozen=True):
    """A batch of matrices: `node`, times `scale`, with its last two dimensions swapped if `transposed`."""

    node: int
    factors: Factors
    transposed: bool = False
    scale: float = 1.0
    passed: tuple[int, ...] = ()


class Result(Struct, frozen=True):
    """`node` is the result as [*batch, M, E], permuted by `permutation`."""

    node: int
    batch: tuple[int, ...]
    permutation: tuple[int, ...]
    passed: tuple[int, ...] = ()


def factors_of(sizes: Iterable[int]) -> Factors:
    return tuple((size, True) for size in sizes if size > 1)


def broadcast(factors: Factors, own: Sequence[int], full: Sequence[int]) -> Factors | None:
    """After an expand from the batch dimensions `own` to `full`. None if it cuts a factor unevenly."""
    left, found = list(factors), []
    for have, size in itertools.zip_longest(reversed(own), reversed(full), fillvalue=1):
        if have != size:
            found.append((size, False))
        while have > 1:
            length, held = left.pop()
            taken = min(length, have)
            if length % taken or have % taken:
                return None
            left += [(length // taken, held)] if taken < length else []
            found.append((taken, held))
            have //= taken
    return tuple(reversed(found))


def common_axes(batches: Iterable[Factors]) -> tuple[int, ...] | None:
    """Three axes that split all of these, if there are such."""
    cuts = sorted({1, *(math.prod(size for size, _ in x[i:]) for x in batches for i in range(len(x)))})
    if len(cuts) > 4 or any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        return None
    return (1, 1, 1, *reversed([outer // inner for inner, outer in itertools.pairwise(cuts)]))[-3:]


def own_axes(factors: Factors, axes: Sequence[int]) -> tuple[int, ...]:
    """`axes`, with 1 where the operand is broadcast."""
    inner = [math.prod(size for size, _ in factors[i + 1 :]) for i in range(len(factors))]
    held = [(start, start * size) for start, (size, own) in zip(inner, factors, strict=True) if own]
    return tuple(
        size if any(start <= math.prod(axes[i + 1 :]) < end for start, end in held) else 1
        for i, size in enumerate(axes)
    )


def scalar_factor(node: Node) -> float | None:
    """What the node multiplies its operand by, if that is all that it does."""
    if node.name not in ("mul", "div") or node.kwargs or not isinstance(value := node.args[1], int | float):
        return None
    return None if varies(value) or not 1e-6 < abs(value) < 1e6 else float(value) if node.name == "mul" else 1 / value


def read_past(graph: RuleGraph, number: int, user: int, scales: bool = True) -> Operand:
    """The earliest node from which the kernel can read this operand of `user`."""
    chain = [number]
    while graph.only_user(number) == user and _passes(graph, number, scales):
        user, number = number, graph.operand(number)
        chain.append(number)
    found = (_operand(graph, chain[:length]) for length in range(len(chain), 0, -1))
    return next(filter(None, found))


def write_past(graph: RuleGraph, number: int) -> Result:
    """The last cast or copy that only rearranges this result."""
    shape = graph.tensor(number).shape
    identity = tuple(range(len(shape)))
    best = Result(number, shape[:-2], identity)
    batch, permutation, passed = shape[:-2], identity, []
    while (user := graph.only_user(number)) is not None and (tensor := graph.nodes[user].tensor):
        number, node = user, graph.nodes[user]
        passed.append(number)
        if (step := _permutation(node)) is not None:
            permutation = tuple(permutation[i] for i in step)
        elif node.name == "clone" or is_cast(graph, number):
            best = Result(number, batch, permutation, tuple(passed))
        elif (
            keeps_order(graph, number) and tensor.shape[-2:] == shape[-2:] and list(permutation) == sorted(permutation)
        ):
            batch, permutation = tensor.shape[:-2], tuple(range(len(tensor.shape)))
        else:
            break
    return best


def _permutation(node: Node) -> list[int] | None:
    rank = len(node.tensor.shape) if node.tensor else 0
    if node.name == "permute":
        return [i % rank for i in integers(node.args[1])]
    if node.name == "transpose" and rank:
        a, b = (i % rank for i in node.args[1:] if isinstance(i, int))
        return [{a: b, b: a}.get(i, i) for i in range(rank)]
    return None


def _passes(graph: RuleGraph, number: int, scales: bool) -> bool:
    node = graph.nodes[number]
    reads = [graph.nodes[i].tensor for i in node.reads()]
    if node.kind == "fixed" or node.tensor is None or len(reads) != 1 or reads[0] is None:
        return False
    before, after = reads[0], node.tensor
    if before.dtype not in FLOATS or min(len(before.shape), len(after.shape)) < 2:
        return False
    if (order := _permutation(node)) is not None:
        return order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    if is_cast(graph, number):
        return after.dtype == "float32"
    moves = node.name == "expand" or keeps_order(graph, number)
    return before.shape[-2:] == after.shape[-2:] if moves else scales and scalar_factor(node) is not None


def _operand(graph: RuleGraph, chain: Sequence[int]) -> Operand | None:
    """`chain` runs upstream, and ends at the node to read."""
    factors, transposed, scale = factors_of(graph.tensor(chain[-1]).shape[:-2]), False, 1.0
    for before, number in itertools.pairwise(reversed(chain)):
        node = graph.nodes[number]
        transposed ^= _permutation(node) is not None
        scale *= scalar_factor(node) or 1.0
        if node.name == "expand":
            wider = broadcast(factors, graph.tensor(before).shape[:-2], graph.tensor(number).shape[:-2])
            if wider is None:
                return None
            factors = wider
    return Operand(chain[-1], factors, transposed, scale, tuple(chain[:-1]))
