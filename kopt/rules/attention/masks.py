"""The last step on attention's scores, where that is a mask: the kernel applies it, and skips what it hides."""

import math
from typing import Literal

from msgspec import Struct, structs

from kopt.graph.ir import Arg, Const, Ref
from kopt.graph.open_sizes import varies
from kopt.rules.attention.operands import Operand, broadcast, factors_of
from kopt.rules.attention.tilings import FEW_QUERIES
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Argument, Either, Op, Value
from kopt.rules.pointwise import FLOATS, is_cast

_FLOAT16_MAX, _FLOAT32_MAX = 65504.0, 3.4028234663852886e38

_SCORES, _FILL = Value("scores"), Argument("fill")
_ADDED = Op("add", _SCORES, Value("bias"), keywords={}, commutative=True)
_REPLACED = Either(
    Op("masked_fill", _SCORES, Value("flags"), _FILL),
    Op("where", Value("flags"), _SCORES, _FILL, name="keeps"),
    Op("where", Value("flags"), _FILL, _SCORES),
)
_FLAGS_AS_FLOATS = Op("where", Value("flags"), Argument("if_set"), Argument("if_clear"))
_FLAGGED_BIAS = Either(
    Op("where", Value("flags"), Value("bias"), _FILL, name="keeps"),
    Op("where", Value("flags"), _FILL, Value("bias")),
    Op("masked_fill", Value("bias"), Value("flags"), _FILL),
)
_NEGATED = Op(("logical_not", "bitwise_not"), Value("flags", lambda graph, x: graph.tensor(x).dtype == "bool"))
_PADDED_AND_CUT = Op("slice", Op("constant_pad_nd", Value("mask"), Argument("padding"), private=True))


class Mask(Struct, frozen=True):
    """A `bias` is added to the scores. The others are flags, and leave a score alone where they equal `keep`.

    Elsewhere `hide` makes it -inf, `add` adds `fill` to it, and `replace` makes it `fill`. Unlike `hide`, `add -inf`
    makes NaN of a score that is NaN or +inf. A further `bias`, as of relative positions, is added to every score
    under a mask that is a bias itself, and otherwise to those that the flags leave alone.
    """

    operand: Operand
    kind: Literal["bias", "hide", "add -inf", "add", "replace"]
    fill: float = 0.0
    keep: bool = True
    bias: Operand | None = None


def as_mask(graph: RuleGraph, number: int, fed: set[int]) -> tuple[Mask, int] | None:
    """The mask that this node applies, and the scores that it applies it to. `fed` holds what depends on those."""
    scores, batch = [i for i in graph.nodes[number].reads() if i in fed], graph.tensor(number).shape[:-2]
    if len(scores) != 1:
        return None
    mask = None
    if match := _ADDED.at(graph, number, scores=scores[0]):
        mask = as_bias(graph, match["bias"], number, batch)
    elif match := _REPLACED.at(graph, number, scores=scores[0]):
        keep = match["keeps"] is not None
        mask = _flags(graph, match["flags"], number, batch, "replace", _constant(graph, match["fill"]), keep)
    return (mask, scores[0]) if mask else None


def as_bias(graph: RuleGraph, number: int, user: int, batch: tuple[int, ...]) -> Mask | None:
    """An additive mask, read past what `scaled_dot_product_attention` does to it: flags to floats, padding, expand."""
    passed: list[int] = []
    while graph.only_user(number) == user:
        if mask := _as_flags(graph, number, batch, tuple(passed)):
            return mask
        if graph.nodes[number].name in ("expand", "clone"):
            passed.append(number)
            user, number = number, graph.operand(number)
        elif _undoes_padding(graph, number):
            passed += [number, user := graph.operand(number)]
            number = graph.operand(user)
        else:
            break
    operand = _operand(graph, number, batch, tuple(passed))
    return Mask(operand, "bias") if operand and graph.tensor(number).dtype in FLOATS else None


