"""A memory-bound op with the pointwise chains on either side of it, and the draft that launches its kernel."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from kopt.graph.open_sizes import varies
from kopt.rules import chains, emitter
from kopt.rules.draft import Call, Hook, Statement
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Value
from kopt.rules.pointwise import FLOATS
from kopt.rules.reductions.axes import steps
from kopt.rules.shapes import any_first

# Smaller tensors stay in L2, where a second pass or a repeated load costs little.
LEAST_ELEMENTS = 2**23


def _is_large(graph: RuleGraph, number: int) -> bool:
    tensor = graph.tensor(number)
    return number not in graph.weight_only and tensor.dtype in FLOATS and tensor.numel >= LEAST_ELEMENTS


# Float data that is large enough to be worth a kernel.
OPERAND = Value("operand", _is_large)


class Fused(Struct, frozen=True):
    """By number in `region`: the kernel reads `x`, its prologue makes `operand`, and its epilogue takes `value`."""

    region: Region
    x: int
    operand: int
    value: int

    def steps(self, axes: Sequence[int]) -> tuple[int, ...] | None:
        """The strides of `x` along these axes. The kernels take them as constants, and every size but the first."""
        found = steps(self.region.tensor(self.x), axes)
        return None if varies(found, axes[1:]) else found

    def prologue(self, axes: Sequence[int]) -> Hook:
        return emitter.emit(self.region, "prologue", [self.x], self.operand, axes)

    def epilogue(self, axes: Sequence[int], with_input: bool = False) -> Hook:
        values = [self.x, self.value] if with_input else [self.value]
        return emitter.emit(self.region, "epilogue", values, self.region.outputs[0], axes)

    def view(self, axes: Sequence[int]) -> str:
        """The statement that makes the kernel's `x`."""
        return f"x = {self.region.variable(self.x)}.view{any_first(axes)}"

    def launch(self, call: Call, axes: Sequence[int], result_axes: Sequence[int]) -> list[Statement]:
        """`run`, where `call` fills `out` from `x`. `out` has the result's own layout, if the axes can express it."""
        result = self.region.tensor(self.region.outputs[0])
        found = steps(result, result_axes)
        if found is None or varies(found):
            found = tuple(math.prod(result_axes[i + 1 :]) for i in range(len(result_axes)))
        strides = tuple(step or int(result.numel) for step in found)
        sizes = ", ".join(["x.shape[0]", *map(str, result_axes[1:])])
        return [
            self.view(axes),
            f"out = x.new_empty_strided(({sizes}), {strides}, dtype=torch.{result.dtype})",
            call,
            f"return out.reshape{any_first(result.shape)}",
        ]


def first_result(graph: RuleGraph, number: int) -> int | None:
    """The node itself or, if it has several results, its first, provided that no other is used."""
    if graph.nodes[number].tensor is not None:
        return number
    item = graph.only_user(number)
    return item if item is not None and graph.nodes[item].args[1] == 0 else None


def upstream(graph: RuleGraph, operand: int, user: int) -> tuple[int, list[int]]:
    """What the kernel should read, and the chain from there to its operand.

    A chain that follows a computed tensor is left to that op's epilogue: two regions cannot share it.
    """
    chain = chains.before(graph, operand, user)
    reads = (read for i in chain for read in graph.nodes[i].reads() if read not in chain)
    for read in (read for read in reads if read not in graph.weight_only):
        tensor = graph.tensor(read)
        if tensor.numel == graph.tensor(operand).numel and tensor.dtype in FLOATS:
            if graph.nodes[graph.base(read)].kind != "compute":
                return read, chain
            break
    return operand, []


def cut(graph: RuleGraph, nodes: Iterable[int], x: int, operand: int, value: int, results: int = 1) -> Fused | None:
    region = graph.region(nodes)
    if region is None or len(region.outputs) != results:
        return None
    return Fused(region, region.inner(x), region.inner(operand), region.inner(value))


def fuse(graph: RuleGraph, core: Sequence[int], operand: int) -> Fused | None:
    """`core` runs from the node that reads `operand` to the one whose value the kernel gives."""
    x, before = upstream(graph, operand, core[0])
    return cut(graph, [*before, *core, *chains.after(graph, core[-1:])], x, operand, core[-1])
