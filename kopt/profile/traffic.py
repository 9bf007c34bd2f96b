"""The fewest bytes that a region must read and write. Imports no torch."""

import math
from collections import defaultdict
from collections.abc import Iterator

from kopt.graph.ir import Arg, Graph, Node

# They read no more of their first operand than they return.
_GATHERS = ("embedding", "index", "_unsafe_index", "index_select", "gather", "take")
# They return their first operand with the last one written into it, which Inductor does in place.
_SCATTERS = {"index_copy", "index_put", "_unsafe_index_put", "index_add", "scatter", "scatter_add", "scatter_reduce"}
_SCATTERS |= {"slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"}
# With the pointwise ops, they compute each element from the same element of their operands.
_COPIES = ("_to_copy", "clone", "copy", "copy_")


def traffic(region: Graph) -> dict[int, float]:
    """The bytes read of each input, and written of each value that is returned or stored into an input."""
    needed, stored = defaultdict[int, float](float), defaultdict[int, float](float)  # as shares of a value

    def note(shares: dict[int, float], value: int, share: float) -> None:
        base = region.base(value)
        seen = size_of(region, value) / (size_of(region, base) or 1) if base != value else 1.0
        shares[base] = min(shares[base] + share * min(seen, 1.0), 1.0)

    copied = [list(node.reads())[-1] for node in region.nodes if node.name == "copy_"]
    for i in {*copied, *(i for i in region.outputs if region.nodes[i].name != "copy_")}:
        note(stored, i, 1.0)
    moved, direct = dict[int, float](), defaultdict[int, float](float)
    for i, node in reversed(list(enumerate(region.nodes))):
        # Two ops that read one view read it once.
        note(needed, i, min(direct[i], 1.0))
        if node.is_input:
            moved[i] = needed[i] * size_of(region, i)
        elif node.kind != "view":
            if stored[i]:
                moved[i] = stored[i] * written(region, i)
            for read, share in operands(region, i, min(needed[i] + stored[i], 1.0)):
                direct[read] += share
            if node.name in _SCATTERS:  # what it does not overwrite is read only if an op in the region reads it
                target = next(node.reads())
                direct[target] += needed[i] if region.nodes[region.base(target)].is_input else needed[i] + stored[i]
    return moved


def operands(graph: Graph, number: int, wanted: float = 1.0) -> Iterator[tuple[int, float]]:
    """What an op reads, and which share of each, to compute the share `wanted` of its result."""
    node = graph.nodes[number]
    reads = list(node.reads())
    elementwise = node.kind == "pointwise" or node.name in (*_COPIES, *_GATHERS)
    shares = [wanted if elementwise else 1.0] * len(reads)
    if node.name.endswith("_like") or node.name.startswith("new_") or node.name in ("copy", "copy_", *_SCATTERS):
        shares[0] = 0.0
    elif node.name in _GATHERS:
        shares[0] *= size_of(graph, number) / (size_of(graph, reads[0]) or 1)
    elif node.name == "_grouped_mm" and len((experts := graph.tensor(reads[1])).shape) == 3:
        shares[1] = math.prod(graph.tensor(reads[0]).shape[:-1]) / (experts.shape[0] or 1)  # each row uses one
    elif node.name == "convolution" and not node.args[6]:
        window = graph.tensor(reads[1]).shape[2:]
        shares[0] = math.prod(min(size / step, 1.0) for size, step in zip(window, _steps(node.args[3]), strict=False))
    elif is_masked(node) or ("scaled_dot_product" in node.name and node.kwargs.get("is_causal")):
        queries, keys = (graph.tensor(read).shape[-2] for read in reads[:2])
        shares[1:] = [queries / (keys or 1)] * 2 + [0.0] * len(reads[3:])  # a mask may follow from a few lengths
    return zip(reads, (min(share, 1.0) for share in shares), strict=True)


def written(graph: Graph, number: int) -> float:
    """The bytes that an op stores, if all of its result is stored."""
    node = graph.nodes[number]
    if node.name not in _SCATTERS:
        return 0.0 if "empty" in node.name else size_of(graph, number)
    return min(size_of(graph, list(node.reads())[-1]), size_of(graph, number))


def is_masked(node: Node) -> bool:
    return "scaled_dot_product" in node.name and len(list(node.reads())) > 3


def size_of(graph: Graph, number: int) -> int:
    tensor = graph.nodes[number].tensor
    return tensor.nbytes if tensor else 0


def _steps(stride: Arg) -> list[int]:
    return [step for step in stride if isinstance(step, int)] if isinstance(stride, tuple) else []