def _as_flags(graph: RuleGraph, number: int, batch: tuple[int, ...], passed: tuple[int, ...]) -> Mask | None:
    """An additive mask that flags choose from a constant and either 0 or a bias."""
    tensor, passed = graph.tensor(number), (*passed, number)
    if tensor.dtype not in FLOATS:
        return None
    if cast := is_cast(graph, number) and graph.only_user(graph.operand(number)) == number:
        passed += (number := graph.operand(number),)
    if match := _FLAGS_AS_FLOATS.at(graph, number):
        values = [_constant(graph, match[name]) for name in ("if_set", "if_clear")]
        if 0 in values:
            keep = values[0] == 0
            mask = _flags(graph, match["flags"], number, batch, "add", values[keep], keep, passed)
            return None if mask and cast and mask.fill < -_FLOAT16_MAX else mask  # which may have overflowed
    if cast or (match := _FLAGGED_BIAS.at(graph, number)) is None or not _is_whole(graph, match["bias"], number):
        return None
    fill, keep = _constant(graph, match["fill"]), match["keeps"] is not None
    mask = _flags(graph, match["flags"], number, batch, "add", fill, keep, passed)
    bias = _operand(graph, match["bias"], batch, ())
    return structs.replace(mask, bias=bias) if mask and bias else None


def under_bias(graph: RuleGraph, mask: Mask, number: int, fed: set[int]) -> tuple[Mask, int] | None:
    """An additive mask together with the table that this earlier node adds, and the scores before both."""
    earlier = as_mask(graph, number, fed)
    if earlier is None or mask.kind != "bias" or earlier[0].kind != "bias":
        return None
    table = earlier[0].operand
    fits = graph.are_weights(table.node) and _is_whole(graph, table.node, number)
    return (structs.replace(mask, bias=table), earlier[1]) if fits else None


def _is_whole(graph: RuleGraph, bias: int, result: int) -> bool:
    """Whether it has a value for each query and key, and there are many queries."""
    own, full = graph.tensor(bias), graph.tensor(result)
    return own.dtype == full.dtype and len(own.shape) > 1 and own.shape[-2] > FEW_QUERIES and own.shape[-1] > 1


def _undoes_padding(graph: RuleGraph, number: int) -> bool:
    match, options = _PADDED_AND_CUT.at(graph, number), graph.nodes[number].kwargs
    if match is None or "step" in options or options.get("start"):
        return False
    at_end = len(match["padding"]) == 2 and match["padding"][0] == 0
    return at_end and graph.tensor(match["mask"]).shape == graph.tensor(number).shape


def _flags(
    graph: RuleGraph,
    number: int,
    user: int,
    batch: tuple[int, ...],
    kind: Literal["add", "replace"],
    fill: float | None,
    keep: bool,
    passed: tuple[int, ...] = (),
) -> Mask | None:
    if graph.only_user(number) == user and (match := _NEGATED.at(graph, number)):
        number, keep, passed = match["flags"], not keep, (*passed, number)
    operand = _operand(graph, number, batch, passed)
    if operand is None or fill is None or graph.tensor(number).dtype != "bool":
        return None
    if fill == -math.inf:
        return Mask(operand, "hide" if kind == "replace" else "add -inf", keep=keep)
    return Mask(operand, kind, fill, keep) if -_FLOAT32_MAX <= fill <= -1 else None


def _operand(graph: RuleGraph, number: int, batch: tuple[int, ...], passed: tuple[int, ...]) -> Operand | None:
    own = graph.tensor(number).shape[:-2]
    factors = broadcast(factors_of(own), own, batch)
    return Operand(number, factors, passed=passed) if factors is not None and graph.tensor(number).shape else None


def _constant(graph: RuleGraph, arg: Arg) -> float | None:
    if isinstance(arg, Ref):
        node = graph.nodes[arg.node]
        if node.name not in ("scalar_tensor", "full") or graph.tensor(arg.node).shape:
            return None
        arg = node.args[-1] if graph.tensor(arg.node).dtype in FLOATS else None
    if isinstance(arg, Const) and arg.kind == "float":
        return float(arg.value)
    return float(arg) if isinstance(arg, int | float) and not varies(arg) else None
