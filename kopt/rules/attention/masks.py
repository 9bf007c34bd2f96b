"""The last step on attention's scores, where that is a mask: the kernel applies it, and skips what it hides."""

import math
from typing import Literal

from msgspec import Struct

from kopt.graph.ir import Arg, Const, Graph, Ref
from kopt.graph.regions import Cutter
from kopt.rules.attention.operands import Operand, broadcast, factors_of
from kopt.rules.formulas import FLOATS
from kopt.rules.linear import only_user

_FLOAT32_MAX = 3.4028234663852886e38


class Mask(Struct, frozen=True):
    """A `bias` is added to the scores. The others are flags, and leave a score alone where they equal `keep`.

    Elsewhere `hide` makes it -inf, `add` adds `fill` to it, and `replace` makes it `fill`. Unlike `hide`, `add -inf`
    makes NaN of a score that is NaN or +inf.
    """

    operand: Operand
    kind: Literal["bias", "hide", "add -inf", "add", "replace"]
    fill: float = 0.0
    keep: bool = True


def as_mask(cutter: Cutter, number: int, fed: set[int]) -> tuple[Mask, int] | None:
    """The mask that this node applies, and the scores that it applies it to. `fed` holds what depends on those."""
    graph, node = cutter.graph, cutter.graph.nodes[number]
    refs = [arg.node if isinstance(arg, Ref) else None for arg in node.args]
    scores = [i for i in refs if i in fed]
    if node.kwargs or len(scores) != 1 or (own := scores[0]) is None:
        return None
    mask, batch = None, graph.tensor(number).shape[:-2]
    if node.name == "add" and (other := refs[1 - refs.index(own)]) is not None:
        mask = as_bias(cutter, other, number, batch)
    elif node.name == "masked_fill" and refs[0] == own and refs[1] is not None:
        mask = _flags(graph, refs[1], batch, "replace", _constant(graph, node.args[2]), keep=False)
    elif node.name == "where" and refs[0] is not None and refs[0] != own:
        keep = refs[1] == own
        mask = _flags(graph, refs[0], batch, "replace", _constant(graph, node.args[2 if keep else 1]), keep)
    return (mask, own) if mask else None


def as_bias(cutter: Cutter, number: int, user: int, batch: tuple[int, ...]) -> Mask | None:
    """An additive mask, read past what `scaled_dot_product_attention` does to it: flags to floats, padding, expand."""
    graph = cutter.graph
    passed: list[int] = []
    while only_user(cutter, number) == user:
        node, read = graph.nodes[number], next(graph.nodes[number].reads(), number)
        if node.name == "where" and len(node.args) == 3 and graph.tensor(number).dtype in FLOATS:
            values = [_constant(graph, arg) for arg in node.args[1:]]
            keep = values[0] == 0
            if 0 in values and (mask := _flags(graph, read, batch, "add", values[keep], keep, (*passed, number))):
                return mask
        if node.name == "expand":
            passed.append(number)
            user, number = number, read
        elif _undoes_padding(cutter, number):
            passed += [number, read]
            user, number = read, next(graph.nodes[read].reads())
        else:
            break
    operand = _operand(graph, number, batch, tuple(passed))
    return Mask(operand, "bias") if operand and graph.tensor(number).dtype in FLOATS else None


def _undoes_padding(cutter: Cutter, number: int) -> bool:
    graph, node = cutter.graph, cutter.graph.nodes[number]
    if node.name != "slice" or node.kwargs.keys() - {"dim", "start", "end"} or node.kwargs.get("start"):
        return False
    pad = graph.nodes[padded := next(node.reads())]
    if pad.name != "constant_pad_nd" or only_user(cutter, padded) != number or not isinstance(pad.args[1], tuple):
        return False
    return (
        len(pad.args[1]) == 2
        and pad.args[1][0] == 0
        and graph.tensor(next(pad.reads())).shape == graph.tensor(number).shape
    )


def _flags(
    graph: Graph,
    number: int,
    batch: tuple[int, ...],
    kind: Literal["add", "replace"],
    fill: float | None,
    keep: bool,
    passed: tuple[int, ...] = (),
) -> Mask | None:
    operand = _operand(graph, number, batch, passed)
    if operand is None or fill is None or graph.tensor(number).dtype != "bool":
        return None
    if fill == -math.inf:
        return Mask(operand, "hide" if kind == "replace" else "add -inf", keep=keep)
    return Mask(operand, kind, fill, keep) if -_FLOAT32_MAX <= fill <= -1 else None


def _operand(graph: Graph, number: int, batch: tuple[int, ...], passed: tuple[int, ...]) -> Operand | None:
    own = graph.tensor(number).shape[:-2]
    factors = broadcast(factors_of(own), own, batch)
    return Operand(number, factors, passed=passed) if factors is not None and graph.tensor(number).shape else None


def _constant(graph: Graph, arg: Arg) -> float | None:
    if isinstance(arg, Ref):
        node = graph.nodes[arg.node]
        if node.name not in ("scalar_tensor", "full") or graph.tensor(arg.node).shape:
            return None
        arg = node.args[-1] if graph.tensor(arg.node).dtype in FLOATS else None
    if isinstance(arg, Const) and arg.kind == "float":
        return float(arg.value)
    return float(arg) if isinstance(arg, int | float) else None
