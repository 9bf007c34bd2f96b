"""When attention's mask is worth a survey, and when what it hides may be skipped."""

from kopt.graph.open_sizes import varies
from kopt.rules.attention import tilings
from kopt.rules.attention.masks import Mask
from kopt.rules.attention.match import Attention
from kopt.rules.matching import Region

# The keys from which a survey pays if it is made once, and if it takes a launch in every call.
_KEYS_IF_KEPT, _KEYS = 65, 256
# Data is less likely than a weight to hide anything. So its rows must be longer, or packing it must serve many scores.
_KEYS_OF_DATA, _SCORES_OF_DATA = 512, 2**23
# Skipping takes a launch too, and a pass over the values.
_SKIPS_FROM = 256
# How far a mask of -inf is taken to lower a score. That leaves room for a sum that must not overflow.
_WIDEST_GAP = 9e29
# A library kernel may round the largest score as it scales it. Up to here, that cannot make a weight overflow.
_LIBRARY_GAP = 1e8


def worth_surveying(region: Region, attention: Attention, batch: int) -> bool:
    """Few queries are bound by reading the keys and values, which must be read even if they are hidden."""
    mask, (m, n, _, _) = attention.mask, attention.sizes
    if mask is None or attention.causal or m <= tilings.FEW_QUERIES or (mask.bias and mask.kind == "bias"):
        return False
    if mask.operand.node in region.computed_once:
        return n >= _KEYS_IF_KEPT and not varies(n)
    tensor = region.tensor(mask.operand.node)
    shared = any(not own for _, own in mask.operand.factors) or tensor.numel < batch * m * n
    whole_rows = tensor.shape[-1] == n and tensor.stride[-1] != 0
    packs_much = mask.kind != "bias" and tensor.shape[-2:] == (m, n) and batch * m * n >= _SCORES_OF_DATA
    least = _KEYS if packs_much or mask.operand.node in region.weight_only else _KEYS_OF_DATA
    return n >= least and shared and whole_rows


def can_skip(attention: Attention) -> bool:
    """Nothing bounds what other steps than a soft cap make of a score. After them, the mask must drop it."""
    if (mask := attention.mask) is None or mask.bias:
        return False
    return attention.sizes[1] >= _SKIPS_FROM and (mask.kind == "hide" or not attention.steps or bool(attention.cap))


def depth(region: Region, mask: Mask) -> float:
    """The value from which down a bias hides a key."""
    return -6e4 if region.tensor(mask.operand.node).dtype == "float16" else -1e30


def bounds(region: Region, attention: Attention, of_library: bool) -> dict[str, float]:
    """The GAIN and the GAP of `may_skip`. No soft cap is steeper than at 0."""
    gap, mask = _WIDEST_GAP, attention.mask
    if mask and mask.kind == "hide" and not of_library:
        return {}
    if mask and mask.kind in ("add", "replace", "bias"):
        gap = -0.875 * depth(region, mask) if mask.kind == "bias" else -mask.fill
    gain = abs(attention.scale * (attention.cap or 1.0))
    return {"GAIN": gain, "GAP": min(gap, _LIBRARY_GAP) if of_library else gap}
