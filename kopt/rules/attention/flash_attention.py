"""Attention as one kernel, which keeps the scores on the chip."""

import math
from collections.abc import Iterator

from msgspec import structs

from kopt.graph.open_sizes import varies
from kopt.rules import emitter
from kopt.rules.attention import tilings
from kopt.rules.attention.match import FUSED, Attention, find, keeps_shifts
from kopt.rules.attention.operands import Operand, own_axes
from kopt.rules.draft import Call, Code, Config, Draft, Role
from kopt.rules.linear import as_linear
from kopt.rules.matching import Region, RuleGraph

# The widest heads whose sums fit in registers.
WIDEST_IN_HALVES, _WIDEST = 128, 256
# Offsets within a block are 32-bit, as are row and program numbers.
_MOST_STEP, _MOST_ROWS = 2**22, 2**30
# The keys from which a mask's spans pay: if they are found once, and else in a launch of their own on every call. Data
# is less likely than a weight to hide anything.
_SPANS_IF_KEPT, _SPANS_OF_WEIGHTS, _SPANS_OF_DATA = 65, 256, 512
# Skipping takes a launch too, and a pass over the values.
_SKIPS_FROM = 256


def flash_attention(graph: RuleGraph) -> Iterator[Draft]:
    graph = graph.keeping_tables  # a mask's spans are then found once
    for region, attention in find(graph) if graph.gpu.arch >= 80 else ():
        if (axes := attention.axes) and _supported(region, attention, axes) and not _left_to_vendor(region, attention):
            draft = _draft(region, attention, axes)
            products = [i for i in region.site.nodes if not graph.are_weights(i) and as_linear(graph, i)]
            draft.displaces = {Role.PRODUCT: products}
            yield draft


def _is_scaled(region: Region, attention: Attention) -> bool:
    """Whether the operands need float16 halves. Weights that no softmax bounds could overflow in their own type."""
    dtypes = {region.tensor(x.node).dtype for x in attention.operands[:3]}
    unbounded = "softmax" not in attention.form and attention.dtypes[1] == "float32"
    return len(dtypes) > 1 or "float32" in dtypes or unbounded


def _supported(region: Region, attention: Attention, axes: tuple[int, ...]) -> bool:
    m, n, d, e = attention.sizes
    tensors = [region.tensor(x.node) for x in attention.operands]
    steps = [step for x in tensors for size, step in zip(x.shape[-2:], x.stride[-2:], strict=True) if size > 1]
    result = region.tensor(attention.result.node)
    steps += [result.stride[attention.result.permutation.index(len(result.shape) - i)] for i in (1, 2)]
    small = max(steps) < _MOST_STEP and math.prod(axes) * max(m, n) < _MOST_ROWS
    widest = WIDEST_IN_HALVES if _is_scaled(region, attention) else _WIDEST
    return small and max(d, e) <= widest and 1e-30 < abs(attention.scale) < 1e30


def _left_to_vendor(region: Region, attention: Attention) -> bool:
    """cuDNN overlaps softmax and products, which pays on long rows with nothing to skip and no copy to save.

    Torch prefers cuDNN on Hopper already, so no rule swaps one library kernel for another.
    """
    copies = any(node.name == "clone" for node in region.nodes)
    is_cudnn = "cudnn" in region.nodes[attention.node].name
    return is_cudnn and min(attention.sizes[:2]) > 1024 and not attention.mask and not copies


def _worth_spans(region: Region, attention: Attention, batch: int) -> bool:
    """Few queries are bound by reading the keys and values, which must be read even if they are hidden."""
    mask, (m, n, _, _) = attention.mask, attention.sizes
    if mask is None or attention.causal or m <= tilings.FEW_QUERIES:
        return False
    if mask.operand.node in region.computed_once:
        return n >= _SPANS_IF_KEPT and not varies(n)
    tensor = region.tensor(mask.operand.node)
    shared = any(not own for _, own in mask.operand.factors) or tensor.numel < batch * m * n
    whole_rows = tensor.shape[-1] == n and tensor.stride[-1] != 0
    least = _SPANS_OF_WEIGHTS if mask.operand.node in region.weight_only else _SPANS_OF_DATA
    return n >= least and shared and whole_rows


def _skips(attention: Attention) -> bool:
    """Nothing bounds what other steps make of a score, so after them only a mask that drops it may be skipped."""
    drops = attention.mask is not None and attention.mask.kind == "hide"
    return attention.sizes[1] >= _SKIPS_FROM and (drops or not attention.steps)


def _scales_late(attention: Attention) -> bool:
    """Whether the scale can pass the mask and the maximum. A bias divided by it could overflow."""
    mask, plain = attention.mask, "softmax" in attention.form and not attention.steps and attention.scale > 0
    return plain and (mask is None or (mask.kind != "bias" and -mask.fill < 1e30 * attention.scale))


def _worth_centring(region: Region, attention: Attention) -> bool:
    """Whether a row's result ignores a shift of its scores, and enough rows share the cost of a pass over the keys."""
    absolute = not keeps_shifts(region, attention) or (attention.mask and attention.mask.kind == "replace")
    return "softmax" in attention.form and not absolute and attention.sizes[0] > tilings.FEW_QUERIES


