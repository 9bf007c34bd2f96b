"""An ATen graph with symbolic sizes, read at any sizes of its named dimensions.

Everything else in kopt sees graphs of fixed sizes, whose node numbers are the same across the range.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kopt._torch.serving import symbolic_shapes
from kopt._torch.serving.ops import tree_map_only
from kopt._torch.serving.symbolic_shapes import evaluator, state_bound, symbol_of
from kopt.bundle.schema import Bound, TensorType
from kopt.bundle.sizes import SIZE_PREFIX, Sizes, evaluate
from kopt.errors import ReplacementError
from kopt.graph.convert import allocate, from_module, is_size, tensor_type
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph, Tensor
from kopt.graph.replacement import LoadedReplacement

# From the open sizes to the types of the inputs and outputs, and the size of every named dimension.
Types = Callable[[Mapping[str, Any]], tuple[Sequence[Tensor], Sequence[Tensor], Mapping[str, Any]]]

_PRIMES = (3, 5, 7, 11)


class Symbolic:
    """`given` holds the types of those inputs, by position, that are the call's arguments; `sizes` are that call's.

    `numbers` holds the inputs that are whole numbers among the arguments, each with its expression. `known` has those,
    and the arguments' sizes.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Collection[int],
        given: Mapping[int, TensorType],
        numbers: Sequence[tuple[Any, str]],
        bounds: Sequence[Bound],
        sizes: Sizes,
    ) -> None:
        self.module, self._weights, self._bounds, self._sizes = module, weights, bounds, sizes
        inputs = module.graph.find_nodes(op="placeholder")
        self._meanings: dict[Any, int | str] = {symbol_of(size): meaning for size, meaning in numbers}
        self._meanings.pop(None, None)
        self.known: list[tuple[Any, int | str]] = list(numbers)
        for position, wanted in given.items():
            fake = inputs[position].meta["val"]
            self.known += zip(fake.shape, wanted.shape, strict=True)
            for size, meaning in zip((*fake.stride(), *fake.shape), (*wanted.stride, *wanted.shape), strict=True):
                if (symbol := symbol_of(size)) is not None:
                    self._meanings[symbol] = meaning
        held = {self._meanings.get(symbol_of(node.meta.get("val"))): node for node in inputs}
        # A dimension is absent where torch has fixed it for this graph, or the graph never reads its tensors.
        self.dimensions = {bound.name: held[bound.name] for bound in bounds if bound.name in held and bound.max > 2}
        self.graph, self.origins = self._read(sizes)
        primes = list(zip(bounds, _PRIMES, strict=False))
        try:
            self._at_primes = self.at({bound.name: prime for bound, prime in primes})
        except ZeroDivisionError:  # the model cuts a size into parts, and there are none
            self._at_primes = self.at({bound.name: prime * bound.max for bound, prime in primes})
        self._traces: dict[object, fx.GraphModule] = {}

    @property
    def fingerprint(self) -> str:
        """The same at whichever sizes the graph was traced."""
        graphs = self.at({bound.name: bound.max for bound in self._bounds}), self._at_primes
        return hashlib.sha256("".join(map(fingerprint, graphs)).encode()).hexdigest()[:32]

    def at(self, sizes: Sizes) -> Graph:
        return self._read(sizes)[0]

    def fixed(self, sizes: Sizes) -> tuple[fx.GraphModule, list[fx.Node]]:
        """A module with these sizes written in, and its node for each number."""
        module, made = _written_in(self.module, self._evaluator(sizes))
        return module, [made[node] for node in self.origins]

    def state_bounds(self) -> None:
        """Tells the trace in progress, so that Inductor can choose 32-bit indices with no guard of its own."""
        for bound in self._bounds:
            if bound.name in self.dimensions:
                state_bound(self.dimensions[bound.name].meta["val"], bound.max)

    def trace(
        self,
        replacement: LoadedReplacement,
        inputs: Sequence[int],
        prepared: Sequence[Tensor],
        outputs: Sequence[int],
        weights: tuple[Tensor, ...] | None,
        written: tuple[int, ...],
    ) -> fx.GraphModule:
        """`run` for every size in the bounds. The graph's inputs are `dimensions`, `inputs` and `prepared`."""

        def types(open_sizes: Mapping[str, Any]) -> tuple[list[Tensor], list[Tensor], Mapping[str, Any]]:
            value = self._evaluator(sizes := self._sizes | dict(open_sizes))
            ins, outs = ([tensor_type(self.origins[i].meta["val"], value) for i in x] for x in (inputs, outputs))
            return [*filter(None, ins), *prepared], [*filter(None, outs)], sizes

        ranges = {
            b.name: (self._sizes[b.name], max(b.min, 2), b.max) for b in self._bounds if b.name in self.dimensions
        }
        ends = (graph.tensor(i) for graph in (self.graph, self._at_primes) for i in (*inputs, *outputs))
        key = (replacement, weights, written, *prepared, *ends)
        if key not in self._traces:
            self._traces[key] = trace_open(replacement, ranges, types, weights, written)
        return self._traces[key]

    def size_factors(self) -> tuple[tuple[int, ...], int]:
        """The positions of `dimensions` among the graph's inputs, and the product of the other dimensions."""
        fixed = math.prod(size for name, size in self._sizes.items() if name not in self.dimensions)
        return tuple(map(self.origins.index, self.dimensions.values())), fixed

    def _read(self, sizes: Sizes) -> tuple[Graph, list[fx.Node]]:
        return from_module(self.module, self._weights, self._evaluator(sizes))

    def _evaluator(self, sizes: Mapping[str, Any]) -> Any:
        return evaluator({symbol: evaluate(meaning, sizes) for symbol, meaning in self._meanings.items()})


