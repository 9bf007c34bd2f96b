"""What follows a convolution and can go into its weights, or into cuDNN's fused epilogue."""

from collections.abc import Sequence

from msgspec import Struct, structs

from kopt.graph.ir import Ref
from kopt.rules.conv.weight_launches import Fold, batch_norm
from kopt.rules.convolution import Convolution
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Number, Op, Value, Weight, first_result
from kopt.rules.pointwise import BATCH_NORM
from kopt.rules.shapes import varies_only_along

_X, _TERM = Value("x"), Either(Number("number"), Weight("vector"))
_NORMED = first_result(Op(BATCH_NORM, _X, *[Either(Weight(), None)] * 4, name="norm"))
_AFFINE = Either(Op(("mul", "add"), _X, _TERM, keywords={}, commutative=True), Op("sub", _X, _TERM, keywords={}))
_RELU = Op("relu", Either(_X, Op("aten.add.Tensor", _X, Value("residual"), keywords={}, commutative=True)))


class Layer(Struct, frozen=True):
    """nodes[-1] = convolution * scale + shift, and then, if `relu`, max(that + residual, 0).

    `folds` give each channel's scale and shift. The `lender` is the layer that makes the residual, less its shift.
    """

    conv: Convolution
    nodes: tuple[int, ...]
    folds: tuple[Fold, ...] = ()
    relu: bool = False
    residual: int | None = None
    lends_bias: bool = False
    lender: "Layer | None" = None

    @property
    def shift(self) -> list[Fold]:
        """The folds, after the convolution's own bias."""
        bias = [] if self.conv.bias is None else [Fold("shift = shift + {}", (Ref(self.conv.bias),))]
        return [*bias, *self.folds]


def layer(graph: RuleGraph, conv: Convolution, taken: set[int]) -> Layer:
    """A convolution that cuDNN can fuse, with as much as it can take in other than the nodes `taken`."""
    nodes, folds = [conv.node], []
    # A scale could take a float16 weight out of range, or among the subnormals, where its products were exact.
    takes_scales = graph.tensor(conv.node).dtype != "float16"
    while (found := _fold(graph, nodes[-1])) and (takes_scales or not found[1].scales):
        nodes += found[0]
        folds.append(found[1])
    if (match := _RELU.after(graph, nodes[-1])) and taken.isdisjoint(match.nodes):
        residual = match["residual"]
        if residual is None or (residual != nodes[-1] and _alike(graph, nodes[-1], residual)):
            return Layer(conv, (*nodes, *match.nodes), tuple(folds), True, residual)
    if any(graph.nodes[i].op == BATCH_NORM for i in nodes):
        return Layer(conv, tuple(nodes), tuple(folds))
    return Layer(conv, (conv.node,))  # Inductor's next pass does a plain scale for free


def with_biases_joined(graph: RuleGraph, layers: Sequence[Layer]) -> list[Layer]:
    """A layer that only makes another's residual leaves its bias to that one, to save a pass."""
    plain = {one.nodes[-1]: one for one in layers if not one.relu and graph.only_user(one.nodes[-1]) is not None}
    lenders: dict[int | None, Layer] = {one.residual: plain[one.residual] for one in layers if one.residual in plain}
    marked = (
        structs.replace(one, lends_bias=one.nodes[-1] in lenders, lender=lenders.get(one.residual)) for one in layers
    )
    return list(marked)


def _fold(graph: RuleGraph, value: int) -> tuple[Sequence[int], Fold] | None:
    if match := _NORMED.after(graph, value):
        return match.nodes, batch_norm(graph, match["norm"])
    match = _AFFINE.after(graph, value)
    if match is None or not _alike(graph, value, match.root):
        return None
    if match["vector"] is not None and not _is_per_channel(graph, match["vector"], value):
        return None
    term, name = (
        float(match["number"]) if match["vector"] is None else Ref(match["vector"]),
        graph.nodes[match.root].name,
    )
    if name == "mul":
        return match.nodes, Fold("scale, shift = scale * {0}, shift * {0}", (term,), scales=True)
    return match.nodes, Fold(f"shift = shift {'+' if name == 'add' else '-'} {{}}", (term,))


def _is_per_channel(graph: RuleGraph, vector: int, value: int) -> bool:
    operand, x = graph.tensor(vector), graph.tensor(value)
    return varies_only_along(operand, len(x.shape), 1) and operand.device == x.device


def _alike(graph: RuleGraph, one: int, other: int) -> bool:
    a, b = graph.tensor(one), graph.tensor(other)
    return (a.shape, a.dtype) == (b.shape, b.dtype)