def _heads(region: Region, operand: Operand, axes: tuple[int, ...]) -> str:
    own = _open(region, own_axes(operand.factors, axes), axes)
    return f"by_heads({region.variable(operand.node)}{'.mT' * operand.transposed}, {own})"


def _open(region: Region, own: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """With -1 for the outermost axis, for the same reason and with the same exception as `any_first`."""
    if region.sizes:
        return own
    return tuple(-1 if size > 1 and math.prod(axes[:i]) == 1 else size for i, size in enumerate(own))


def _operands(region: Region, attention: Attention, axes: tuple[int, ...], spans: bool) -> Code:
    """Sets `q`, `k` and `v`, and any `mask` and `spans`."""
    nodes, once = [x.node for x in attention.operands], region.computed_once
    mask, n = attention.mask, attention.sizes[1]
    code = Code(prepare=[region.replay(once.intersection(nodes))], run=[region.replay(set(nodes) - once)])

    def bind(name: str, node: int, expression: str) -> None:
        if node in once:
            code.keep(name, f"{expression}.contiguous()")
        else:
            code.run.append(f"{name} = {expression}")

    for name, operand in zip("qkv", attention.operands, strict=False):
        bind(name, operand.node, _heads(region, operand, axes))
    if mask:
        node = mask.operand.node
        whole_rows = f".expand(-1, -1, -1, -1, {n})" * (node in once and not varies(n))
        bind("mask", node, f"unexpanded({_heads(region, mask.operand, axes)}, 5){whole_rows}")
        if spans and mask.kind == "bias":
            bind("spans", node, "spans_of_bias(mask)")
        elif spans:
            bind(
                "spans", node, f"spans_of_flags({'~' * (not mask.keep)}mask, finite={mask.kind in ('add', 'replace')})"
            )
    return code


def _draft(region: Region, attention: Attention, axes: tuple[int, ...]) -> Draft:
    (m, n, d, e), mask, steps, batch = attention.sizes, attention.mask, attention.steps, math.prod(axes)
    scaled, spans = _is_scaled(region, attention), _worth_spans(region, attention, batch)
    # The fused kernels do not heed the TF32 flag.
    precise = region.nodes[attention.node].name in FUSED or region.environment.precision["matmul"] != "tf32"
    low = precise if scaled else attention.dtypes[1] == "float32"
    centred = {"CENTRE": True} if scaled and _worth_centring(region, attention) else {}
    shares_keys = all(own_axes(x.factors, axes)[2] == 1 for x in (attention.k, attention.v))
    packs = m == 1 and axes[2] > 1 and shares_keys and not steps and not attention.causal
    hook = emitter.emit(region, "epilogue", steps[:1], steps[1], (batch, m, n)) if steps else emitter.no_epilogue()

    heads, rows = (batch // axes[2], axes[2]) if packs else (batch, m)
    side_bytes = 4 * len(hook.operands) + (0 if mask is None else 4 if mask.kind == "bias" else 1)
    skips = spans and _skips(attention)
    work = tilings.Work(heads, rows, n, d, e, scaled, low, "softmax" in attention.form, skips, side_bytes)
    configs: list[Config] = list(tilings.configs(work, region.gpu))
    flags = {"CAUSAL": attention.causal, "STEPS": steps, "LATE": _scales_late(attention), "PACK": packs}
    settings: dict[str, object] = {"FORM": attention.form, "SCALE": float(attention.scale), "SCALED": scaled}
    settings |= {name: True for name, value in flags.items() if value}
    settings |= {"MASK": mask.kind, "FILL": mask.fill, "KEEP": mask.keep} if mask else {}
    if scaled and not low:  # the configs choose the precision, so that three products can stand in if one fails gate 2
        finer = tilings.configs(structs.replace(work, low=True), region.gpu)[0] | {"LOW": True} | centred
        configs = [*({**config, "LOW": False} for config in configs), finer]
    else:
        settings |= {"LOW": low, **centred}

    result, tensor = attention.result, region.tensor(attention.result.node)
    order = [result.permutation[i] for i in sorted(range(len(tensor.shape)), key=lambda i: -tensor.stride[i])]
    given = _open(region, own_axes(attention.q.factors, axes), axes)
    full = tuple(-1 if own < 0 else size for own, size in zip(given, axes, strict=True))
    arguments = ["q, k, v", full, result.batch[1:], order, f"torch.{tensor.dtype}", hook.arguments]
    arguments += ["mask"] * bool(mask) + ["spans"] * spans + [f"{name}={value!r}" for name, value in settings.items()]
    draft = Draft(
        region,
        f"attention of {batch} heads, {m}x{n}x{d}, in one kernel" + " on float16 tensor cores" * scaled,
        kernels=["attention.kernels.flash"],
        hooks=[hook],
        configs=configs,
        beats_floor=mask is not None,  # skipping what a mask hides is less work than the region states
    )
    draft.add(_operands(region, attention, axes, spans))
    draft.run += [Call("attend", [*arguments, "**config"], "out"), f"return out.permute{result.permutation}"]
    return draft
