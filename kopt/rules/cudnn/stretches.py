"""Finding stretches: convolutions with the norms, activations, pools and residuals that join them."""

from collections import defaultdict
from collections.abc import Collection

from msgspec import structs

from kopt.graph.ir import Graph, Node, Tensor
from kopt.rules import chains
from kopt.rules.convolution import Convolution, layers
from kopt.rules.cudnn.group_norm import norm_nodes
from kopt.rules.cudnn.upsampling import upsampling
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS
from kopt.rules.shapes import dense

# None of these ops' values depends on its operands' strides. Those of the first two kinds may also end a stretch.
_POOLS = ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d")
_PASSES = ("_native_batch_norm_legit_no_training", "_to_copy", "cat", "hardtanh", "hardswish", "leaky_relu", "mean")
_BETWEEN = (
    *("native_group_norm", "native_layer_norm", "_native_batch_norm_legit", "_softmax", "_prelu_kernel", "sum", "amax"),
    *("constant_pad_nd", "reflection_pad2d", "pixel_shuffle", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "_unsafe_index", "glu"),
)
_VIEWS = ("view", "_unsafe_view", "permute", "transpose", "squeeze", "unsqueeze", "slice", "split", "split_with_sizes")


def stretches(graph: RuleGraph) -> list[list[int]]:
    """Each stretch's nodes. A path that leaves a stretch raises the level, and so cannot come back into it."""
    starts = {conv.node: conv for conv in layers(graph) if conv.rank <= 3 and graph.tensor(conv.node).dtype in FLOATS}
    levels: list[int] = []
    parents: dict[int, int] = {}

    def root(number: int) -> int:
        while parents[number] != number:
            number = parents[number]
        return number

    for number, node in enumerate(graph.nodes):
        reads = list(node.reads())
        level = max((levels[read] for read in reads), default=0)
        joined = [read for read in reads if read in parents and levels[read] == level]
        if number in starts or (joined and _continues(node)):
            parents[number] = number
            for read in joined:
                parents[root(read)] = number
        else:
            level += bool(joined)
        levels.append(level)
    found = defaultdict(list)
    for number in parents:
        found[root(number)].append(number)
    return [_shaped(graph, nodes, [starts[i] for i in nodes if i in starts], parents) for nodes in found.values()]


def relaid(region: Region) -> RuleGraph:
    """The region with the values that stay inside it in channels-last."""
    kept, users = region.weight_only.union(region.inputs), region.users
    nodes = list(region.nodes)
    for number, node in enumerate(nodes):
        if number not in kept and users[number] and node.tensor and 3 <= len(node.tensor.shape) <= 5:
            nodes[number] = structs.replace(node, tensor=_channels_last(node.tensor))
    return region.derived(Graph(tuple(nodes), region.outputs))


def is_channels_last(tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride, _channels_last(tensor).stride, strict=True)
    return all(size == 1 or step == wanted for size, step, wanted in pairs)


def _channels_last(tensor: Tensor) -> Tensor:
    return dense(tensor.shape, tensor.dtype, tensor.device, channels_last=True)


def _continues(node: Node) -> bool:
    if node.kind == "fixed" or node.op == "aten.view.dtype":
        return False
    return node.kind == "pointwise" or node.name in ("getitem", *_POOLS, *_PASSES, *_BETWEEN, *_VIEWS)


def _shaped(graph: RuleGraph, nodes: list[int], convs: list[Convolution], claimed: Collection[int]) -> list[int]:
    """With the upsampling and the group norms at its edges that it has kernels for. `claimed` are in some stretch."""
    leading = {i for conv in convs if (found := upsampling(graph, conv)) for i in found.nodes}
    norms = {i for i in nodes if len(convs) > 1 and norm_nodes(graph, i)}
    for conv in convs if len(convs) > 1 else ():
        leading.update(_norm_before(graph, conv))
    return sorted({*_trimmed(graph, nodes, norms), *leading.difference(claimed)})


def _norm_before(graph: RuleGraph, conv: Convolution) -> list[int]:
    """A group norm and its activation, if they serve this convolution alone."""
    chain = chains.before(graph, conv.x, conv.node)
    value = graph.operand(chain[0]) if chain else conv.x
    serves = graph.nodes[value].op == "getitem" and {*chain, conv.node}.issuperset(graph.users[value])
    core = norm_nodes(graph, graph.operand(value)) if serves and value not in graph.outputs else []
    return [*core, *chain] if core else []


def _trimmed(graph: RuleGraph, nodes: list[int], norms: set[int]) -> list[int]:
    """Leaves to other rules the norms and reductions after the last convolution or of `norms`, and all that follows."""
    inside = set(nodes)
    feeding = _upstream(graph, nodes, norms | {i for i in nodes if graph.nodes[i].name == "convolution"})
    left_out: set[int] = set()
    for number in nodes:
        node = graph.nodes[number]
        if number not in feeding and (node.name in _BETWEEN or left_out.intersection(node.reads())):
            left_out.add(number)
    return sorted(_upstream(graph, nodes, {i for i in inside - left_out if graph.nodes[i].kind != "view"}))


def _upstream(graph: RuleGraph, nodes: list[int], ends: set[int]) -> set[int]:
    found = set(ends)
    for number in reversed(nodes):
        if number in found:
            found.update(graph.nodes[number].reads())
    return found.intersection(nodes)
