"""Attention in one form, whether the graph spells it as two products or calls a fused kernel."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, structs

from kopt.graph.open_sizes import varies
from kopt.rules import chains
from kopt.rules.attention import operands
from kopt.rules.attention.masks import Mask, as_bias, as_mask, under_bias
from kopt.rules.attention.operands import Operand, Result, read_past, write_past
from kopt.rules.attention.sinks import past_sink
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS, only_moves

FUSED = {f"_scaled_dot_product_{name}" for name in ("efficient_attention", "cudnn_attention", "flash_attention")}
FUSED |= {"_scaled_dot_product_flash_attention_for_cpu"}

Form = Literal["softmax", "safe softmax", "relu", "linear"]
_FORMS: dict[str, Form] = {"_softmax": "softmax", "_safe_softmax": "safe softmax", "relu": "relu"}


class Attention(Struct, frozen=True):
    """result = form(mask(steps(scale * q @ k.T))) @ v, for M queries of width D and N values of width E.

    `node` is the fused call or the first product, `steps` the first and last node of the other pointwise steps, and
    `dtypes` the types in which the graph takes the two products. If the steps are `cap * tanh(x)`, that is a soft cap.
    A `sink` adds one score to each head's softmax.
    """

    node: int
    q: Operand
    k: Operand
    v: Operand
    result: Result
    sizes: tuple[int, int, int, int]  # M, N, D, E
    dtypes: tuple[str, str]
    scale: float
    form: Form
    inner: tuple[int, ...]
    mask: Mask | None = None
    causal: bool = False
    steps: tuple[int, int] | None = None
    cap: float | None = None
    sink: Operand | None = None

    @property
    def masking(self) -> tuple[Operand, ...]:
        return tuple(filter(None, (self.mask.operand, self.mask.bias) if self.mask else ()))

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.q, self.k, self.v, *self.masking, *filter(None, [self.sink]))

    @property
    def axes(self) -> tuple[int, ...] | None:
        return operands.common_axes([*(x.factors for x in self.operands), operands.factors_of(self.result.batch)])


def find(graph: RuleGraph) -> Iterator[tuple[Region, Attention]]:
    """Each attention's region, and the attention by the region's numbers."""
    for found in filter(None, (as_attention(graph, number) for number in graph.of_data())):
        passed = [i for operand in found.operands for i in operand.passed]
        if region := graph.region([found.node, *found.inner, *found.result.passed, *passed], [found.result.node]):
            own = as_attention(region, region.inner(found.node))
            if own and region.outputs == (own.result.node,):
                yield region, own


def as_attention(graph: RuleGraph, number: int) -> Attention | None:
    node = graph.nodes[number]
    if node.kind == "fixed" or node.name not in {"bmm", "baddbmm", *FUSED}:
        return None
    tensors = [graph.nodes[i].tensor for i in node.reads()]
    if not all(x and x.numel and x.dtype in FLOATS for x in tensors):
        return None
    found = _fused(graph, number) if node.name in FUSED else _products(graph, number)
    return None if found is None or varies(found.sizes[2:], found.scale) else found


def _fused(graph: RuleGraph, number: int) -> Attention | None:
    node = graph.nodes[number]
    q, k, v, *bias = node.reads()
    shapes = [graph.tensor(i).shape for i in (q, k, v)]
    item = graph.only_user(number)
    if item is None or graph.nodes[item].args[1:] != (0,) or any(len(shape) != 4 for shape in shapes):
        return None
    (batch, heads, m, d), (*_, n, e) = shapes[0], shapes[2]
    causal, scale = bool(node.kwargs.get("is_causal")), node.kwargs.get("scale", d**-0.5)
    # The flash kernel alone lines a causal mask up with the last key.
    if not isinstance(scale, int | float) or (causal and m != n and node.name.endswith("flash_attention")):
        return None
    found = [read_past(graph, q, number), read_past(graph, k, number), read_past(graph, v, number, scales=False)]
    for i, (own_batch, own_heads, *_) in enumerate(shapes):
        if own_batch != batch or heads % own_heads:
            return None
        if own_heads < heads:
            found[i] = structs.replace(found[i], factors=(*found[i].factors, (heads // own_heads, False)))
    mask = as_bias(graph, bias[0], number, (batch, heads)) if bias else None
    if len(bias) != (mask is not None):
        return None
    dtype, scale = graph.tensor(q).dtype, scale * found[0].scale * found[1].scale
    query, key, value = found
    result = write_past(graph, item)
    return Attention(
        number, query, key, value, result, (m, n, d, e), (dtype, dtype), scale, "safe softmax", (item,), mask, causal
    )


def _products(graph: RuleGraph, first: int) -> Attention | None:
    node = graph.nodes[first]
    batch, m, n = graph.tensor(first).shape
    *bias, left, right = node.reads()
    inner = chains.after(graph, [first])
    scores, last = _skip_moves(graph, inner[-1] if inner else first, inner)
    form: Form = "linear"
    sink = None
    if graph.tensor(scores).shape[-2:] == (m, n) and (with_sink := past_sink(graph, scores)):
        form, sink = "softmax", with_sink[0]
        inner += with_sink[1]
        weights, last = _skip_moves(graph, inner[-1], inner)
    elif last is not None and graph.nodes[last].name in ("_softmax", "_safe_softmax"):
        shape = graph.tensor(last).shape
        if graph.nodes[last].args[1] not in (-1, len(shape) - 1) or shape[-1:] != (n,):
            return None
        form = _FORMS[graph.nodes[last].name]
        inner.append(last)
        weights, last = _skip_moves(graph, last, inner)
    else:
        weights, scores = scores, _before_moves(graph, scores, first)
        if graph.nodes[scores].name == "relu":
            form, scores = "relu", graph.operand(scores)
    if last is None or graph.nodes[last].op != "aten.bmm.default" or graph.tensor(weights).shape != (batch, m, n):
        return None
    given, values = graph.nodes[last].reads()
    if given != weights or values == weights or not graph.tensor(values).numel:
        return None

    scores, mask = _before_moves(graph, scores, first), None
    on_matrices = scores != first and graph.tensor(scores).shape[-2:] == (m, n)
    if form != "linear" and on_matrices and (masked := as_mask(graph, scores, {first, *inner})):
        mask, scores = masked[0], _before_moves(graph, masked[1], first)
    scale, start = _leading_scale(graph, first, scores)
    both = under_bias(graph, mask, scores, {first, *inner}) if mask and start != scores else None
    if (
        both
        and graph.tensor(scores).shape[-2:] == (m, n)
        and _before_moves(graph, both[1], first) == _before_moves(graph, start, first)
    ):
        mask, scores = both[0], start
    alpha = node.kwargs.get("alpha", 1)
    if not isinstance(alpha, int | float) or not alpha:
        return None
    if bias and node.kwargs.get("beta", 1) != 0:
        if mask or scores != first or form == "linear" or node.kwargs.get("beta", 1) != 1:
            return None
        if (mask := as_bias(graph, bias[0], first, (batch,))) is None:
            return None
    q, k, v = read_past(graph, left, first), read_past(graph, right, first), read_past(graph, values, last, False)
    return Attention(
        first,
        q,
        structs.replace(k, transposed=not k.transposed),
        v,
        write_past(graph, last),
        (m, n, graph.tensor(left).shape[-1], graph.tensor(values).shape[-1]),
        (graph.tensor(left).dtype, graph.tensor(values).dtype),
        alpha * scale * q.scale * k.scale,
        form,
        (*inner, last),
        mask,
        steps=None if start == scores else (start, scores),
        cap=_soft_cap(graph, start, scores),
        sink=sink,
    )


def _soft_cap(graph: RuleGraph, start: int, last: int) -> float | None:
    tanh = graph.only_user(start)
    if start == last or tanh is None or graph.nodes[tanh].name != "tanh":
        return None
    cap, end = _leading_scale(graph, tanh, last)
    return cap if end == last else None


def keeps_shifts(graph: RuleGraph, attention: Attention) -> bool:
    """Whether the steps only add to the scores and scale whole rows, so that a shift of a row stays one."""
    first, last = attention.steps or (0, 0)
    chain = {first}
    for number in range(first + 1, last + 1):
        node = graph.nodes[number]
        fed = [read in chain for read in node.reads()]
        if not any(fed):
            continue
        widths = {graph.tensor(read).shape[-1:] for read in node.reads() if read not in chain}
        by_rows = graph.tensor(number).shape[-1:] == attention.sizes[1:2] and widths <= {(), (1,)}
        scales = by_rows and (node.name == "mul" or (node.op == "aten.div.Tensor" and fed[0]))
        if sum(fed) > 1 or not (scales or node.name in ("add", "sub") or only_moves(graph, number)):
            return False
        chain.add(number)
    return True


def _skip_moves(graph: RuleGraph, number: int, inner: list[int]) -> tuple[int, int | None]:
    """The last of the reshapes and casts that follow this node, which join `inner`, and its only reader."""
    while (user := graph.only_user(number)) is not None and only_moves(graph, user):
        inner.append(number := user)
    return number, user


def _before_moves(graph: RuleGraph, number: int, first: int) -> int:
    while number != first and only_moves(graph, number):
        number = graph.operand(number)
    return number


def _leading_scale(graph: RuleGraph, number: int, last: int) -> tuple[float, int]:
    """The constant factors that follow this node, up to `last` at most, and the node that has them all."""
    scale = 1.0
    while number != last and (user := graph.only_user(number)) is not None:
        factor = 1.0 if only_moves(graph, user) else operands.scalar_factor(graph.nodes[user])
        if factor is None:
            break
        scale, number = scale * factor, user
    return scale, number
