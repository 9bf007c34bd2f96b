"""A group norm inside a stretch, channels-last, with the bias or residual before it and the activation after it."""

import math
from collections.abc import Collection, Iterator

from msgspec import structs

from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.graph.open_sizes import varies
from kopt.graph.regions import Site, extract
from kopt.rules import chains, emitter, pointwise
from kopt.rules.conv.operands import channels_last
from kopt.rules.convolution import Convolution
from kopt.rules.cudnn.sweeps import keeps_shape, sweep
from kopt.rules.draft import RETURN, Call, Draft
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Either, Op, Value, Weight
from kopt.rules.pointwise import FLOATS
from kopt.rules.reductions.fused import first_result

_NORM = Op("aten.native_group_norm.default", Value("x"), Either(Weight("gain"), None), Either(Weight("shift"), None))
# With less than this, a norm takes as long as its launches do to start, and Inductor may need fewer.
_LEAST_ELEMENTS, _LEAST_PIXELS = 2**18, 128
_MOST_PIXELS = 2**30  # their numbers are 32-bit
_LOADS = 4  # of 16 bytes, that a thread makes in one step


def norm_nodes(graph: RuleGraph, number: int) -> list[int]:
    """A group norm that the kernels take, from the copies that only change its input's layout to its value."""
    if not graph.environment.arch.startswith("sm_") or number in graph.weight_only or not _NORM.at(graph, number):
        return []
    x, value = graph.tensor(graph.operand(number)), first_result(graph, number)
    pixels = math.prod(x.shape[2:])
    fits = x.dtype in FLOATS and 3 <= len(x.shape) <= 5 and x.numel and pixels < _MOST_PIXELS
    large = graph.environment.device != "cuda" or (x.numel >= _LEAST_ELEMENTS and pixels >= _LEAST_PIXELS)
    if value is None or not (fits and large) or varies(x.shape[1], graph.nodes[number].args[6:]):
        return []
    nodes = [number, value]
    while graph.nodes[read := graph.operand(nodes[0])].name == "clone" and graph.only_user(read) is not None:
        nodes.insert(0, read)
    return nodes


def with_biases_apart(region: Region, convs: Collection[Convolution]) -> Region:
    """The region with an op of its own for each of these layers' biases, if it has a norm.

    A kernel can then add the bias, for which the library would make a pass. Only the inputs keep their numbers.
    """
    if not any(norm_nodes(region, i) for i in region.of_data()):
        return region
    nodes, order = list(region.nodes), [[i] for i in range(len(region.nodes))]
    for conv in convs:
        if conv.bias is not None:
            node, bias, ones = nodes[conv.node], region.tensor(conv.bias), (1,) * conv.rank
            column = Tensor((*bias.shape, *ones), (*bias.stride, *ones), bias.dtype, bias.device)
            order[conv.node][:0] = added = len(nodes), len(nodes) + 1
            nodes.append(structs.replace(node, args=(*node.args[:2], None, *node.args[3:])))
            nodes.append(Node("aten.view.default", "view", column, (Ref(conv.bias), column.shape)))
            nodes[conv.node] = Node("aten.add.Tensor", "pointwise", node.tensor, tuple(map(Ref, added)))
    inside = tuple(i for some in order[len(region.inputs) :] for i in some)
    graph = extract(Graph(tuple(nodes), region.outputs), Site(inside, region.inputs, region.outputs))
    return Region(graph, region.site, region)


def group_norms(graph: RuleGraph, taken: Collection[int]) -> Iterator[Draft]:
    """For a graph whose inner values are channels-last. Each leaves alone the nodes that are `taken` by then."""

    def is_free(chain: Collection[int], value: int) -> bool:
        return keeps_shape(graph, chain, value) and not any(i in taken for i in chain)

    for core in filter(None, (norm_nodes(graph, i) for i in graph.of_data())):
        operand, shape = graph.operand(core[0]), graph.tensor(core[-1]).shape
        after = chains.after(graph, core[-1:])
        rest = [*core, *after] if is_free(after, operand) else core
        before = _making(graph, operand)
        sources = [read for i in before for read in graph.nodes[i].reads() if read not in before]
        sources = [i for i in sources if i not in graph.weight_only and _alike(graph.tensor(i), shape)]
        # What else reads the operand will have to wait for the norm.
        waits = all(user == core[0] or user > rest[-1] for user in graph.users[operand])
        if not (sources and waits and is_free(before, operand)):
            before, sources = [], [operand]
        x = max(sources, key=lambda i: channels_last(graph.tensor(i)))
        if region := graph.region([*before, *rest]):
            yield _draft(region, *map(region.inner, (x, operand, core[-2], core[-1])))


def _making(graph: RuleGraph, value: int) -> list[int]:
    """The chain that makes a value, which others may read as well."""
    if pointwise.expression(graph, value) is None:
        return []
    reads = (read for read in graph.nodes[value].reads() if graph.tensor(read).shape == graph.tensor(value).shape)
    return [*(i for read in reads for i in chains.before(graph, read, value)), value]


def _alike(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.shape == shape and tensor.dtype in FLOATS


def _draft(region: Region, x: int, operand: int, norm: int, value: int) -> Draft:
    given, result = region.tensor(x), region.tensor(region.outputs[-1])
    axes = (*given.shape[:2], math.prod(given.shape[2:]))
    hooks = [
        emitter.emit(region, "prologue", [x], operand, axes),
        emitter.emit(region, "epilogue", [value], region.outputs[-1], axes),
    ]
    _, *vectors, _, _, _, groups, eps = region.nodes[norm].args
    tables = [arg.node if isinstance(arg, Ref) else None for arg in vectors]
    kept = f"torch.{region.tensor(operand).dtype}" if len(region.outputs) > 1 else None
    read = [region.tensor(i) for i in region.inputs if i < operand or i == x]
    loads = sum(1 + (tensor.dtype == "float32") for tensor in read if tensor.numel == given.numel)
    arguments = [
        f"{'channels_last' if channels_last(given) else 'stored'}({region.variable(x)})",
        *("None" if i is None else f"{region.variable(i)}.contiguous()" for i in tables),
        (groups, eps),
        f"({kept}, torch.{result.dtype}, {channels_last(result)})",
        *(hook.arguments for hook in hooks),
    ]
    return Draft(
        region,
        "group norms",
        kernels=["kernels.layout", "cudnn.kernels.forms", "cudnn.kernels.group_norm"],
        hooks=hooks,
        configs=[sweep(given, max(1, _LOADS // loads), region.gpu)],
        spatial_varies=varies(axes[2]),
        run=[region.replay(tables), Call("group_norm", [*arguments, "**config"], RETURN)],
    )
