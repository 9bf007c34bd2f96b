"""The graph as a rule sees it, and the regions that a rule cuts from it."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.bundle.sizes import SIZE_PREFIX
from kopt.graph import printing
from kopt.graph.ir import Arg, Graph
from kopt.graph.open_sizes import node_varies
from kopt.graph.regions import Cutter, Site, extract
from kopt.rules.hardware import gpu_of


class RuleGraph(Cutter):
    """A graph, with what it is built for. `sizes` are the example's if the graph serves a range, and else empty.

    `left_out` names the rules that the user does not want tried, not even for a part of another rule's draft.
    """

    def __init__(
        self,
        graph: Graph,
        environment: Environment,
        sizes: Mapping[str, int] = {},
        left_out: Collection[str] = (),
        shared: Collection[int] | None = None,
    ) -> None:
        super().__init__(graph, shared)
        self.left_out = left_out
        self.nodes, self.inputs, self.outputs = graph.nodes, graph.inputs, graph.outputs
        self.tensor, self.base = graph.tensor, graph.base
        self.environment, self.gpu, self.sizes = environment, gpu_of(environment), sizes
        # `prepare` is given no shared table and no size, so what depends on one counts as data.
        for i in sorted(self.weight_only):
            unknown = i in self.shared or (sizes and node_varies(self.nodes[i]))
            if unknown or not self.weight_only.issuperset(self.nodes[i].reads()):
                self.weight_only.remove(i)

    def derived(self, graph: Graph) -> "RuleGraph":
        """Another form of a region, built for the same."""
        return RuleGraph(graph, self.environment, self.sizes, self.left_out, ())

    @functools.cached_property
    def keeping_tables(self) -> "RuleGraph":
        """The same graph, for a rule that gains by keeping a shared table in `prepare`, where that is possible.

        Its regions hold the table's making. So the fingerprint covers it, and no input has to be taken on trust.
        """
        kept = self.shared & self.derived(self.graph).computed_once if self.shared else set()
        return RuleGraph(self.graph, self.environment, self.sizes, self.left_out, self.shared - kept) if kept else self

    def allows(self, rule: Callable[..., object]) -> bool:
        """Whether a rule may hand this other rule a part."""
        return rule.__name__ not in self.left_out

    @functools.cached_property
    def computed_once(self) -> set[int]:
        """What `prepare` can keep. That depends on no data and, unless the model is frozen, on no weight."""
        if self.environment.frozen:
            return self.weight_only
        found: set[int] = set()
        for i in sorted(self.weight_only):
            if not self.nodes[i].is_input and found.issuperset(self.nodes[i].reads()):
                found.add(i)
        return found

    def of_data(self) -> list[int]:
        """The nodes that depend on data, in order."""
        return [i for i in range(len(self.nodes)) if i not in self.weight_only]

    def are_weights(self, *numbers: int | None) -> bool:
        """Whether all depend on weights alone. None stands for an absent operand, such as a bias."""
        return all(i is None or i in self.weight_only for i in numbers)

    def operand(self, number: int) -> int:
        """The first node that this one reads."""
        return next(self.nodes[number].reads())

    def is_used(self, number: int) -> bool:
        return bool(self.users[number]) or number in self.outputs

    def only_user(self, number: int) -> int | None:
        """The node that reads this one, if nothing else needs its value."""
        users = self.users[number]
        return users[0] if len(users) == 1 and number not in self.outputs else None

    def region(
        self, nodes: Iterable[int], outputs: Sequence[int] | None = None, writing: bool = False
    ) -> "Region | None":
        """These nodes, with the weight-only nodes that feed them. None unless that is a region, with these outputs.

        If `writing`, the draft must write `region.written` in place, and return only `region.results`.
        """
        site = self.cut(nodes, writing)
        if site is None or (outputs is not None and site.outputs != tuple(outputs)):
            return None
        if (self.sizes or self.shared) and self.are_weights(*site.inputs):  # no tensor would tell a kernel its device
            return None
        return Region(extract(self.graph, site), site, self)


class Replay(Struct, frozen=True):
    """Statements that compute some nodes as the graph does, and the variables of the inputs that those need."""

    lines: tuple[str, ...]
    inputs: frozenset[str]


class Region(RuleGraph):
    """A graph of its own, at `site` in a larger one. Drafts use its node numbers, so equal layers get equal source."""

    def __init__(self, graph: Graph, site: Site, outer: RuleGraph) -> None:
        super().__init__(graph, outer.environment, outer.sizes, outer.left_out, ())
        self.site, self.results, self.written = site, graph.results, graph.written
        self.size_keywords = {SIZE_PREFIX + name: size for name, size in self.sizes.items()}
        self._numbers = site.numbering()

    def inner(self, number: int) -> int:
        """The number here of a node of the larger graph."""
        return self._numbers[number]

    def variable(self, number: int) -> str:
        return printing.variable(self.graph, number)

    def variables(self, numbers: Iterable[int]) -> str:
        return ", ".join(map(self.variable, numbers))

    def literal(self, arg: Arg) -> str:
        return printing.literal(self.graph, arg)

    def statement(self, number: int) -> str:
        return printing.statement(self.graph, number)

    def call(self, number: int, write: Callable[[Arg], str]) -> str:
        """A node's op, with its arguments written in another way."""
        node = self.nodes[number]
        args = [*map(write, node.args), *(f"{name}={write(value)}" for name, value in node.kwargs.items())]
        return f"{args[0]}[{args[1]}]" if node.op == "getitem" else f"torch.ops.{node.op}({', '.join(args)})"

    def op_names(self, numbers: Iterable[int]) -> tuple[str, ...]:
        return printing.op_names(self.graph, numbers)

    def replay(self, wanted: Iterable[int | None]) -> Replay:
        """Gives these nodes their variables, in `prepare` or in `run`. None stands for an absent operand."""
        needed = {i for i in wanted if i is not None}
        for i in reversed(range(len(self.nodes))):
            if i in needed:
                needed.update(self.nodes[i].reads())
        return self.computing(needed)

    def computing(self, numbers: set[int]) -> Replay:
        """The same for just these nodes, where what else they read has its variable already."""
        inputs = numbers.union(*(self.nodes[i].reads() for i in numbers)).intersection(self.inputs)
        return Replay(tuple(map(self.statement, sorted(numbers - inputs))), frozenset(map(self.variable, inputs)))
