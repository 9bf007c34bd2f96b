"""Attention sinks: each head has one more score, which takes its share of the softmax and weighs no value."""

from kopt.rules.attention.operands import Operand, broadcast, factors_of
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Argument, Either, Op, Pattern, Several, Value, first_result
from kopt.rules.pointwise import FLOATS, is_cast
from kopt.rules.shapes import integers


def _maybe_cast(operand: Pattern) -> Pattern:
    return Either(Op("_to_copy", operand, where=is_cast), operand)


_COLUMN = Either(Op("expand", Value("sink"), name="expanded"), Value("sink"))
_JOINED = Op("cat", Several(Value("scores"), _COLUMN), name="joined")
_OF_JOINED = Value("joined"), Argument("peak_axis")
_PEAK = Either(
    first_result(Op("max", *_OF_JOINED, keywords={"keepdim": True})),
    Op("amax", *_OF_JOINED, keywords={"keepdim": True}),
)
_SHIFTED = Either(Op("sub", _JOINED, _PEAK, keywords={}), _JOINED)
_WEIGHTS = Op("slice", _maybe_cast(Op("_softmax", _maybe_cast(_SHIFTED), Argument("axis"))))


def past_sink(graph: RuleGraph, scores: int) -> tuple[Operand, tuple[int, ...]] | None:
    """The sinks that join these scores, and the ops from there to the keys' weights, which come last."""
    shape, root = graph.tensor(scores).shape, scores
    for _ in range(_WEIGHTS.depth):
        root = max(graph.users[root], default=root)
        if match := _WEIGHTS.at(graph, root, scores=scores):
            break
    else:
        return None
    cut, sink = graph.nodes[root].kwargs, graph.tensor(match["sink"])
    axes = (match["axis"], -1 if match["peak_axis"] is None else match["peak_axis"])
    if any([i % len(shape) for i in integers(axis)] != [len(shape) - 1] for axis in axes):
        return None
    has_one_more = graph.tensor(match["joined"]).shape == (*shape[:-1], shape[-1] + 1)
    if not has_one_more or graph.tensor(root).shape != shape or cut.get("start") or "step" in cut:
        return None
    factors = broadcast(factors_of(sink.shape[:-2]), sink.shape[:-2], shape[:-2])
    if factors is None or sink.dtype not in FLOATS or any(size != 1 for size in sink.shape[-2:]):
        return None
    passed = () if match["expanded"] is None else (match["expanded"],)
    return Operand(match["sink"], factors, passed=passed), tuple(i for i in match.nodes if i not in passed)
