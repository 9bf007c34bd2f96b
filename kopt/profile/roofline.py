"""The least time that a region can take on a device. Imports no torch."""

import math

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import RECURRENT, Graph, Node, Ref

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
# Tensor-core products of 16-bit values that one product costs at each accuracy.
_COST = {"ieee": 3.0, "tf32": 2.0, "float64": 15.0}


class Ceilings(Struct, frozen=True):
    """Measured rates, per millisecond. `flops` is for 16-bit matmuls on a GPU, and for float32 ones on a CPU."""

    bytes: float
    flops: float
    launch_ms: float


def floor_ms(region: Graph, ceilings: Ceilings, environment: Environment) -> float:
    """The larger of reading inputs and writing outputs once, and the products at the best rate for their accuracy."""
    work = sum(flops(region, node) * _cost(region, node, environment) for node in region.nodes)
    return ceilings.launch_ms + max(bytes_moved(region) / ceilings.bytes, work / ceilings.flops)


def bytes_moved(region: Graph) -> int:
    return sum(region.tensor(i).nbytes for i in (*region.inputs, *region.outputs))


def flops(graph: Graph, node: Node) -> float:
    """Those of matmuls, convolutions, attention and recurrent layers; other ops are bound by memory."""
    if node.name in _MATMULS and node.tensor:
        return 2.0 * node.tensor.numel * graph.tensor(list(node.reads())[-2]).shape[-1]
    if node.name == "convolution" and node.tensor:
        data, weight = (graph.tensor(i) for i in list(node.reads())[:2])
        transposed = node.args[6]
        return 2.0 * (data if transposed else node.tensor).numel * math.prod(weight.shape[1:])
    if "scaled_dot_product" in node.name:
        query, key, value = (graph.tensor(i).shape for i in list(node.reads())[:3])
        full = 2.0 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        return full / 2 if node.kwargs.get("is_causal") else full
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
