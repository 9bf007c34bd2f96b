"""What a bundle covers, in its user's terms."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kopt.bundle.calls import is_mask
from kopt.bundle.differences import name_of
from kopt.bundle.schema import CoveredCall


def call_name(call: CoveredCall) -> str:
    """Its entry point, and for a call with a cache, whether that is still empty."""
    cached = [x for x in call.arguments if x.inner and re.search("cache|past", x.path)]
    stage = ("decode" if any(x.tensor and len(x.tensor.shape) > 2 for x in cached) else "prompt") if cached else ""
    return " ".join(filter(None, (call.entry, stage))) or "forward"


def coverage(calls: Sequence[CoveredCall]) -> list[str]:
    """A line for each range, such as `decode: batch 1 to 8, cache 64 to 576`."""
    masks: dict[str, set[bool]] = defaultdict(set)
    for call in calls:
        masked = any(x.tensor and is_mask(x.path) for x in call.arguments)
        masks[f"{call_name(call)}: {_sizes(call)}"].add(masked)
    return [line + ", with or without a mask" * (len(found) > 1) for line, found in masks.items()]


def _sizes(call: CoveredCall) -> str:
    if call.bounds:
        return ", ".join(f"{bound.name} {bound.min} to {bound.max}" for bound in call.bounds)
    tensors = [(x.path, x.tensor) for x in call.arguments if x.tensor and x.tensor.shape and not is_mask(x.path)]
    return "only " + (
        ", ".join(f"{name_of(path)} {list(x.shape)}" for path, x in tensors[:2]) or "the workload's arguments"
    )
