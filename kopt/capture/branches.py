"""Finding the sizes in a workload's range at which the model takes a branch that no trace has taken yet."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from kopt._torch.building.size_guards import Guard
from kopt.bundle.sizes import Sizes, evaluate
from kopt.capture.groups import Group
from kopt.capture.recording import NUMBER, Slot

_MOST_BETWEEN = 8192  # two recorded calls. Further apart, as for the samples of a clip, some sizes are skipped.


def untraced_sizes(group: Group, guards: Sequence[Guard]) -> Iterator[Sizes]:
    """The recorded sizes, and then those in between, that pass none of the guards. Those may grow meanwhile.

    Other sizes within the bounds may be no call at all, such as a window that is longer than its cache.
    """
    names = [bound.name for bound in group.range.bounds]
    gated = sorted(tuple(map(sizes.__getitem__, names)) for sizes, _ in group.points)
    rows = sorted({*_recorded(group), *gated[-1:]})  # which `dynamic_shapes` may have made larger
    for row in itertools.chain(rows, *itertools.starmap(_between, itertools.pairwise(rows))):
        sizes = dict(zip(names, row, strict=True))
        if not any(holds(functools.partial(evaluate, sizes=sizes)) for holds in guards):
            yield sizes


def _recorded(group: Group) -> set[tuple[int, ...]]:
    """Each call's value of each dimension."""
    assert group.kind
    slots: dict[object, Slot] = {}
    for argument in group.range.arguments:
        axes = enumerate(argument.tensor.shape) if argument.tensor else [(NUMBER, argument.size)]
        slots |= {size: Slot(argument.path, axis) for axis, size in axes}
    places = [group.kind.slots.index(slots[bound.name]) for bound in group.range.bounds]
    return {tuple(row[i] for i in places) for row in group.kind.rows}


def _between(low: Sequence[int], high: Sequence[int]) -> Iterator[tuple[int, ...]]:
    steps = max(abs(b - a) for a, b in zip(low, high, strict=True))
    for step in range(1, steps, -(-steps // _MOST_BETWEEN) | 1):
        yield tuple(a + round((b - a) * step / steps) for a, b in zip(low, high, strict=True))
