"""From the sizes of recorded calls to ranges: which sizes vary, which follow from others, and between what bounds."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kopt.bundle.calls import is_mask
from kopt.bundle.schema import Bound
from kopt.bundle.sizes import MAX_DIMENSIONS, evaluate, times
from kopt.capture.recording import NUMBER, Kind, Slot, gaps, outline
from kopt.capture.schema import Range
from kopt.runtime.signature import leaves_of

# A slot's value in each recorded row that has it, by the number of the kind and of the row.
Column = dict[tuple[int, int], int]


class NoRange(Exception):
    """Why calls cannot be served by one graph, as a clause."""


@dataclass
class _Dimension:
    column: Column
    slots: list[Slot] = field(default_factory=list)


def families(kinds: Sequence[Kind]) -> list[list[Kind]]:
    """Kinds that differ only in having a mask. They share their ranges, since any request may need padding or none."""
    found: dict[object, list[Kind]] = defaultdict(list)
    for kind in kinds:
        others = (outline(argument) for argument in kind.first if not is_mask(argument.path))
        found[kind.entry, kind.mode, gaps(kind.first), *others].append(kind)
    return list(found.values())


def infer_ranges(family: Sequence[Kind]) -> list[Range]:
    """One for each kind. It has no bounds if nothing varies."""
    columns: dict[Slot, Column] = defaultdict(dict)
    for number, kind in enumerate(family):
        for i, row in enumerate(kind.rows):
            for slot, value in zip(kind.slots, row, strict=True):
                columns[slot][number, i] = value
    meanings, dimensions = _explain_sizes(family, columns)
    names = _names(dimensions)
    bounds = [
        Bound(name, min(x.column.values()), max(x.column.values())) for name, x in zip(names, dimensions, strict=True)
    ]
    by_name = {name: x.column for name, x in zip(names, dimensions, strict=True)}
    ranges = []
    for number, kind in enumerate(family):
        sizes = {slot: _named(meanings[slot], names) for slot in kind.slots if not slot.is_stride}
        rows = [{name: x[number, i] for name, x in by_name.items() if (number, i) in x} for i in range(len(kind.rows))]
        sizes |= _explain_strides(kind, sizes, rows)
        used = tuple(bound for bound in bounds if bound.name in sizes.values())
        ranges.append(Range(kind.arguments([sizes[slot] for slot in kind.slots]), used, kind.entry))
    return ranges


def _explain_sizes(
    family: Sequence[Kind], columns: dict[Slot, Column]
) -> tuple[dict[Slot, int | str], list[_Dimension]]:
    """Each size as a number, or as an expression over the dimensions d0, d1 and so on.

    The main input and the state in an object have dimensions of their own, even where the workload moved them in step:
    a cache's length is the prompt's plus what the request asks for. Other sizes, such as a mask's, may follow.
    """
    everywhere = sum(len(kind.rows) for kind in family)
    inner = {argument.path for kind in family for argument in kind.first if argument.inner}
    main = _main_input(family[0])
    meanings: dict[Slot, int | str] = {}
    dimensions: list[_Dimension] = []

    def rank(slot: Slot) -> tuple[bool, ...]:
        return len(columns[slot]) < everywhere, slot.path != main, slot.path not in inner, slot.axis == NUMBER

    for slot in sorted((slot for slot in columns if not slot.is_stride), key=rank):
        column = columns[slot]
        varies, first = len(set(column.values())) > 1, next(iter(column.values()))
        known = {f"d{i}": x for i, x in enumerate(dimensions) if x.column.keys() >= column.keys()}
        # A mask that only some calls have may be the same in all of those, and yet follow a dimension.
        may_follow = varies or (len(column) < everywhere and (first > 1 or slot.axis == 0))
        equal = [name for name, x in known.items() if column.items() <= x.column.items()] if may_follow else []
        if equal:
            meanings[slot] = name = min(equal, key=lambda x: any(s.path == slot.path for s in known[x].slots))
            known[name].slots.append(slot)
        elif may_follow and slot.path not in (main, *inner) and (found := _formula(column, known, varies)):
            meanings[slot] = found
        elif varies:
            meanings[slot] = f"d{len(dimensions)}"
            dimensions.append(_Dimension(column, [slot]))
        else:
            meanings[slot] = first
    if len(dimensions) > MAX_DIMENSIONS:
        where = ", ".join(dict.fromkeys(x.slots[0].path for x in dimensions[:8]))
        raise NoRange(f"{len(dimensions)} sizes vary apart (in {where}), and a range holds at most {MAX_DIMENSIONS}")
    return meanings, dimensions


def _main_input(kind: Kind) -> str | None:
    """The path of the first tensor that the caller gave, masks aside."""
    call = kind.calls[0]
    order = [*map(str, range(len(call.args))), *call.kwargs]
    paths = [(inner, path) for path, x, inner in leaves_of(call.args, call.kwargs) if getattr(x, "ndim", 0)]
    ranked = ((is_mask(path), inner, order.index(path.partition(".")[0]), path) for inner, path in paths)
    return min(ranked, default=(None,))[-1]


def _formula(column: Column, known: dict[str, _Dimension], varies: bool) -> str | None:
    """The simplest that fits. Any offset fits a single value, so that takes only an offset of 1."""
    pairs = list(itertools.combinations(known, 2))
    fitting = []
    for text in (*known, *map("+".join, pairs), *map("*".join, pairs)):
        base = {row: evaluate(text, {name: x.column[row] for name, x in known.items()}) for row in column}
        row = next(iter(column))
        offset, factor = column[row] - base[row], column[row] // base[row]
        if all(column[x] == base[x] + offset for x in column) and (abs(offset) <= 1 or (varies and text in known)):
            fitting.append((abs(offset) > 1, f"{text}+{offset}" if offset else text))
        elif varies and text in known and all(column[x] == base[x] * factor for x in column):
            fitting.append((True, f"{factor}*{text}"))
    return min(fitting, key=lambda pair: pair[0], default=(None,))[-1]


def _named(meaning: int | str, names: Sequence[str]) -> int | str:
    return re.sub(r"d(\d)", lambda found: names[int(found[1])], meaning) if isinstance(meaning, str) else meaning


def _names(dimensions: Sequence[_Dimension]) -> list[str]:
    """In the user's terms, as far as the arguments' names tell."""
    names: list[str] = []
    for dimension in dimensions:
        first, paths = dimension.slots[0], " ".join(slot.path for slot in dimension.slots)
        last = first.path.rpartition(".")[2]
        if first.axis == 0 and "batch" not in names:
            name = "batch"
        elif re.search("encoder|cross", paths):
            name = "source"
        elif first.axis == NUMBER and "cache" not in last:
            name = last[:40] if last.isascii() and last.isidentifier() else "number"
        elif "." in first.path and re.search("cache|past", first.path):
            name = "cache"
        else:
            name = "length"
        names.append(next(x for x in (name, *(f"{name}{i}" for i in range(2, 6))) if x not in names))
    return names


def _explain_strides(kind: Kind, sizes: dict[Slot, int | str], rows: Sequence[dict[str, int]]) -> dict[Slot, int | str]:
    recorded = dict(zip(kind.slots, zip(*kind.rows, strict=True), strict=True))
    strides: dict[Slot, int | str] = {}
    for argument in (argument for argument in kind.first if argument.tensor):
        axes = [Slot(argument.path, axis) for axis in range(len(argument.tensor.shape))]  # type: ignore[union-attr]
        # The stride along a size of 1 says nothing.
        seen = {
            slot: [
                (row, step) for row, n, step in zip(rows, recorded[slot], recorded[_stride(slot)], strict=True) if n > 1
            ]
            for slot in axes
        }
        if not any(isinstance(sizes[slot], str) or len({step for _, step in seen[slot]}) > 1 for slot in axes):
            strides |= {_stride(slot): recorded[_stride(slot)][0] for slot in axes}
            continue
        for slot in axes:
            options = _stride_options(slot, axes, sizes, seen[slot])
            found = next((x for x in options if all(evaluate(x, row) == step for row, step in seen[slot])), None)
            if found is None:
                raise NoRange(f"the strides of {argument.path} do not follow from its sizes")
            strides[_stride(slot)] = found
    return strides


def _stride_options(
    slot: Slot, axes: Sequence[Slot], sizes: dict[Slot, int | str], seen: Sequence[tuple[dict[str, int], int]]
) -> Iterator[int | str]:
    """A contiguous tensor's, then a dense one's in any order of axes, then a slice's of a wider tensor."""
    others = [other for other in axes if other != slot]
    subsets = (some for count in reversed(range(len(axes))) for some in itertools.combinations(others, count))
    for inside in itertools.chain([axes[slot.axis + 1 :]], subsets):
        yield _product([sizes[other] for other in inside])
    row, step = seen[0]
    yield step
    for meaning in dict.fromkeys(x for x in sizes.values() if isinstance(x, str)):
        yield times(step // evaluate(meaning, row), meaning)


def _product(factors: Sequence[int | str]) -> int | str:
    result: int | str = math.prod(x for x in factors if isinstance(x, int))
    for factor in (x for x in factors if isinstance(x, str)):
        result = times(result, factor)
    return result


def _stride(slot: Slot) -> Slot:
    return slot._replace(is_stride=True)
