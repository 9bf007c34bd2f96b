"""The replacement for an unrolled loop."""

from collections.abc import Sequence

from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Site, extract
from kopt.rules import source
from kopt.rules.recurrent import residence
from kopt.rules.recurrent.collecting import Collection
from kopt.rules.recurrent.loops import Operand, Step

_PACKED = ("matrices", "hi", "lo", "scales", "biases", "up")


class Writer:
    """Takes the graph's node numbers, and writes the region's. The products outside the kernel are in `dtype`."""

    def __init__(self, graph: Graph, site: Site, dtype: str) -> None:
        self._graph, self._site, self._dtype = graph, site, f"torch.{dtype}"
        self._region = extract(graph, site)
        self._numbers = {old: new for new, old in enumerate((*site.inputs, *site.nodes))}
        self._prepare: list[str] = []
        self._prepared: list[str] = []
        self._run: list[str] = []

    def module(self, summary: str, steps: Sequence[Step], results: Sequence[Collection], gpu: bool) -> str:
        self._recur(steps)
        values = {steps[-1].result: "last[0]"} | {x.result: self._collect(x, len(steps)) for x in results}
        outputs = (f"{values[i]}.to(torch.{self._graph.tensor(i).dtype}).contiguous()" for i in self._site.outputs)
        run = [*self._run, f"return {', '.join(outputs)}"]
        parts = source.entry_points(self._region, self._prepare, self._prepared, run, ["**tiling"])
        return source.module(f"{summary[0].upper()}{summary[1:]}.", [residence.configs(gpu), *parts], ["recurrence"])

    def _recur(self, steps: Sequence[Step]) -> None:
        """Sets `states` and `last`."""
        first, place = steps[0], steps[0].place
        weights = [self._matrix(first.x), self._matrix(first.state), *map(self._vector, first.biases)]
        self._prepared += _PACKED
        self._prepare += [
            *self._replay([first.x.weight, first.state.weight, *first.biases]),
            f'{", ".join(_PACKED)} = pack_layers([{", ".join(weights)}], "{first.cell}", 1, 1, False)',
            f"up = up.to({self._dtype})",
        ]
        self._run += [
            *self._replay([place.sequence, first.state.value]),
            f"x = {self._name(place.sequence)}.movedim({place.axis}, 0).narrow(0, {place.index}, {len(steps)})",
            f"x, h = x.to({self._dtype}), {self._name(first.state.value)}[None]",
            f'states, last, _ = recur(x, h, h, ({", ".join(_PACKED)}), "{first.cell}", 1, **tiling)',
        ]

    def _collect(self, collection: Collection, steps: int) -> str:
        """The variable that it sets."""
        piece, name, value = collection.first, self._name(collection.result), "states"
        if piece.weight is not None:
            head = {f"{name}_weight": f"{self._name(piece.weight)}.T"}
            head |= {f"{name}_bias": f"({' + '.join(map(self._vector, piece.biases))})"} if piece.biases else {}
            self._prepare += self._replay([piece.weight, *piece.biases])
            self._prepare += [f"{kept} = {made}.to({self._dtype}, copy=True)" for kept, made in head.items()]
            self._prepared += head
            value = f"torch.nn.functional.linear(states, {', '.join(head)})"
        apart, joined = (steps, *piece.shape), self._graph.tensor(collection.result).shape
        self._run.append(f"{name} = {value}.reshape({apart}).movedim(0, {collection.axis}).reshape({joined})")
        return name

    def _name(self, number: int) -> str:
        return variable(self._region, self._numbers[number])

    def _replay(self, wanted: Sequence[int]) -> list[str]:
        return source.replay(self._region, [self._numbers[i] for i in wanted])

    def _matrix(self, operand: Operand) -> str:
        """Its rows of the weight, turned as `nn.RNN` holds them."""
        end = operand.first + self._graph.tensor(operand.value).shape[1]
        return f"{self._name(operand.weight)}[{operand.first}:{end}].T"

    def _vector(self, bias: int) -> str:
        return f"{self._name(bias)}.flatten().float()"
