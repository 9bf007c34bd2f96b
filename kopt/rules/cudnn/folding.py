"""What follows a convolution and can go into its weights, or into cuDNN's fused epilogue."""

from collections.abc import Sequence

from msgspec import Struct, structs

from kopt.graph.ir import Arg, Ref
from kopt.graph.printing import literal
from kopt.graph.regions import Cutter
from kopt.rules.convolution import Convolution
from kopt.rules.formulas import BATCH_NORM
from kopt.rules.linear import only_user


class Layer(Struct, frozen=True):
    """nodes[-1] = convolution * scale + shift, and then, if `relu`, max(that + residual, 0).

    `folds` are statements that update each channel's `scale` and `shift`. They read the weight-only nodes `needs`.
    """

    conv: Convolution
    nodes: tuple[int, ...]
    folds: tuple[str, ...] = ()
    needs: tuple[int, ...] = ()
    relu: bool = False
    residual: int | None = None
    lends_bias: bool = False
    borrows_bias: bool = False


def layer(cutter: Cutter, conv: Convolution, fuse: bool, taken: set[int]) -> Layer:
    """The convolution with as much as it can take in, other than the nodes `taken`."""
    graph, nodes, folds = cutter.graph, [conv.node], []
    while found := _fold(cutter, nodes[-1]):
        nodes += found[0]
        folds.append(found[1])
    needs = tuple(read for i in nodes[1:] for read in graph.nodes[i].reads() if read not in nodes)
    tail, residual = _relu_tail(cutter, nodes[-1]) if fuse else ([], None)
    if tail and taken.isdisjoint(tail):
        return Layer(conv, (*nodes, *tail), tuple(folds), needs, True, residual)
    if any(graph.nodes[i].op == BATCH_NORM for i in nodes):
        return Layer(conv, tuple(nodes), tuple(folds), needs)
    return Layer(conv, (conv.node,))  # Inductor's next pass does a plain scale for free


def with_biases_joined(cutter: Cutter, layers: Sequence[Layer]) -> list[Layer]:
    """A layer that only makes another's residual leaves its bias to that one, to save a pass. Lenders come first."""
    plain = {one.nodes[-1] for one in layers if not one.relu and only_user(cutter, one.nodes[-1]) is not None}
    lenders = plain.intersection(one.residual for one in layers)
    marked = (
        structs.replace(one, lends_bias=one.nodes[-1] in lenders, borrows_bias=one.residual in lenders)
        for one in layers
    )
    return sorted(marked, key=lambda one: one.nodes[-1])


def _fold(cutter: Cutter, value: int) -> tuple[list[int], str] | None:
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
        arguments = ", ".join(literal(graph, arg) for arg in (*node.args[1:5], node.args[6]))
        return [user, item], f"scale, shift = normalised(scale, shift, {arguments})"
    if node.name not in ("mul", "add", "sub") or node.kwargs or not _alike(cutter, value, user):
        return None
    first, other = node.args if node.args[0] == Ref(value) or node.name == "sub" else node.args[::-1]
    if first != Ref(value) or (term := _per_channel(cutter, other, value)) is None:
        return None
    if node.name == "mul":
        return [user], f"scale, shift = scale * {term}, shift * {term}"
    return [user], f"shift = shift {'+' if node.name == 'add' else '-'} {term}"


def _per_channel(cutter: Cutter, arg: Arg, value: int) -> str | None:
    """The operand as a number or a vector, if it varies along the channels alone."""
    graph = cutter.graph
    if isinstance(arg, int | float):
        return repr(float(arg))
    if not isinstance(arg, Ref) or arg.node not in cutter.weight_only:
        return None
    shape, dims = graph.tensor(arg.node).shape, len(graph.tensor(value).shape)
    along_channels = all(size == 1 or axis == 1 for axis, size in enumerate(shape, dims - len(shape)))
    same_device = graph.tensor(arg.node).device == graph.tensor(value).device
    return f"{literal(graph, arg)}.reshape(-1)" if along_channels and same_device else None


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
