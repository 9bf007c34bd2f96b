"""The statements that give the attention kernel its operands: in `prepare` if they can be kept, and else in `run`."""

import math

from kopt.graph.open_sizes import varies
from kopt.rules.attention import skipping, tilings
from kopt.rules.attention.match import Attention
from kopt.rules.attention.operands import Operand, own_axes
from kopt.rules.draft import Code
from kopt.rules.matching import Region


def open_axes(region: Region, operand: Operand, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Its own, with -1 for the outermost, for the same reason and with the same exception as `any_first`."""
    own = own_axes(operand.factors, axes)
    if region.sizes:
        return own
    return tuple(-1 if size > 1 and math.prod(axes[:i]) == 1 else size for i, size in enumerate(own))


def bytes_per_score(region: Region, attention: Attention, surveyed: bool) -> int:
    """What the kernel loads of the mask and the bias. Bits are too few to count."""
    sizes = {"bool": 0 if surveyed else 1, "float32": 4}
    return sum(sizes.get(region.tensor(x.node).dtype, 2) for x in attention.masking)


def bound(
    region: Region, attention: Attention, axes: tuple[int, ...], surveys: bool, expect: str
) -> tuple[Code, list[str]]:
    """Code that sets `q`, `k` and `v` and whatever masks them, and the latter as arguments of `attend`."""
    nodes, once = {x.node for x in attention.operands}, region.computed_once
    code, mask, n = Code(), attention.mask, attention.sizes[1]
    code.prepare.append(region.replay(nodes & once))
    code.run.append(region.replay(nodes - once))

    def heads(x: Operand) -> str:
        return f"by_heads({region.variable(x.node)}{'.mT' * x.transposed}, {open_axes(region, x, axes)})"

    def bind(names: str, x: Operand, expression: str) -> None:
        (code.prepare if x.node in once else code.run).append(f"{names} = {expression}")
        code.prepared += [name for name in names.split(", ") if x.node in once and name not in code.prepared]

    for name, operand in zip("qkv", attention.operands, strict=False):
        bind(name, operand, heads(operand) + ".contiguous()" * (operand.node in once))
    if sink := attention.sink:
        bind("sinks", sink, heads(sink))
    given = ["sinks=sinks"] * bool(sink)
    if mask is None:
        return code, given
    values, kept = f"unexpanded({heads(mask.operand)}, 5)", mask.operand.node in once and not varies(n)
    expected = f", expect={expect!r}" * bool(expect)
    if expect:  # whose survey needs every row
        values += f".expand(-1, -1, -1, {attention.sizes[0]}, -1)"
    if surveys and mask.kind != "bias":
        finite = mask.kind in ("add", "replace")
        bind("mask, spans", mask.operand, f"spans_of_flags({values}, {n}, {mask.keep}, {finite}{expected})")
    else:
        rewritten = kept or _worth_aligning(region, attention, mask.operand)
        bind("mask", mask.operand, f"aligned({values}, {n})" if rewritten else values)
        if surveys:
            bind("spans", mask.operand, f"spans_of_bias(mask, {n}, {skipping.depth(region, mask)}{expected})")
    if mask.bias:
        bind("bias", mask.bias, f"aligned(unexpanded({heads(mask.bias)}), {n})")
    return code, ["mask", *(["bias=bias"] if mask.bias else ["spans"] * surveys), *given]


def _worth_aligning(region: Region, attention: Attention, mask: Operand) -> bool:
    """Whether the kernel would load its values one by one, at a greater cost than a copy's."""
    tensor, (m, n, _, _) = region.tensor(mask.node), attention.sizes
    if m <= tilings.FEW_QUERIES or tensor.shape[-2:] != (m, n) or not all(tensor.stride[-2:]):
        return False
    reused = any(not own for _, own in mask.factors)
    return tensor.stride[-1] != 1 or (reused and not varies(n) and tensor.stride[-2] % 16 != 0)
