"""float32 mm, addmm, bmm and baddbmm on 16-bit tensor cores, at float32's accuracy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.regions import Cutter, extract
from kopt.rules.convolution import as_convolution
from kopt.rules.hardware import architecture
from kopt.rules.linear import Linear, as_linear, reshapes
from kopt.rules.proposal import Proposal
from kopt.rules.split import tails, tilings
from kopt.rules.split.operands import before_copy, copy_chain, split_bytes
from kopt.rules.split.tails import Tail
from kopt.rules.split.tilings import Config, Sizes
from kopt.rules.split.writing import write

# Row numbers and steps of K are 32-bit in the kernels and in TMA. Offsets are 64-bit.
_MOST_ROWS = 2**31 - 2**16
# Bytes and multiplications in a microsecond on an H100. They only rank the two methods; the direct one's is a guess.
_BYTES, _HALVES, _DIRECT = 3e6, 115e6, 50e6
_LAUNCH = 2.0
_CLOSE = 1.3
# With fewer bytes of operands, either method takes no longer than its launches.
_LEAST_DIRECT = 2**18
# Products with a smaller share of a graph's arithmetic get one candidate.
_MINOR_SHARE = 0.1


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    arch = architecture(environment)
    if environment.precision["matmul"] != "ieee" or arch < 80:
        return
    graph = cutter.graph
    found = (as_linear(graph, number) for number in range(len(graph.nodes)) if number not in cutter.weight_only)
    linears = [linear for linear in found if linear and _supported(graph, linear)]
    ratios = {linear.node: _direct_over_halves(cutter, linear) for linear in linears}
    halved = {number for number, ratio in ratios.items() if ratio > 1}
    minor = _minor_sizes(graph, linears)
    for linear in linears:
        sizes, ratio = Sizes(*linear.sizes(graph)), ratios[linear.node]
        best, other = tilings.for_halves(sizes, arch), tilings.for_direct(sizes)
        best, other = (best, other) if linear.node in halved else (other, best)
        tail = tails.follow(cutter, linear.node, halved.__contains__)
        # Inductor fuses what follows into the sum of K's parts.
        fused = bool(tail.nodes) and not any("PARTS" in config for config in best)
        yield from _proposal(cutter, [linear], tail if fused else None, best)
        if linear.sizes(graph) in minor:
            continue
        # A bare product stands in if the tail is slow, fails a gate, or goes to another region.
        if 1 / _CLOSE**2 < ratio < _CLOSE:
            yield from _proposal(cutter, [linear], None, other)
        elif fused:
            yield from _proposal(cutter, [linear], None, best)
    for group in _siblings(cutter, [linear for linear in linears if linear.node in halved]):
        widest = max((Sizes(*linear.sizes(graph)) for linear in group), key=lambda sizes: sizes.n)
        yield from _proposal(cutter, group, None, tilings.for_halves(widest, arch))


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


def _direct_over_halves(cutter: Cutter, linear: Linear) -> float:
    """The time of splitting in the product's kernel, over that of splitting beforehand, from the roofline."""
    graph = cutter.graph
    sizes = Sizes(*linear.sizes(graph))
    reads = sum(graph.tensor(before_copy(graph, i)).nbytes for i in (linear.left, linear.right))
    if reads < _LEAST_DIRECT:
        return float("inf")
    passes = [split_bytes(cutter, linear.left, -1), split_bytes(cutter, linear.right, -2)]
    store = graph.tensor(linear.node).nbytes / _BYTES
    direct = max(tilings.padded_products(sizes) / _DIRECT, reads / _BYTES) + store
    halves = max(tilings.padded_products(sizes) / _HALVES, reads / _BYTES)
    halves = max(halves, store) if sizes.k <= 64 else halves + store
    return direct / (halves + sum(count / _BYTES + _LAUNCH for count in passes if count))


def _siblings(cutter: Cutter, linears: Sequence[Linear]) -> list[list[Linear]]:
    """Products of one data operand with different weights, which can share its split."""
    graph = cutter.graph
    groups: dict[tuple[int, tuple[int, ...]], list[Linear]] = defaultdict(list)
    for linear in linears:
        if cutter.weight_only.issuperset(i for i in (linear.right, linear.bias) if i is not None):
            groups[reshapes(graph, linear.left)[-1], graph.tensor(linear.left).shape].append(linear)
    return [group for group in groups.values() if len(group) > 1]


def _proposal(cutter: Cutter, linears: Sequence[Linear], tail: Tail | None, configs: list[Config]) -> list[Proposal]:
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
    text, summary = write(region, inside, tail, configs)
    return [Proposal("split_matmul", site, text, summary, uses_triton=True)]
