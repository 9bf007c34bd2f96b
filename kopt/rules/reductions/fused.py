"""A memory-bound op with the pointwise chains on either side of it, and the source that launches its kernel."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, Site, extract
from kopt.rules import chains, emitter, source
from kopt.rules.formulas import FLOATS
from kopt.rules.linear import only_user
from kopt.rules.proposal import Proposal
from kopt.rules.reductions.layout import steps

# Smaller tensors stay in L2, where a second pass or a repeated load costs little.
LEAST_ELEMENTS = 2**23

Config = dict[str, int]


class Fused(Struct, frozen=True):
    """By number in `region`: the kernel reads `x`, its prologue makes `operand`, and its epilogue takes `value`."""

    site: Site
    region: Graph
    x: int
    operand: int
    value: int

    def number(self, in_graph: int) -> int:
        return (*self.site.inputs, *self.site.nodes).index(in_graph)

    def steps(self, axes: Sequence[int]) -> tuple[int, ...] | None:
        return steps(self.region.tensor(self.x), axes)

    def prologue(self, axes: Sequence[int]) -> source.Hook:
        return emitter.emit(self.region, "prologue", [self.x], self.operand, axes)

    def epilogue(self, axes: Sequence[int], with_input: bool = False) -> source.Hook:
        values = [self.x, self.value] if with_input else [self.value]
        return emitter.emit(self.region, "epilogue", values, self.region.outputs[0], axes)

    def view(self, axes: Sequence[int]) -> str:
        """The statement that makes the kernel's `x`."""
        return f"x = {variable(self.region, self.x)}.view{(-1, *axes[1:])}"

    def launch(self, call: str, axes: Sequence[int], result_axes: Sequence[int]) -> list[str]:
        """`run`, where `call` fills `out` from `x`. `out` has the result's own layout, if the axes can express it."""
        result = self.region.tensor(self.region.outputs[0])
        found = steps(result, result_axes) or [math.prod(result_axes[i + 1 :]) for i in range(len(result_axes))]
        strides = tuple(step or result.numel for step in found)
        sizes = ", ".join(["x.shape[0]", *map(str, result_axes[1:])])
        return [
            self.view(axes),
            f"out = x.new_empty_strided(({sizes}), {strides}, dtype=torch.{result.dtype})",
            call,
            f"return out.reshape{(-1, *result.shape[1:])}",
        ]

    def proposal(
        self, rule: str, summary: str, kernel: str, hooks: Sequence[source.Hook], run: list[str], tilings: list[Config]
    ) -> Proposal:
        entry_points = source.entry_points(self.region, [], [], run, ["**tiling"], hooks)
        text = source.module(f"{summary}.", [source.configs(tilings), *entry_points], [kernel], hooks)
        return Proposal(rule, self.site, text, summary, uses_triton=True)


def large_operand(cutter: Cutter, number: int) -> int | None:
    """The node's first operand, if that is float data and large enough to be worth a kernel."""
    graph = cutter.graph
    operand = next(graph.nodes[number].reads())
    tensor = graph.nodes[operand].tensor
    if graph.nodes[number].kind == "fixed" or operand in cutter.weight_only or tensor is None:
        return None
    return operand if tensor.dtype in FLOATS and tensor.numel >= LEAST_ELEMENTS else None


def first_result(cutter: Cutter, number: int) -> int | None:
    """The node itself or, if it has several results, its first, provided that no other is used."""
    if cutter.graph.nodes[number].tensor is not None:
        return number
    item = only_user(cutter, number)
    return item if item is not None and cutter.graph.nodes[item].args[1] == 0 else None


def upstream(cutter: Cutter, operand: int, user: int, greedy: bool = False) -> tuple[int, list[int]]:
    """What the kernel should read, and the chain from there to its operand.

    Unless `greedy`, a chain that follows a computed tensor is left to that op's epilogue: two regions cannot share it.
    """
    graph, chain = cutter.graph, chains.before(cutter, operand, user)
    reads = (read for i in chain for read in graph.nodes[i].reads() if read not in chain)
    for read in (read for read in reads if read not in cutter.weight_only):
        tensor = graph.tensor(read)
        if tensor.numel == graph.tensor(operand).numel and tensor.dtype in FLOATS:
            if greedy or graph.nodes[graph.base(read)].kind != "compute":
                return read, chain
            break
    return operand, []


def cut(cutter: Cutter, nodes: Iterable[int], x: int, operand: int, value: int, results: int = 1) -> Fused | None:
    site = cutter.cut(nodes)
    if site is None or len(site.outputs) != results:
        return None
    order = (*site.inputs, *site.nodes)
    return Fused(site, extract(cutter.graph, site), order.index(x), order.index(operand), order.index(value))


def fuse(cutter: Cutter, core: Sequence[int], operand: int) -> Fused | None:
    """`core` runs from the node that reads `operand` to the one whose value the kernel gives."""
    x, before = upstream(cutter, operand, core[0])
    return cut(cutter, [*before, *core, *chains.after(cutter, core[-1:])], x, operand, core[-1])
