"""Attention as one kernel, which keeps the scores on the chip."""

import math
from collections.abc import Iterator

from msgspec import structs

from kopt.graph.open_sizes import varies
from kopt.rules import emitter
from kopt.rules.attention import inputs, skipping, tilings
from kopt.rules.attention.match import FUSED, Attention, find, keeps_shifts
from kopt.rules.attention.operands import own_axes
from kopt.rules.draft import Call, Config, Draft, Hook, Role
from kopt.rules.linear import as_linear
from kopt.rules.matching import Region, RuleGraph

# The widest heads whose sums fit in registers.
WIDEST_IN_HALVES, WIDEST = 128, 256
# Offsets within a block are 32-bit, as are row and program numbers.
_MOST_STEP, _MOST_ROWS = 2**22, 2**30
# Its error then stays below float16's rounding of a weight.
_MOST_QUICK_CAP = 128


def flash_attention(graph: RuleGraph) -> Iterator[Draft]:
    graph = graph.keeping_tables  # a mask's spans are then found once
    for region, attention in find(graph) if graph.gpu.arch >= 80 else ():
        if (axes := attention.axes) and supported(region, attention, axes) and not _left_to_vendor(region, attention):
            draft = draft_of(region, attention, axes)
            products = [i for i in region.site.nodes if not graph.are_weights(i) and as_linear(graph, i)]
            draft.displaces = {Role.PRODUCT: products}
            yield draft


def _is_scaled(region: Region, attention: Attention) -> bool:
    """Whether the operands need float16 halves. Weights that no softmax bounds could overflow in their own type."""
    dtypes = {region.tensor(x.node).dtype for x in attention.operands[:3]}
    unbounded = "softmax" not in attention.form and attention.dtypes[1] == "float32"
    return len(dtypes) > 1 or "float32" in dtypes or unbounded


def supported(region: Region, attention: Attention, axes: tuple[int, ...]) -> bool:
    m, n, d, e = attention.sizes
    tensors = [region.tensor(x.node) for x in attention.operands]
    steps = [step for x in tensors for size, step in zip(x.shape[-2:], x.stride[-2:], strict=True) if size > 1]
    result = region.tensor(attention.result.node)
    steps += [result.stride[attention.result.permutation.index(len(result.shape) - i)] for i in (1, 2)]
    small = max(steps) < _MOST_STEP and math.prod(axes) * max(m, n) < _MOST_ROWS
    widest = WIDEST_IN_HALVES if _is_scaled(region, attention) else WIDEST
    return small and max(d, e) <= widest and 1e-30 < abs(attention.scale) < 1e30


def is_cudnns(region: Region, attention: Attention) -> bool:
    """Whether the graph already calls cuDNN, with no mask and no copies."""
    copies = any(node.name == "clone" for node in region.nodes)
    return "cudnn" in region.nodes[attention.node].name and not attention.mask and not copies


def _left_to_vendor(region: Region, attention: Attention) -> bool:
    """cuDNN overlaps softmax and products, which pays on long rows with nothing to skip and no copy to save."""
    return is_cudnns(region, attention) and min(attention.sizes[:2]) > 1024


def _scales_late(attention: Attention) -> bool:
    """Whether the scale can pass the mask and the maximum. A bias divided by it could overflow."""
    mask, plain = attention.mask, "softmax" in attention.form and not attention.steps and attention.scale > 0
    return plain and (mask is None or (mask.kind != "bias" and not mask.bias and -mask.fill < 1e30 * attention.scale))


def _worth_centring(region: Region, attention: Attention) -> bool:
    """Whether a row's result ignores a shift of its scores, and enough rows share the cost of a pass over the keys."""
    absolute = not keeps_shifts(region, attention) or (attention.mask and attention.mask.kind == "replace")
    return "softmax" in attention.form and not (absolute or attention.sink) and attention.sizes[0] > tilings.FEW_QUERIES


def _epilogue(region: Region, attention: Attention, batch: int, exact: bool) -> Hook:
    """A soft cap needs its error small only beside 1, so an exponential serves. It is under 2**-20 of the cap."""
    steps, cap = attention.steps, attention.cap
    if cap and not exact and "softmax" in attention.form and abs(cap) <= _MOST_QUICK_CAP:
        hook, root = emitter.no_epilogue(), f"root = tl.rsqrt(tl.exp2(v0 * {2 / math.log(2)}) + 1.0)"
        hook.functions[0] = structs.replace(hook.functions[0], body=[root, f"return {cap} - {2 * cap} * root * root"])
        return hook
    shape = (batch, *attention.sizes[:2])
    return emitter.emit(region, "epilogue", steps[:1], steps[1], shape) if steps else emitter.no_epilogue()


