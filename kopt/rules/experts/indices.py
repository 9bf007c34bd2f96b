"""Patterns for the experts that `topk` chose, and for their sort by expert.

A pair is a token and one of its experts. Values have a row for each pair, in the order of `topk` or in that of "sort".
"""

from collections.abc import Iterator

from kopt.graph.ir import Arg, Ref
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Argument, Condition, Either, Match, Number, Op, Pattern, Several, Value
from kopt.rules.pointwise import keeps_order

_HOLD_AN_INDEX = ("int32", "int64", "float32")


class Behind(Pattern):
    """The pattern, behind any nodes that `skips` accepts. By default, those are the ones that change no value."""

    def __init__(self, pattern: Pattern, skips: Condition | None = None) -> None:
        self.pattern, self.skips = pattern, skips or changes_nothing

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        while isinstance(arg, Ref) and self.skips(graph, arg.node):
            arg = Ref(graph.operand(arg.node))
        return self.pattern.matches(graph, arg, match)


def changes_nothing(graph: RuleGraph, number: int) -> bool:
    """A reshape, a cast of indices, or a guard against an index that `topk` cannot give."""
    node = graph.nodes[number]
    if node.kind == "fixed" or node.name not in ("slice", "masked_fill", "_to_copy", "clamp"):
        return keeps_order(graph, number)
    old, new = graph.tensor(graph.operand(number)), graph.tensor(number)
    if node.name == "slice":
        return old.shape == new.shape
    if node.name == "masked_fill":
        past = _PAST_THE_LAST.at(graph, list(node.reads())[1])
        return past is not None and old.shape == new.shape and past["limit"] >= count_of(graph, past)
    if (
        new.dtype not in _HOLD_AN_INDEX
        or old.device != new.device
        or not (found := _ANY.at(graph, graph.operand(number)))
    ):
        return False
    if node.name == "_to_copy":
        return True
    last = count_of(graph, found) - 1
    low, high = node.kwargs.get("min", 0), node.kwargs.get("max", last)
    return isinstance(low, int) and isinstance(high, int) and low <= 0 and high >= last


def count_of(graph: RuleGraph, match: Match) -> int:
    """Of the experts that `topk` chooses from."""
    return graph.tensor(match["scores"]).shape[-1]


def _takes_largest_of_rows(graph: RuleGraph, number: int) -> bool:
    options, rank = graph.nodes[number].kwargs, len(graph.tensor(graph.operand(number)).shape)
    return options.get("largest", True) is True and rank > 0 and options.get("dim", -1) in (-1, rank - 1)


def _sorts_all_upward(graph: RuleGraph, number: int) -> bool:
    return len(graph.tensor(graph.operand(number)).shape) == 1 and not graph.nodes[number].kwargs.get("descending")


_TOPK = Op("topk", Value("scores"), Number("top"), name="topk", where=_takes_largest_of_rows)
CHOSEN = Behind(Op("getitem", _TOPK, 1, name="chosen"))
_SORT = Op("sort", CHOSEN, name="sort", where=_sorts_all_upward)
SORTED, ORDER = Behind(Op("getitem", _SORT, 0)), Op("getitem", _SORT, 1)
_ANY = Either(CHOSEN, SORTED)
_PAST_THE_LAST = Behind(Op("ge", _ANY, Number("limit")))
# Where each expert's rows end.
ENDS = Op("cumsum", Op("histc", SORTED, name="histogram"), Either(0, -1))
_INVERSE = Op(
    "index_put", Value(), Several(ORDER), Op("aten.arange.default", Argument(), name="positions"), keywords={}
)
UNSORTED = Either(Op("index_copy", Value(), 0, ORDER, Value("rows")), Op("index", Value("rows"), Several(_INVERSE)))
