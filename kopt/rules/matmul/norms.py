"""Recognising the layer norm or RMS norm that makes a product's left operand."""

from msgspec import Struct

from kopt.graph.ir import Arg, Graph, Ref
from kopt.rules.formulas import keeps_order
from kopt.rules.matmul.groups import lead_in


class Norm(Struct, frozen=True):
    """Each row of `x`, less its mean if `centred`, over sqrt(its mean square + eps), times `gain`, plus `shift`."""

    x: int
    nodes: tuple[int, ...]
    eps: float
    centred: bool = False
    gain: int | None = None
    shift: int | None = None


def norm_before(graph: Graph, weight_only: set[int], operand: int) -> Norm | None:
    """The norm over this matrix's rows. Its `nodes` leave out the reshapes and casts between it and the matrix."""
    wanted, number = graph.tensor(operand), lead_in(graph, operand)[-1]
    k, node = wanted.shape[1], graph.nodes[number]
    norm = _whole(graph, number, k) or _spelt_out(graph, number, k)
    if norm is None and node.op == "aten.mul.Tensor" and len(reads := list(node.reads())) == 2:
        value, gain = sorted(reads, key=weight_only.__contains__)
        *leads, inner = lead_in(graph, value)
        plain = _spelt_out(graph, inner, k) if graph.tensor(value).shape == graph.tensor(number).shape else None
        if plain and graph.tensor(gain).numel == k and graph.tensor(gain).shape[-1:] == (k,):
            norm = Norm(plain.x, (*plain.nodes, *leads, number), plain.eps, gain=gain)
    if norm is None or not weight_only.issuperset({norm.gain, norm.shift} - {None}):
        return None
    return norm if graph.tensor(norm.x).dtype == wanted.dtype and norm.x not in weight_only else None


def _whole(graph: Graph, number: int, k: int) -> Norm | None:
    item = graph.nodes[number]
    if item.op != "getitem" or item.args[1] != 0:
        return None
    call = next(item.reads())
    node = graph.nodes[call]
    if node.name not in ("native_layer_norm", "_fused_rms_norm") or node.args[1] != (k,):
        return None
    *vectors, eps = node.args[2:]
    gain, shift = (x.node if isinstance(x, Ref) else None for x in (*vectors, None)[:2])
    if not isinstance(eps, int | float):
        return None
    return Norm(next(node.reads()), (call, number), eps, node.name == "native_layer_norm", gain, shift)


def _spelt_out(graph: Graph, number: int, k: int) -> Norm | None:
    """x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps), where `x` may have been widened first."""
    nodes = graph.nodes
    if nodes[number].op != "aten.mul.Tensor" or len(reads := list(nodes[number].reads())) != 2:
        return None
    value, root = sorted(reads, key=lambda i: nodes[i].name == "rsqrt")
    path = [root]
    for name in ("rsqrt", "add", "mean", "pow"):
        if nodes[path[-1]].name != name or not isinstance(first := nodes[path[-1]].args[0], Ref):
            return None
        path.append(first.node)
    _, add, mean, power, squared = path
    shape, eps = graph.tensor(value).shape, nodes[add].args[1]
    axes: tuple[Arg, ...] = ((-1,), (len(shape) - 1,))
    if nodes[mean].op != "aten.mean.dim" or nodes[mean].args[1] not in axes or nodes[mean].kwargs != {"keepdim": True}:
        return None
    if nodes[add].kwargs or not isinstance(eps, int | float) or nodes[power].args[1] != 2 or shape[-1:] != (k,):
        return None
    (x, ours), (other, theirs) = _before_widening(graph, value), _before_widening(graph, squared)
    return Norm(x, (*ours, *theirs, *path[:-1], number), eps) if x == other else None


def _before_widening(graph: Graph, number: int) -> tuple[int, list[int]]:
    leads = lead_in(graph, number)
    widened = len(leads) > 1 and not keeps_order(graph, number) and graph.tensor(number).dtype == "float32"
    return (leads[1], [number]) if widened else (number, [])
