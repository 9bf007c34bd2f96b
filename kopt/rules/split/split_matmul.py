"""float32 mm, addmm, bmm and baddbmm on 16-bit tensor cores, at float32's accuracy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter, extract
from kopt.rules.convolution import as_convolution
from kopt.rules.hardware import gpu_of
from kopt.rules.linear import Linear, as_linear, reshapes
from kopt.rules.proposal import Proposal
from kopt.rules.split import methods, tails
from kopt.rules.split.methods import Method
from kopt.rules.split.operands import copy_chain
from kopt.rules.split.tails import Tail
from kopt.rules.split.tilings import Config, Sizes
from kopt.rules.split.writing import write

# Row numbers and steps of K are 32-bit in the kernels and in TMA. Offsets are 64-bit.
_MOST_ROWS = 2**31 - 2**16
# Products with a smaller share of a graph's arithmetic get one candidate.
_MINOR_SHARE = 0.1


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    gpu = gpu_of(environment)
    if environment.precision["matmul"] != "ieee" or gpu.arch < 80:
        return
    graph = cutter.graph
    found = (as_linear(graph, number) for number in range(len(graph.nodes)) if number not in cutter.weight_only)
    linears = [linear for linear in found if linear and _supported(graph, linear)]
    minor, presplit = _minor_sizes(graph, linears), defaultdict(list)
    for linear in linears:
        sizes = Sizes(*linear.sizes(graph))
        best, *close = methods.likeliest(cutter, linear, environment.frozen)
        configs, tail = methods.configs(best, sizes, gpu), tails.follow(cutter, linear.node)
        if best != "direct":
            presplit[best].append(linear)
        # Inductor fuses what follows into the sum of K's parts.
        fused = bool(tail.nodes) and not any("PARTS" in config for config in configs)
        yield from _proposal(cutter, [linear], tail if fused else None, best, configs)
        if linear.sizes(graph) in minor:
            continue
        # A bare product stands in if the tail is slow, fails a gate, or goes to another region.
        if close:
            yield from _proposal(cutter, [linear], None, close[0], methods.configs(close[0], sizes, gpu))
        elif fused:
            yield from _proposal(cutter, [linear], None, best, configs)
    for method, alike in presplit.items():
        for group in _siblings(cutter, alike):
            widest = max((Sizes(*linear.sizes(graph)) for linear in group), key=lambda sizes: sizes.n)
            yield from _proposal(cutter, group, None, method, methods.configs(method, widest, gpu))


def _supported(graph: Graph, linear: Linear) -> bool:
    batch, m, n, k = linear.sizes(graph)
    tensors = [graph.tensor(i) for i in (linear.node, *graph.nodes[linear.node].reads())]
    fits = min(batch, m, n, k) > 0 and max(batch * max(m, n), k) < _MOST_ROWS
    return fits and all(x.dtype == "float32" for x in tensors)


def _minor_sizes(graph: Graph, linears: Sequence[Linear]) -> set[tuple[int, ...]]:
    counts = Counter(linear.sizes(graph) for linear in linears)
    flops = {sizes: 2 * math.prod(sizes) * count for sizes, count in counts.items()}
    convolutions = filter(None, (as_convolution(graph, number) for number in range(len(graph.nodes))))
    total = sum(flops.values()) + sum(conv.flops(graph) for conv in convolutions)
    return {sizes for sizes, own in flops.items() if own < _MINOR_SHARE * total}


def _siblings(cutter: Cutter, linears: Sequence[Linear]) -> list[list[Linear]]:
    """Products of one data operand with different weights, which can share its split."""
    graph = cutter.graph
    groups: dict[tuple[int, tuple[int, ...]], list[Linear]] = defaultdict(list)
    for linear in linears:
        if cutter.weight_only.issuperset(i for i in (linear.right, linear.bias) if i is not None):
            groups[reshapes(graph, linear.left)[-1], graph.tensor(linear.left).shape].append(linear)
    return [group for group in groups.values() if len(group) > 1]


def _proposal(
    cutter: Cutter, linears: Sequence[Linear], tail: Tail | None, method: Method, configs: list[Config]
) -> list[Proposal]:
    nodes = [linear.node for linear in linears] + list(tail.nodes if tail else ())
    nodes += [i for x in linears for operand in (x.left, x.right) for i in copy_chain(cutter, operand, x.node)]
    if len(linears) > 1:  # the region must show that their operands are one
        nodes += [i for linear in linears for i in reshapes(cutter.graph, linear.left)[:-1]]
    if (site := cutter.cut(nodes)) is None:
        return []
    region = extract(cutter.graph, site)
    numbers = {old: new for new, old in enumerate((*site.inputs, *site.nodes))}
    inside = [product for linear in linears if (product := as_linear(region, numbers[linear.node]))]
    if tail:
        tail = structs.replace(tail, value=numbers[tail.value], last=numbers.get(tail.last, -1))
    text, summary = write(region, inside, tail, method, configs)
    return [Proposal("split_matmul", site, text, summary, uses_triton=True)]
