"""Long attention as a call of cuDNN's kernel with no mask, which on Hopper overlaps the softmax with the products."""

import math
from collections.abc import Iterator

from kopt.graph.open_sizes import varies
from kopt.rules.attention import flash_attention
from kopt.rules.attention.match import FUSED, Attention, find
from kopt.rules.attention.operands import Operand, own_axes
from kopt.rules.draft import Draft
from kopt.rules.matching import Region, RuleGraph

# On shorter rows, its lead is less than the check that follows it.
_LEAST_LENGTH = 1024
# What every cuDNN that torch supports takes. Before 9.15.1, it could be wrong for other lengths than these multiples.
_WIDEST, _MOST_HEADS, _SAFE_MULTIPLE, _ALIGNMENT = 128, 65535, 128, 8
_ORDERINGS = ("le", "lt", "ge", "gt", "tril", "triu")


def cudnn_attention(graph: RuleGraph) -> Iterator[Draft]:
    graph = graph.keeping_tables
    for region, attention in find(graph) if graph.environment.device == "cuda" and graph.gpu.like_hopper else ():
        axes, expect = attention.axes, _expected(graph, region, attention)
        if axes and expect and _accepted(region, attention, axes) and not flash_attention.is_cudnns(region, attention):
            yield _draft(region, attention, axes, expect)


def _expected(graph: RuleGraph, region: Region, attention: Attention) -> str:
    """Whether a mask that is made from positions alone looks "causal" or "open". A wrong guess costs only time."""
    (m, n, _, _), mask = attention.sizes, attention.mask
    orderings = int(attention.causal)
    if mask:
        making = {(*region.site.inputs, *region.site.nodes)[mask.operand.node]}
        for number in reversed(range(max(making) + 1)):
            making.update(graph.nodes[number].reads() if number in making else ())
        nodes = [graph.nodes[i] for i in making]
        if attention.causal or mask.bias or any(x.is_input or x.kind == "fixed" or x.name == "abs" for x in nodes):
            return ""
        of_pairs = [x.name for x in nodes if x.tensor and x.tensor.shape[-2:] == (m, n)]
        orderings = sum(name in _ORDERINGS for name in of_pairs)
        if not orderings and {"eq", "ne"}.intersection(of_pairs):
            return ""
    return "open" if not orderings else "causal" if orderings == 1 and m == n else ""


def _accepted(region: Region, attention: Attention, axes: tuple[int, ...]) -> bool:
    (m, n, d, e), operands = attention.sizes, attention.operands[:3]
    tensors = [region.tensor(x.node) for x in operands]
    dtypes = {*attention.dtypes, region.tensor(attention.result.node).dtype, *(x.dtype for x in tensors)}
    plain = "softmax" in attention.form and not (attention.steps or attention.sink) and attention.scale > 0
    if not plain or dtypes not in ({"bfloat16"}, {"float16"}) or any(len(x.shape) != 4 for x in tensors):
        return False
    # Where torch chose it, it has checked the version, and a range already pays for a plan at each new size.
    chosen = "cudnn" in region.nodes[attention.node].name
    safe = chosen or not (varies(*(x.shape for x in tensors)) or m % _SAFE_MULTIPLE or n % _SAFE_MULTIPLE)
    fits = min(m, n) >= _LEAST_LENGTH and max(d, e) <= _WIDEST and d % _ALIGNMENT == e % _ALIGNMENT == 0
    q, k, v = (x.shape[:2] for x in tensors)
    heads = max(q) <= _MOST_HEADS and math.prod(q) == math.prod(axes) and k == v and k[0] == q[0] and q[1] % k[1] == 0
    grouped = all(own_axes(x.factors, axes) in (axes, (*axes[:2], 1)) for x in operands)
    lies_well = all(_lies_in_rows(region, x) for x in operands)
    return safe and fits and heads and grouped and lies_well and flash_attention.supported(region, attention, axes)


def _lies_in_rows(region: Region, operand: Operand) -> bool:
    tensor = region.tensor(operand.node)
    *outer, rows, columns = (step for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1)
    rows, columns = (columns, rows) if operand.transposed else (rows, columns)
    return columns == 1 and all(step > 0 and int(step) % _ALIGNMENT == 0 for step in (*outer, rows))


def _draft(region: Region, attention: Attention, axes: tuple[int, ...], expect: str) -> Draft:
    (m, n, d, e), operands, result = attention.sizes, attention.operands[:3], attention.result
    arguments = ", ".join(region.variable(x.node) + ".mT" * x.transposed for x in operands)
    arguments += f", None, False, 0.0, {expect == 'causal'}, False, scale={float(attention.scale)}"
    call = f"out = torch.ops.aten._scaled_dot_product_cudnn_attention.default({arguments})[0]"
    summary = f"{'causal ' * (expect == 'causal')}attention of {math.prod(axes)} heads, {m}x{n}x{d}, by cuDNN"
    draft = Draft(region, summary)
    if attention.mask or region.nodes[attention.node].name not in FUSED:
        draft = flash_attention.draft_of(region, attention, axes, expect)
        draft.summary = f"{summary}, and again wherever the mask or an extreme value would change the answer"
        draft.configs = [{**draft.configs[0], "SKIP": True}]
    shape = (-1, *result.batch[1:], m, e)[-len(result.permutation) :]
    replayed = region.replay(x.node for x in operands)
    draft.run = [replayed, call, *draft.run[:-1], f"return out.reshape{shape}.permute{result.permutation}"]
    return draft
