"""Recognising the layer norm or RMS norm that makes a product's left operand."""

from msgspec import Struct

from kopt.rules.matching import RuleGraph
from kopt.rules.matmul.groups import lead_in
from kopt.rules.patterns import Argument, Either, Number, Op, Value, Weight, first_result
from kopt.rules.pointwise import is_cast
from kopt.rules.shapes import reduced_dims


def _widens(graph: RuleGraph, number: int) -> bool:
    return is_cast(graph, number) and graph.tensor(number).dtype == "float32"


def _is_along_rows(graph: RuleGraph, number: int) -> bool:
    rank = len(graph.tensor(number).shape)
    return reduced_dims(graph.nodes[number], rank) == {rank - 1}


_GAIN, _SHIFT = Either(Weight("gain"), None), Either(Weight("shift"), None)
_LAYER_NORM = Op("native_layer_norm", Value("x"), Argument("shape"), _GAIN, _SHIFT, Number("eps"), name="layer")
_WHOLE = first_result(Either(_LAYER_NORM, Op("_fused_rms_norm", Value("x"), Argument("shape"), _GAIN, Number("eps"))))
# x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps), where `x` may have been widened first.
_X = Either(Op("_to_copy", Value("x"), where=_widens), Value("x"))
_MEAN_SQUARE = Op("aten.mean.dim", Op("pow", _X, 2), keywords={"keepdim": True}, where=_is_along_rows)
_SPELLED = Op("aten.mul.Tensor", _X, Op("rsqrt", Op("add", _MEAN_SQUARE, Number("eps"), keywords={})), commutative=True)
_SCALED = Op("aten.mul.Tensor", Value("value"), Weight("gain"), commutative=True)


class Norm(Struct, frozen=True):
    """Each row of `x`, less its mean if `centred`, over sqrt(its mean square + eps), times `gain`, plus `shift`."""

    x: int
    nodes: tuple[int, ...]
    eps: float
    centred: bool = False
    gain: int | None = None
    shift: int | None = None


def norm_before(graph: RuleGraph, operand: int) -> Norm | None:
    """The norm over this matrix's rows. Its `nodes` leave out the reshapes and casts between it and the matrix."""
    wanted, number = graph.tensor(operand), lead_in(graph, operand)[-1]
    norm = norm_at(graph, number, wanted.shape[1:])
    return norm if norm and graph.tensor(norm.x).dtype == wanted.dtype and not graph.are_weights(norm.x) else None


def norm_at(graph: RuleGraph, number: int, row: tuple[int, ...]) -> Norm | None:
    """The norm that gives this node, if it is over last dimensions of the shape `row`."""
    if (match := _WHOLE.at(graph, number)) and match["shape"] == row:
        return Norm(match["x"], match.nodes, match["eps"], match["layer"] is not None, match["gain"], match["shift"])
    if (match := _SPELLED.at(graph, number)) and graph.tensor(number).shape[-1:] == row:
        return Norm(match["x"], match.nodes, match["eps"])
    if scaled := _SCALED.at(graph, number):
        *leads, inner = lead_in(graph, scaled["value"])
        gain, value = graph.tensor(scaled["gain"]), graph.tensor(scaled["value"])
        fits = value.shape == graph.tensor(number).shape and gain.shape[-1:] == (gain.numel,) == row
        if fits and (match := _SPELLED.at(graph, inner)) and graph.tensor(inner).shape[-1:] == row:
            return Norm(match["x"], (*match.nodes, *leads, number), match["eps"], gain=scaled["gain"])
    return None
