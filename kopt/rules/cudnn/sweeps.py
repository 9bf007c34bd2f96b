"""What the kernels that pass over a channels-last tensor share. Each has four warps a program."""

import math
from collections.abc import Iterable

from kopt.graph.ir import Tensor
from kopt.rules.hardware import Gpu
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import ceil_div

_TILE = 1024  # a vector of eight channels for each thread
_RESIDENT = 4  # programs on a multiprocessor. All must run at once, or the last would run alone


def tile(channels: int, vectors: int = 1) -> dict[str, int]:
    """BP pixels by BC channels, of which each thread holds so many vectors."""
    bc = min((64, 32, 16, 8), key=lambda size: ceil_div(channels, size) * (size + 16))
    return {"BP": vectors * _TILE // bc, "BC": bc}


def sweep(x: Tensor, depth: int, gpu: Gpu) -> dict[str, int]:
    """For a reduction of the pixels. About PROGRAMS programs share it, and each loads DEPTH tiles at a time."""
    samples, channels, pixels = (int(size) for size in (*x.shape[:2], math.prod(x.shape[2:])))
    sizes = tile(channels)
    steps = samples * ceil_div(channels, sizes["BC"]) * ceil_div(pixels, depth * sizes["BP"])
    return {"PROGRAMS": min(steps, _RESIDENT * gpu.multiprocessors), **sizes, "DEPTH": depth}


def keeps_shape(graph: RuleGraph, chain: Iterable[int], value: int) -> bool:
    """Whether a chain has this value's shape throughout and no view, so that it can be nested in a stretch."""
    nodes, shape = [graph.nodes[i] for i in chain], graph.tensor(value).shape
    return all(node.kind != "view" and (node.tensor is None or node.tensor.shape == shape) for node in nodes)
