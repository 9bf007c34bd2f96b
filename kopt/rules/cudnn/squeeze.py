"""The gate of a squeeze-and-excitation inside a stretch: a mean over pixels and two tiny layers, in two launches."""

import math
from collections.abc import Iterator

from kopt.graph.open_sizes import varies
from kopt.rules import chains, emitter
from kopt.rules.convolution import Convolution, layers
from kopt.rules.cudnn.forms import has_one_tap
from kopt.rules.cudnn.sweeps import sweep
from kopt.rules.draft import RETURN, Call, Draft
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS
from kopt.rules.shapes import reduced_dims

_WIDEST = 256  # hidden channels, which a program holds at once
_MOST_READ = 2**25  # bytes of weights. Each sample reads them again, where a product would share them
_MOST_PIXELS = 2**30  # their numbers are 32-bit


def squeeze(graph: RuleGraph) -> Iterator[Draft]:
    """For a graph whose inner values are channels-last."""
    plain = {conv.node: conv for conv in layers(graph) if has_one_tap(conv) and conv.groups == 1}
    for first in plain.values():
        between = [first.node, *chains.after(graph, [first.node])]
        second = plain.get(graph.only_user(between[-1]) or -1)
        if second is None or not _is_mean_of_pixels(graph, first.x) or not _fits(graph, first, second):
            continue
        nodes = [first.x, *between, second.node, *chains.after(graph, [second.node])]
        if graph.tensor(nodes[-1]).shape == graph.tensor(second.node).shape and (region := graph.region(nodes)):
            yield _draft(region)


def _is_mean_of_pixels(graph: RuleGraph, number: int) -> bool:
    node, rank = graph.nodes[number], len(graph.tensor(number).shape)
    if node.op != "aten.mean.dim" or node.kwargs != {"keepdim": True} or graph.only_user(number) is None:
        return False
    x = graph.tensor(graph.operand(number))
    return reduced_dims(node, rank) == set(range(2, rank)) and 0 < math.prod(x.shape[2:]) < _MOST_PIXELS


def _fits(graph: RuleGraph, first: Convolution, second: Convolution) -> bool:
    hidden, read = graph.tensor(first.node), sum(graph.tensor(conv.weight).nbytes for conv in (first, second))
    small = hidden.shape[1] <= _WIDEST and hidden.shape[0] * read <= _MOST_READ
    return small and hidden.dtype in FLOATS and hidden.shape == graph.tensor(second.x).shape


def _draft(region: Region) -> Draft:
    first, second = layers(region)
    x, result = region.operand(first.x), region.outputs[0]
    hooks = [
        emitter.emit(region, name, [start], end, region.tensor(end).shape[:2])
        for name, start, end in (("prologue", first.node, second.x), ("epilogue", second.node, result))
    ]
    weights = [first.weight, first.bias, second.weight, second.bias]
    names = ["None" if i is None else f"{region.variable(i)}.contiguous()" for i in weights]
    arguments = [f"channels_last({region.variable(x)})", *names, *(hook.arguments for hook in hooks)]
    call = Call("squeeze_excite", [*arguments, f"torch.{region.tensor(result).dtype}", "**config"], RETURN)
    return Draft(
        region,
        "squeeze-and-excitation",
        kernels=["kernels.layout", "cudnn.kernels.squeeze"],
        hooks=hooks,
        configs=[sweep(region.tensor(x), 4, region.gpu)],
        spatial_varies=varies(region.tensor(x).shape[2:]),
        run=[region.replay(weights), call],
    )
