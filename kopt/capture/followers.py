"""The sizes that must change with a declared dimension, though `dynamic_shapes` does not name them.

A cache that is passed along holds the batch size too. Sizes that equal the dimension's in the example are suspects, and
the model decides which of them follow it: it fails on a call where the wrong ones do.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import structs

from kopt.bundle.schema import Argument, Bound
from kopt.bundle.sizes import Sizes, sizes_of, within
from kopt.capture.dynamic_shapes import opened
from kopt.capture.listing import listed_arguments
from kopt.capture.recording import NUMBER, Slot, sizes_in
from kopt.capture.schema import Range
from kopt.runtime.resizing import resized
from kopt.spec import Call

_MOST_TRIES = 64


def with_followers(found: Range, new: Sequence[Bound], call: Call, runs: Callable[[Call], bool], inner: bool) -> Range:
    """For the dimensions that are `new`. With `inner`, only sizes inside objects are suspects."""
    example = listed_arguments(call, scalars=True)
    sizes = sizes_of(found.arguments, example) or {}
    for bound in new:
        suspects = _suspects(found, example, bound.name, sizes[bound.name], inner)
        others = [sizes | {bound.name: x} for x in (sizes[bound.name] + 1, sizes[bound.name] - 1) if x > 1]
        found = _following(found, bound.name, suspects, example, lambda x, at=others: _runs_at(x, at, call, runs))  # type: ignore[misc]
    return found


def _runs_at(found: Range, points: Sequence[Sizes], call: Call, runs: Callable[[Call], bool]) -> bool:
    inside = [x for x in points if within(found.bounds, x)]
    return all(runs(resized(call, found.arguments, sizes)) for sizes in inside)


def _suspects(found: Range, example: Sequence[Argument], name: str, size: int, inner: bool) -> list[list[Slot]]:
    """The same slot in all of a cache's layers is one suspect. Many axes have size 1, so then only the first is."""
    pattern = {argument.path: argument for argument in found.arguments}
    leads = any(x.tensor and x.tensor.shape[:1] == (name,) for x in found.arguments)
    alike: dict[object, list[Slot]] = defaultdict(list)
    for slot, value in sizes_in(example):
        argument = pattern.get(slot.path, Argument(slot.path, inner=True))
        meaning = argument.tensor.shape[slot.axis] if argument.tensor else argument.size
        is_free = not (slot.is_stride or isinstance(meaning, str)) and (argument.inner or not inner)
        if is_free and value == size and (size > 1 or (leads and (slot.axis == 0 or "batch" in slot.path))):
            alike[re.sub(r"\.\d+", "", slot.path), slot.axis].append(slot)
    return list(alike.values())


def _following(
    found: Range, name: str, suspects: list[list[Slot]], example: Sequence[Argument], runs: Callable[[Range], bool]
) -> Range:
    """As many tensors' axes as the model takes. If it refuses one, a number follows only where it must."""
    numbers = [slots for slots in suspects if slots[0].axis == NUMBER]
    axes = [slots for slots in suspects if slots not in numbers]
    subsets = (some for count in reversed(range(len(axes) + 1)) for some in itertools.combinations(axes, count))

    def tied(chosen: Collection[list[Slot]]) -> Range:
        unsure = {slot.path for slots in numbers if slots not in chosen for slot in slots}
        return with_names(found, {slot: name for slots in chosen for slot in slots}, example, unsure)

    for some in itertools.islice(subsets, _MOST_TRIES) if suspects else ():
        chosen = [*some, *numbers]
        if runs(tied(chosen)):
            for number in numbers if len(some) < len(axes) else ():
                without = [slots for slots in chosen if slots is not number]
                chosen = without if runs(tied(without)) else chosen
            return tied(chosen)
    return found


def with_names(
    found: Range, names: Mapping[Slot, str], example: Sequence[Argument], unsure: Collection[str] = ()
) -> Range:
    """With these slots open, and without the inner numbers that are `unsure`."""
    pattern = {argument.path: argument for argument in found.arguments}
    axes: dict[str, dict[int, str]] = defaultdict(dict)
    for slot, name in names.items():
        axes[slot.path][slot.axis] = name
    for argument in (argument for argument in example if argument.path in axes):
        if tensor := pattern.get(argument.path, argument).tensor:
            before = {axis: size for axis, size in enumerate(tensor.shape) if isinstance(size, str)}
            pattern[argument.path] = opened(argument, before | axes[argument.path])
        else:
            pattern[argument.path] = Argument(argument.path, size=axes[argument.path][NUMBER], inner=argument.inner)
    kept = (x for x in pattern.values() if not (x.inner and x.path in unsure))
    return structs.replace(found, arguments=tuple(kept))