def draft_of(region: Region, attention: Attention, axes: tuple[int, ...], expect: str = "") -> Draft:
    """With `expect`, it only repairs `out`: a library's answer for a mask that is "causal" or "open"."""
    (m, n, d, e), mask, steps, batch = attention.sizes, attention.mask, attention.steps, math.prod(axes)
    scaled, surveys = _is_scaled(region, attention), bool(expect) or skipping.worth_surveying(region, attention, batch)
    # The fused kernels do not heed the TF32 flag.
    precise = region.nodes[attention.node].name in FUSED or region.environment.precision["matmul"] != "tf32"
    low = precise if scaled else attention.dtypes[1] == "float32"
    centred = {"CENTRE": True} if scaled and _worth_centring(region, attention) else {}
    shares_keys = all(own_axes(x.factors, axes)[2] == 1 for x in (attention.k, attention.v))
    packs = m == 1 and axes[2] > 1 and shares_keys and not steps and not attention.causal
    hook = _epilogue(region, attention, batch, scaled or low)
    code, given = inputs.bound(region, attention, axes, surveys, expect)

    heads, rows = (batch // axes[2], axes[2]) if packs else (batch, m)
    side_bytes = 4 * len(hook.operands) + inputs.bytes_per_score(region, attention, surveys)
    skips = bool(expect) or (surveys and skipping.can_skip(attention))
    work = tilings.Work(heads, rows, n, d, e, scaled, low, "softmax" in attention.form, skips, side_bytes)
    configs: list[Config] = list(tilings.configs(work, region.gpu))
    flags = {"CAUSAL": attention.causal, "STEPS": steps, "LATE": _scales_late(attention), "PACK": packs}
    # For other tensor cores than Hopper's, a branch between the products makes Triton share each row among warps.
    flags["BRANCH"] = surveys and not scaled and region.gpu.arch == 90
    settings: dict[str, object] = {"FORM": attention.form, "SCALE": float(attention.scale), "SCALED": scaled}
    settings |= {name: True for name, value in flags.items() if value}
    settings |= {"MASK": mask.kind, "FILL": mask.fill, "KEEP": mask.keep} if mask else {}
    settings |= skipping.bounds(region, attention, bool(expect)) if skips else {}
    if (skips or attention.causal) and m > tilings.FEW_QUERIES:
        settings["TOGETHER"] = tilings.heads_together(work, region.gpu) * (axes[2] if shares_keys else 1)
    if scaled and not low:  # the configs choose the precision, so that three products can stand in if one fails gate 2
        finer = tilings.configs(structs.replace(work, low=True), region.gpu)[0] | {"LOW": True} | centred
        configs = [*({**config, "LOW": False} for config in configs), finer]
    else:
        settings |= {"LOW": low, **centred}

    result, tensor = attention.result, region.tensor(attention.result.node)
    order = [result.permutation[i] for i in sorted(range(len(tensor.shape)), key=lambda i: -tensor.stride[i])]
    queries = inputs.open_axes(region, attention.q, axes)
    full = tuple(-1 if own < 0 else size for own, size in zip(queries, axes, strict=True))
    arguments = ["q, k, v", full, result.batch[1:], order, f"torch.{tensor.dtype}", hook.arguments]
    arguments += given + ["given=out"] * bool(expect) + [f"{name}={value!r}" for name, value in settings.items()]
    draft = Draft(
        region,
        f"attention of {batch} heads, {m}x{n}x{d}, in one kernel" + " on float16 tensor cores" * scaled,
        kernels=["attention.kernels.flash"],
        hooks=[hook],
        configs=configs,
        spatial_varies=varies(*(region.tensor(x.node).stride[-2:] for x in (attention.k, attention.v))),
        beats_floor=mask is not None,  # skipping what a mask hides is less work than the region states
    )
    draft.add(code)
    draft.run += [Call("attend", [*arguments, "**config"], "out"), f"return out.permute{result.permutation}"]
    return draft
