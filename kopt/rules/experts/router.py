"""Recognising a router that takes a softmax and the largest of its logits, in either order."""

from msgspec import Struct

from kopt.rules.experts.indices import Behind
from kopt.rules.experts.mixture import Mixture
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Number, Op, Value
from kopt.rules.pointwise import FLOATS, is_cast
from kopt.rules.shapes import reduced_dims


def _is_along_rows(graph: RuleGraph, number: int) -> bool:
    rank = len(graph.tensor(number).shape)
    return reduced_dims(graph.nodes[number], rank) == {rank - 1}


def _is_float32(graph: RuleGraph, number: int) -> bool:
    return graph.tensor(number).dtype == "float32"


def _widens(graph: RuleGraph, number: int) -> bool:
    return is_cast(graph, number) and _is_float32(graph, number)


_WIDENED = Either(Op("_to_copy", Value("logits"), where=_widens), Value("logits"))
_SOFTMAX = Op("_softmax", _WIDENED, where=_is_along_rows)
_LARGEST = Behind(Op("getitem", Op("topk", name="topk"), 0), is_cast)
_TOTAL = Op("aten.sum.dim_IntList", _LARGEST, keywords={"keepdim": True}, where=_is_along_rows)
_NORMALISED = Op("aten.div.Tensor", _LARGEST, _TOTAL, name="normalised")
_SHARES = Behind(Either(_LARGEST, _NORMALISED, Op("_softmax", _LARGEST, name="last", where=_is_along_rows)), is_cast)
_SCALED = Either(Behind(Op("aten.mul.Tensor", _SHARES, Number("scale")), is_cast), _SHARES)


class Router(Struct, frozen=True):
    """The shares are `scale` times the softmax of the chosen `logits`, or their part of the softmax `among_all`.

    `start` is the first op on the logits.
    """

    logits: int
    start: int
    among_all: bool
    scale: float


def router_of(graph: RuleGraph, mixture: Mixture) -> Router | None:
    scores, shares = graph.operand(mixture.topk), _SCALED.at(graph, mixture.shares, topk=mixture.topk)
    if shares is None or graph.tensor(scores).dtype not in FLOATS:
        return None
    scale = 1.0 if shares["scale"] is None else float(shares["scale"])
    if shares["last"] is not None:
        return Router(scores, mixture.topk, False, scale)
    # Rounded to 16 bits, a softmax makes ties that its logits do not have.
    if _is_float32(graph, scores) and (softmax := _SOFTMAX.at(graph, scores)):
        return Router(softmax["logits"], softmax.nodes[0], shares["normalised"] is None, scale)
    return None
