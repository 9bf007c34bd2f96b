"""What each input of a region may be redrawn as, so that indices and masks stay valid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from kopt.graph import tensors
from kopt.graph.ir import Graph, Node, Ref

_MASKED = -1e4  # an additive mask's entries are at most this
_INDEXING = ("index", "embedding", "gather", "scatter", "take", "put", "nll_loss", "unpool", "margin_loss", "launch")
# A model's own kernel may take its integers as offsets.
_ORDERED = ("embedding_bag", "searchsorted", "bucketize", "segment_reduce", "launch")
_IN_RANGE = ("getitem", "argmax", "argmin", "clone")  # integer results that are valid whatever the input holds
_KEEP_SIGN = ("_to_copy", "clone", "add", "mul", "div", "sum", "mean", "reciprocal")
_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log2", "log10", "log1p")


@dataclass(frozen=True)
class Domain:
    """`numbers` may be anything, a `mask` holds `low` or `high`, `indices` may be reordered, and `fixed` stays.

    Numbers at or below `blocked` are an additive mask's entries, and stay. `scores` go into a softmax, so a mask
    outside the region may make them -inf, though the example's hides nothing. Data that is all `ones` may be a
    placeholder for any numbers, or a mask that hides nothing.
    """

    kind: Literal["numbers", "mask", "indices", "fixed"]
    low: float = 0.0
    high: float = 1.0
    mean: float = 0.0
    spread: float = 1.0
    positive: bool = False
    blocked: float | None = None
    scores: bool = False
    ones: bool = False

    @property
    def size(self) -> float:
        return math.hypot(self.mean, self.spread)

    @property
    def is_unconstrained(self) -> bool:
        """Whether any of its values may be 0, or huge, with either sign."""
        return self.kind == "numbers" and not self.positive and self.blocked is None


def domains(graph: Graph, real: Sequence[Tensor]) -> list[Domain]:
    """Where no data would be drawn as numbers, a mask of ones has nothing to hide, and is drawn both ways."""
    found = [_domain(graph, i, x) for i, x in zip(graph.inputs, real, strict=True)]
    if any(one.kind == "numbers" and graph.nodes[i].kind == "data" for i, one in zip(graph.inputs, found, strict=True)):
        return found
    return [Domain("numbers", 1, 1, 1, 0.5, ones=True) if one.ones else one for one in found]


def _domain(graph: Graph, number: int, tensor: Tensor) -> Domain:
    """The domain of the input that is node `number`, from what reads it and what it really held."""
    if not tensor.numel() or _computes_index(graph, number) or (tensor.is_floating_point() and tensor.itemsize == 1):
        return Domain("fixed")
    if tensor.dtype == torch.bool:
        return Domain("mask")
    values = tensors.as_real(tensors.distinct(tensor))
    if not values.is_floating_point():
        is_mask = not _indexes(graph, number) and _holds_only(values, 0, 1) and bool((values == 1).any())
        return Domain("mask" if is_mask else "indices")
    low, high = torch.stack(torch.aminmax(values)).tolist()
    is_weight = graph.nodes[number].kind == "weight"
    # Ones are a scale's first value if they are a weight, and a mask that hides nothing if they are data.
    like_mask = (
        (low, high) in ((0, 1), (-1, 1)) or (low <= _MASKED and high == 0) or (low == high == 1 and not is_weight)
    )
    if like_mask and values.numel() > 2 and not tensor.is_complex() and _holds_only(values, low, high):
        return Domain("mask", low if low < high else 0, high, ones=low == high == 1)
    blocked = low if low <= _MASKED and (math.isinf(low) or int((values == low).count_nonzero()) > 1) else None
    if blocked is not None or not math.isfinite(high - low):
        values = values.take(tensors.spots(values, 2**20))
        values = values[values.isfinite() & (values != low)]
        if not values.numel():
            return Domain("fixed")
        low, high = torch.stack(torch.aminmax(values)).tolist()
    spread, mean = torch.stack(torch.std_mean(values, correction=0)).tolist()
    spread = spread or abs(mean) / 2 or 0.5
    positive = is_weight and low >= 0 and _under_root(graph, number)
    scores = blocked is None and values.dim() > 0 and _is_score(graph, number)
    return Domain("numbers", low, high, mean, spread, positive, blocked, scores)


def takes_huge_values(graph: Graph) -> bool:
    """Not if it holds float16 or less itself, nor with a softmax, where one rounding of a score would overflow exp."""
    narrow = any(node.tensor and node.tensor.dtype.startswith(("float16", "float8")) for node in graph.nodes)
    return not narrow and not any(node.name.endswith("exp") or _has_softmax(node) for node in graph.nodes)


def _has_softmax(node: Node) -> bool:
    return "softmax" in node.name or "attention" in node.name


def _is_score(graph: Graph, number: int) -> bool:
    def keeps_minus_infinity(node: Node) -> bool:
        if node.name in ("mul", "div"):
            return isinstance(factor := node.args[1], int | float) and factor > 0
        return node.kind == "view" or node.name in ("_to_copy", "clone", "add")

    inside, readers = _reached(graph, number, keeps_minus_infinity)
    for node in filter(_has_softmax, (graph.nodes[i] for i in readers)):
        masks = (read for read in node.reads() if Ref(read) not in node.args[:3])
        if "softmax" in node.name or not inside.isdisjoint(masks):
            return True
    return False


def _holds_only(values: Tensor, low: float, high: float) -> bool:
    return bool(((values == low) | (values == high)).all())


def _reached(graph: Graph, start: int, through: Callable[[Node], bool]) -> tuple[set[int], set[int]]:
    """The nodes that `start` reaches by way of `through`, and the nodes that read those."""
    inside, readers = {start}, set()
    for i, node in enumerate(graph.nodes):
        if any(read in inside for read in node.reads()):
            readers.add(i)
            if through(node):
                inside.add(i)
    return inside, readers


def _is_integer(node: Node) -> bool:
    return node.tensor is not None and "int" in node.tensor.dtype


def _named(graph: Graph, nodes: set[int], words: tuple[str, ...]) -> bool:
    return any(word in graph.nodes[i].name for i in nodes for word in words)


def _indexes(graph: Graph, number: int) -> bool:
    return _named(graph, _reached(graph, number, _is_integer)[1], _INDEXING)


def _computes_index(graph: Graph, number: int) -> bool:
    """Whether other values could give an index out of range, or break an order that an op relies on."""
    inside, _ = _reached(graph, number, lambda node: node.name not in ("argmax", "argmin", "topk", "sort"))
    made = (i for i in inside - {number} if _is_integer(graph.nodes[i]) and graph.nodes[i].kind != "view")
    if any(graph.nodes[i].name not in _IN_RANGE and _indexes(graph, i) for i in made):
        return True
    views, readers = _reached(graph, number, lambda node: node.kind == "view")
    if _is_integer(graph.nodes[number]):
        return _named(graph, readers, _ORDERED)
    boundaries = {"searchsorted": 0, "bucketize": 1}
    nodes = (graph.nodes[i] for i in readers if graph.nodes[i].name in boundaries)
    return any(node.args[boundaries[node.name]] in [Ref(i) for i in views] for node in nodes)


def _under_root(graph: Graph, number: int) -> bool:
    """Whether a weight is a variance or the like: one that reaches a root or a logarithm with its sign."""
    inside, readers = _reached(graph, number, lambda node: node.kind == "view" or node.name in _KEEP_SIGN)
    for node in (graph.nodes[i] for i in readers):
        if "batch_norm" in node.name and node.args[4:5] in [(Ref(i),) for i in inside]:
            return True
        power = node.args[1] if node.name == "pow" else 1
        if node.name in _NEED_POSITIVE or (isinstance(power, float) and not power.is_integer()):
            return True
    return False
