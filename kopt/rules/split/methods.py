"""The three ways to split a product's operands, and which of them are worth a trial."""

from typing import Literal

from kopt.graph.open_sizes import varies
from kopt.rules.hardware import Gpu
from kopt.rules.linear import Linear
from kopt.rules.matching import RuleGraph
from kopt.rules.split import tilings
from kopt.rules.split.operands import before_copy, split_cost
from kopt.rules.split.tilings import Config, Shape

# Both operands beforehand, only the left one, or neither.
Method = Literal["halves", "stream", "direct"]

# Bytes and multiplications in a microsecond on an H100. They only rank the methods, and the last two are guesses.
_BYTES = 3e6
_RATES: dict[Method, float] = {"halves": 115e6, "stream": 65e6, "direct": 50e6}
_LAUNCH = 2.0
_CLOSE = 1.3
# With fewer bytes of operands, no method takes longer than its launches.
_LEAST_DIRECT = 2**18
# With a smaller weight, the longer steps of a product that streams it cost more than the pass that they save.
_LEAST_STREAMED = 2**23


def likeliest(graph: RuleGraph, linear: Linear) -> list[Method]:
    """The fastest by the roofline, and then the next if it is close."""
    times = _times(graph, linear)
    best, *others = sorted(times, key=times.__getitem__)
    margin = _CLOSE if best == "halves" else _CLOSE**2  # the only rate that is measured
    return [best, *(method for method in others[:1] if times[method] < margin * times[best])]


def configs(method: Method, sizes: Shape, gpu: Gpu) -> list[Config]:
    if method == "direct":
        return tilings.for_direct(sizes, gpu)
    return tilings.for_halves(sizes, gpu) if method == "halves" else tilings.for_stream(sizes, gpu)


def _times(graph: RuleGraph, linear: Linear) -> dict[Method, float]:
    sizes = Shape(*linear.sizes(graph))
    operands = [graph.tensor(before_copy(graph, i)) for i in (linear.left, linear.right)]
    left, right = (x.nbytes for x in operands)
    live = set() if graph.environment.frozen else graph.weight_only.intersection((linear.left, linear.right))
    if left + right < _LEAST_DIRECT and not live:
        return {"halves": 0}
    costs = split_cost(graph, linear.left, -1), split_cost(graph, linear.right, -2)
    passes = [count / _BYTES + launches * _LAUNCH for count, launches in costs]
    loop = {name: max(tilings.padded_products(sizes) / rate, (left + right) / _BYTES) for name, rate in _RATES.items()}
    store = graph.tensor(linear.node).nbytes / _BYTES
    # The kernel that splits both as it reads has their strides as constants.
    times: dict[Method, float] = {} if varies([x.stride[-2:] for x in operands]) else {"direct": loop["direct"] + store}
    times["halves"] = sum(passes) + (max(loop["halves"], store) if sizes.k <= 64 else loop["halves"] + store)
    if linear.right in live and right >= _LEAST_STREAMED and sizes.m > 32:
        times["stream"] = passes[0] + loop["stream"] + store
    return times
