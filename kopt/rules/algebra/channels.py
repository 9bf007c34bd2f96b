"""Scales and offsets that differ only by output channel, and so can be folded into a weight and a bias."""

from typing import Literal

from msgspec import Struct

from kopt.graph.ir import Arg, Ref
from kopt.graph.printing import variable
from kopt.rules.algebra.affine import steps_of
from kopt.rules.matching import RuleGraph
from kopt.rules.pointwise import BATCH_NORM
from kopt.rules.shapes import varies_only_along


class ChannelOp(Struct, frozen=True):
    """Adds or multiplies by `text`, which is a number or a float64 vector."""

    op: Literal["+", "*"]
    text: str

    def statement(self, weight: str, bias: str) -> str:
        if self.op == "+":
            return f"{bias} = {bias} + {self.text}"
        return f"{weight}, {bias} = channel_scaled({weight}, {bias}, {self.text})"


def vector(graph: RuleGraph, number: int) -> str:
    return f"channel_vector({variable(graph.graph, number)})"


def channelwise(graph: RuleGraph, user: int, value: int, dim: int | None) -> tuple[int, list[ChannelOp]] | None:
    """The node that holds `user`'s result, and what it does to `value`. The channels are that one's dimension `dim`."""
    node = graph.nodes[user]
    if node.kind == "fixed" or any(i != value and i not in graph.weight_only for i in node.reads()):
        return None
    if node.op == BATCH_NORM or (node.op == "aten.native_batch_norm.default" and node.args[5] is False):
        return _norm(graph, user, value, dim)
    steps = steps_of(graph, user, value) if node.tensor else None
    if steps is None:
        return None
    terms = []
    for step in steps:
        text = repr(step.number)
        if step.node is not None:
            by_channel = varies_only_along(graph.tensor(step.node), len(graph.tensor(value).shape), dim)
            if step.node == value or not by_channel:
                return None
            text = vector(graph, step.node) if step.number == 1 else f"{text} * {vector(graph, step.node)}"
        terms.append(ChannelOp("*", f"1 / {text}") if step.op == "/" else ChannelOp(step.op, text))
    return user, terms


def _norm(graph: RuleGraph, user: int, value: int, dim: int | None) -> tuple[int, list[ChannelOp]] | None:
    x, gain, shift, mean, variance, *_, eps = graph.nodes[user].args
    used = [i for i in graph.users[user] if graph.is_used(i)]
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
    return used[0], [
        ChannelOp(op, form.format(vector(graph, arg.node))) for op, form, arg in parts if isinstance(arg, Ref)
    ]