def at_sizes_of(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The module as if it had been traced for these inputs alone, with its nodes' types. It takes the same inputs."""
    given = zip((node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")), inputs, strict=True)
    value = evaluator({symbol_of(size): real for size, real in given if symbol_of(size) is not None})

    def sized(x: torch.Tensor) -> torch.Tensor:
        shape, stride, (offset,) = (list(map(value, some)) for some in (x.shape, x.stride(), [x.storage_offset()]))
        return torch.empty(0, dtype=x.dtype, device="meta").as_strided(shape, stride, offset)

    fixed, made = _written_in(module, value)
    for old, new in made.items():
        new.meta["val"] = tree_map_only(torch.Tensor, sized, old.meta.get("val"))
    return fixed


def _written_in(module: fx.GraphModule, value: Callable[[Any], Any]) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """A copy with each size's value in its place, and the copy's node for each of the module's."""
    graph = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder" or not is_size(node):
            made[node] = graph.node_copy(node, lambda x: value(x.meta["val"]) if is_size(x) else made[x])
            made[node].meta = {}
    return fx.GraphModule(module, graph), made


def trace_open(
    replacement: LoadedReplacement,
    ranges: Mapping[str, tuple[int, int, int]],
    types: Types,
    weights: tuple[Tensor, ...] | None = None,
    written: Sequence[int] = (),
) -> fx.GraphModule:
    """`LoadedReplacement.trace` for named dimensions, each (example, least, most), which are the first inputs."""
    prepare = None if weights is None else replacement.traced_prepare(weights)

    def at(sizes: Sequence[Any]) -> Any:
        return types(dict(zip(ranges, sizes, strict=False)))

    def run(*args: Any) -> Sequence[Any]:
        _, outputs, sizes = at(args)
        keywords = {SIZE_PREFIX + name: size for name, size in sizes.items()}
        return replacement.record(args[len(ranges) :], outputs, prepare, written, keywords)

    module, assumed = symbolic_shapes.trace_open(run, ranges, lambda *sizes: list(map(allocate, at(sizes)[0])))
    if assumed:
        raise ReplacementError(
            f"`run` holds only where {' and '.join(assumed[:3])}, and must serve every size in the bounds. Do not "
            "branch on a size that varies, pass it as a constexpr, or use len() or next_power_of_2 on it."
        )
    return module
