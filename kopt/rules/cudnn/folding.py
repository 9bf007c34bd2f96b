"""What follows a convolution and can go into its weights, or into cuDNN's fused epilogue."""

from collections.abc import Sequence

from msgspec import Struct, structs

from kopt.graph.ir import Arg, Ref
from kopt.graph.regions import Cutter
from kopt.rules.conv.weight_launches import Fold, batch_norm
from kopt.rules.convolution import Convolution
from kopt.rules.formulas import BATCH_NORM
from kopt.rules.linear import only_user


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


def layer(cutter: Cutter, conv: Convolution, taken: set[int]) -> Layer:
    """A convolution that cuDNN can fuse, with as much as it can take in other than the nodes `taken`."""
    graph, nodes, folds = cutter.graph, [conv.node], []
    # A scale could take a float16 weight out of range, or among the subnormals, where its products were exact.
    takes_scales = graph.tensor(conv.node).dtype != "float16"
    while (found := _fold(cutter, nodes[-1])) and (takes_scales or not found[1].scales):
        nodes += found[0]
        folds.append(found[1])
    tail, residual = _relu_tail(cutter, nodes[-1])
    if tail and taken.isdisjoint(tail):
        return Layer(conv, (*nodes, *tail), tuple(folds), True, residual)
    if any(graph.nodes[i].op == BATCH_NORM for i in nodes):
        return Layer(conv, tuple(nodes), tuple(folds))
    return Layer(conv, (conv.node,))  # Inductor's next pass does a plain scale for free


def with_biases_joined(cutter: Cutter, layers: Sequence[Layer]) -> list[Layer]:
    """A layer that only makes another's residual leaves its bias to that one, to save a pass."""
    plain = {one.nodes[-1]: one for one in layers if not one.relu and only_user(cutter, one.nodes[-1]) is not None}
    lenders: dict[int | None, Layer] = {one.residual: plain[one.residual] for one in layers if one.residual in plain}
    marked = (
        structs.replace(one, lends_bias=one.nodes[-1] in lenders, lender=lenders.get(one.residual)) for one in layers
    )
    return list(marked)


def _fold(cutter: Cutter, value: int) -> tuple[list[int], Fold] | None:
    graph, user = cutter.graph, only_user(cutter, value)
    if user is None:
        return None
    node = graph.nodes[user]
    if not all(read == value or read in cutter.weight_only for read in node.reads()):
        return None
    if node.op == BATCH_NORM:
        item = only_user(cutter, user)
        if item is None or graph.nodes[item].args[1] != 0:
            return None
        return [user, item], batch_norm(graph, user)
    if node.name not in ("mul", "add", "sub") or node.kwargs or not _alike(cutter, value, user):
        return None
    first, other = node.args if node.args[0] == Ref(value) or node.name == "sub" else node.args[::-1]
    if first != Ref(value) or not _is_per_channel(cutter, other, value):
        return None
    term = float(other) if isinstance(other, int) else other
    if node.name == "mul":
        return [user], Fold("scale, shift = scale * {0}, shift * {0}", (term,))
    return [user], Fold(f"shift = shift {'+' if node.name == 'add' else '-'} {{}}", (term,))


def _is_per_channel(cutter: Cutter, arg: Arg, value: int) -> bool:
    """Whether the operand is a number, or a weight that varies along the channels alone."""
    graph = cutter.graph
    if not isinstance(arg, Ref) or arg.node not in cutter.weight_only:
        return isinstance(arg, int | float)
    shape, dims = graph.tensor(arg.node).shape, len(graph.tensor(value).shape)
    along_channels = all(size == 1 or axis == 1 for axis, size in enumerate(shape, dims - len(shape)))
    return along_channels and graph.tensor(arg.node).device == graph.tensor(value).device


def _relu_tail(cutter: Cutter, value: int) -> tuple[list[int], int | None]:
    """A ReLU, or an addition and a ReLU, and the other term."""
    graph, user = cutter.graph, only_user(cutter, value)
    if user is None:
        return [], None
    node = graph.nodes[user]
    if node.op == "aten.relu.default":
        return [user], None
    others, relu = [read for read in node.reads() if read != value], only_user(cutter, user)
    if node.op != "aten.add.Tensor" or node.kwargs or len(others) != 1 or relu is None:
        return [], None
    fits = graph.nodes[relu].op == "aten.relu.default" and _alike(cutter, value, others[0])
    return ([user, relu], others[0]) if fits else ([], None)


def _alike(cutter: Cutter, one: int, other: int) -> bool:
    a, b = cutter.graph.tensor(one), cutter.graph.tensor(other)
    return (a.shape, a.dtype) == (b.shape, b.dtype)
