"""The least time that a region can take on a device. Imports no torch."""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import RECURRENT, Graph, Node, Ref
from kopt.profile.traffic import is_masked, traffic

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
# Tensor-core products of 16-bit values that one product costs at each accuracy.
_COST = {"ieee": 3.0, "tf32": 2.0, "float64": 15.0}


class Ceilings(Struct, frozen=True):
    """Measured rates, per millisecond. `flops` is for 16-bit matmuls on a GPU, and for float32 ones on a CPU.

    `cached_bytes` is the rate for what lies in the cache, which holds `cache_size` bytes.
    """

    bytes: float
    flops: float
    launch_ms: float
    cache_size: int = 0
    cached_bytes: float = 0.0


def floor_ms(region: Graph, ceilings: Ceilings, environment: Environment, limits: Mapping[int, float] = {}) -> float:
    """A launch, and the larger of moving what must move and of the products at the best rate for their accuracy.

    `limits` holds the most that some inputs and outputs cost, in bytes.
    """
    moved = {i: min(size, limits.get(i, size)) for i, size in traffic(region).items()}
    total = sum(moved.values())
    # Data may pass from one launch to the next in the cache. On a GPU, the profile starts with no weight there.
    cold = sum(size for i, size in moved.items() if region.nodes[i].kind == "weight" and environment.device != "cpu")
    memory = max(cold, total - ceilings.cache_size) / ceilings.bytes
    cache = total / max(ceilings.cached_bytes, ceilings.bytes)
    work = least_work(region, region.nodes, environment)
    return ceilings.launch_ms + max(memory, cache, work / ceilings.flops)


def least_work(graph: Graph, nodes: Iterable[Node], environment: Environment) -> float:
    """In the unit of `Ceilings.flops`. A mask's values are unknown, and attention may skip all that it hides."""
    return sum(flops(graph, node) * _cost(graph, node, environment) for node in nodes if not is_masked(node))


def bytes_moved(region: Graph) -> int:
    return round(sum(traffic(region).values()))


def flops(graph: Graph, node: Node) -> float:
    """Those of matmuls, convolutions, attention and recurrent layers; other ops are bound by memory."""
    if node.name in _MATMULS and node.tensor:
        return 2.0 * node.tensor.numel * graph.tensor(list(node.reads())[-2]).shape[-1]
    if node.name == "_grouped_mm":
        left, right = (graph.tensor(i) for i in list(node.reads())[:2])
        groups = left.shape[0] if len(left.shape) > len(right.shape) else 1  # each then takes some of the columns
        return 2.0 * left.numel * right.shape[-1] / groups
    if node.name == "convolution" and node.tensor:
        data, weight = (graph.tensor(i) for i in list(node.reads())[:2])
        transposed = node.args[6]
        return 2.0 * (data if transposed else node.tensor).numel * math.prod(weight.shape[1:])
    if "scaled_dot_product" in node.name:
        query, key, value = (graph.tensor(i).shape for i in list(node.reads())[:3])
        keys = min(key[-2], query[-2]) / 2 if node.kwargs.get("is_causal") else key[-2]
        return 2.0 * math.prod(query[:-1]) * keys * (query[-1] + value[-1])
    if node.op in RECURRENT and isinstance(weights := node.args[2], tuple):
        tensors = [graph.tensor(weight.node) for weight in weights if isinstance(weight, Ref)]
        steps = math.prod(graph.tensor(next(node.reads())).shape[:2])
        return 2.0 * steps * sum(tensor.numel for tensor in tensors if len(tensor.shape) == 2)
    return 0.0


def _cost(graph: Graph, node: Node, environment: Environment) -> float:
    if environment.device == "cpu" or not flops(graph, node):
        return 1.0
    dtype = graph.tensor(next(node.reads())).dtype
    precision = environment.precision["conv" if node.name == "convolution" else "matmul"]
    return _COST.get(precision if dtype == "float32" else dtype, 1.0)
