"""Scales and offsets that differ only by output channel, and so can be folded into a weight and a bias."""

from typing import Literal

from msgspec import Struct

from kopt.graph.ir import Arg, Graph, Ref
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter
from kopt.rules.algebra.affine import steps_of
from kopt.rules.formulas import BATCH_NORM


class Term(Struct, frozen=True):
    """Adds or multiplies by `text`, which is a number or a float64 vector."""

    op: Literal["+", "*"]
    text: str

    def statement(self, weight: str, bias: str) -> str:
        if self.op == "+":
            return f"{bias} = {bias} + {self.text}"
        return f"{weight}, {bias} = channel_scaled({weight}, {bias}, {self.text})"


def vector(graph: Graph, number: int) -> str:
    return f"channel_vector({variable(graph, number)})"


def varies_only_along(graph: Graph, operand: int, rank: int, dim: int | None) -> bool:
    """For an operand that broadcasts against `rank` dimensions."""
    shape = graph.tensor(operand).shape
    return all(size == 1 or i == dim for i, size in enumerate(shape, rank - len(shape)))


def channelwise(cutter: Cutter, user: int, value: int, dim: int | None) -> tuple[int, list[Term]] | None:
    """The node that holds `user`'s result, and what it does to `value`. The channels are that one's dimension `dim`."""
    graph = cutter.graph
    node = graph.nodes[user]
    if node.kind == "fixed" or any(i != value and i not in cutter.weight_only for i in node.reads()):
        return None
    if node.op == BATCH_NORM or (node.op == "aten.native_batch_norm.default" and node.args[5] is False):
        return _norm(cutter, user, value, dim)
    steps = steps_of(graph, user, value) if node.tensor else None
    if steps is None:
        return None
    terms = []
    for step in steps:
        text = repr(step.number)
        if step.node is not None:
            if step.node == value or not varies_only_along(graph, step.node, len(graph.tensor(value).shape), dim):
                return None
            text = vector(graph, step.node) if step.number == 1 else f"{text} * {vector(graph, step.node)}"
        terms.append(Term("*", f"1 / {text}") if step.op == "/" else Term(step.op, text))
    return user, terms


def _norm(cutter: Cutter, user: int, value: int, dim: int | None) -> tuple[int, list[Term]] | None:
    graph = cutter.graph
    x, gain, shift, mean, variance, *_, eps = graph.nodes[user].args
    used = [i for i in cutter.users[user] if cutter.users[i] or i in graph.outputs]
    if x != Ref(value) or (dim != 1 and graph.tensor(value).shape[1] > 1) or not isinstance(eps, int | float):
        return None
    if [graph.nodes[i].args[1:] for i in used] != [(0,)]:
        return None
    parts: list[tuple[Literal["+", "*"], str, Arg]] = [
        ("+", "-{}", mean),
        ("*", f"({{}} + {eps!r}).rsqrt()", variance),
        ("*", "{}", gain),
        ("+", "{}", shift),
    ]
    return used[0], [Term(op, form.format(vector(graph, arg.node))) for op, form, arg in parts if isinstance(arg, Ref)]
