"""Calls whose dimensions are names with bounds: their expressions, the calls that they admit, and where to gate."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kopt.bundle.schema import Argument, Bound, TensorType

Sizes = dict[str, int]
Fact = tuple[int | str, int | str]  # an expression, and the value that a call gives it

MAX_DIMENSIONS = 4
# `run` is given the size of the dimension `batch` if it takes the keyword `size_batch`.
SIZE_PREFIX = "size_"
_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
_FACTOR = rf"(?:{_NAME}|-?[0-9]{{1,18}})"
_TERM = rf"{_FACTOR}(?:\*{_FACTOR}){{0,15}}"
_EXPRESSION = re.compile(rf"{_TERM}(?:\+{_TERM}){{0,15}}")
_ROUND = 16


@functools.lru_cache(maxsize=1024)
def terms(expression: int | str) -> tuple[tuple[int, tuple[str, ...]], ...]:
    """A sum of products, such as `768*length+1`, as each term's number and names. Raises ValueError for all else."""
    if not _EXPRESSION.fullmatch(text := str(expression)):
        raise ValueError(f"{text[:80]!r} is not a sum of products of names and whole numbers")
    found = []
    for factors in (term.split("*") for term in text.split("+")):
        names = tuple(factor for factor in factors if factor.isidentifier())
        found.append((math.prod(int(factor) for factor in factors if factor not in names), names))
    return tuple(found)


def evaluate(expression: int | str, sizes: Mapping[str, Any]) -> Any:
    return sum(math.prod((sizes[name] for name in names), start=number) for number, names in terms(expression))


def times(left: int | str, right: int | str) -> int | str:
    products = [(a * b, sorted(x + y)) for a, x in terms(left) for b, y in terms(right)]
    if not any(names for _, names in products):
        return sum(number for number, _ in products)
    return "+".join("*".join([str(number)] * (number != 1 or not names) + names) for number, names in products)


def agree(arguments: Sequence[Argument], bounds: Sequence[Bound]) -> bool:
    """Whether the bounds are sound, and name just the dimensions that the arguments use. Raises what `terms` does."""
    names = {bound.name for bound in bounds}
    sizes = {size for x in arguments for size in (x.tensor.shape if x.tensor else (x.size or 0,))}
    strides = {step for x in arguments if x.tensor for step in x.tensor.stride}
    used = {name for size in sizes | strides if isinstance(size, str) for _, some in terms(size) for name in some}
    named = used == names and names <= sizes
    return named and len(names) == len(bounds) <= MAX_DIMENSIONS and all(1 <= b.min <= b.max for b in bounds)


def sizes_of(pattern: Sequence[Argument], call: Sequence[Argument]) -> Sizes | None:
    """The sizes at which `pattern` is this call, whatever their bounds; None if there are none."""
    given = {argument.path: argument for argument in call}
    facts: list[Fact] = []
    for wanted in pattern:
        if (found := given.pop(wanted.path, None)) is None or (more := facts_of(wanted, found)) is None:
            return None
        facts += more
    if unlisted(pattern, given.values()):
        return None
    sizes = named_sizes(facts)
    return sizes if all(evaluate(expression, sizes) == value for expression, value in set(facts)) else None


def covered_sizes(pattern: Sequence[Argument], bounds: Sequence[Bound], call: Sequence[Argument]) -> Sizes | None:
    """`sizes_of`, if they lie within the bounds."""
    sizes = sizes_of(pattern, call)
    return sizes if sizes is not None and within(bounds, sizes) else None


def precedence(pattern: Sequence[Argument], bounds: Sequence[Bound]) -> tuple[bool, int]:
    """A call may fit several: fixed shapes come before a range, and a filled cache before one that lists nothing."""
    return bool(bounds), -len(pattern)


def layout_at(tensor: TensorType, sizes: Sizes) -> tuple[list[int], list[int]]:
    """Its shape and its strides."""
    return [evaluate(x, sizes) for x in tensor.shape], [evaluate(x, sizes) for x in tensor.stride]


def unlisted(pattern: Sequence[Argument], call: Iterable[Argument]) -> list[Argument]:
    """The call's leaves that the pattern lacks, but for those inside an object or below a leaf of the pattern's."""
    paths = {argument.path for argument in pattern}
    others = [x for x in call if not (x.inner or x.path in paths)]
    return [x for x in others if not any(x.path.startswith(f"{path}.") for path in paths)]


def facts_of(wanted: Argument, found: Argument) -> list[Fact] | None:
    """What must hold for the two to be the same. None if they differ in more than sizes."""
    if wanted.size:
        return [(wanted.size, int(found.value))] if found.value and found.value.isdigit() else None
    a, b = wanted.tensor, found.tensor
    if not (a and b):
        return [] if (a, wanted.value) == (b, found.value) else None
    if (a.dtype, a.device, len(a.shape)) != (b.dtype, b.device, len(b.shape)):
        return None
    strides = (fact for *fact, size in zip(a.stride, b.stride, b.shape, strict=True) if size != 1)
    return [*zip(a.shape, b.shape, strict=True), *((step, value) for step, value in strides)]


def named_sizes(facts: Iterable[Fact]) -> Sizes:
    """Each name's first value. A tensor's shape comes before its strides."""
    sizes: dict[str, Any] = {}
    for name, value in facts:
        if isinstance(name, str) and name.isidentifier():
            sizes.setdefault(name, value)
    return sizes


def within(bounds: Sequence[Bound], sizes: Sizes) -> bool:
    return all(bound.min <= sizes[bound.name] <= bound.max for bound in bounds)


def samples(bounds: Sequence[Bound], example: Sizes) -> list[Sizes]:
    """The example, then from the largest down: every corner, and odd and round sizes along the diagonal.

    torch compiles a size of 1 apart, so each of those is also taken with every mix of the dimensions that can be 1.
    """
    points = list(itertools.product(*((_least(bound), bound.max) for bound in bounds)))
    for share in (0.0, 0.5, 1.0):
        points.append(tuple(_odd(bound, share) for bound in bounds))
    points += [tuple(_round(bound, share) for bound in bounds) for share in (0.5, 1.0)]
    mixes = (
        itertools.product(*({size, 1 if b.min == 1 else size} for size, b in zip(p, bounds, strict=True)))
        for p in points
    )
    ordered = sorted(set(itertools.chain(*mixes)), key=lambda point: (-math.prod(point), point))
    found = [{bound.name: size for bound, size in zip(bounds, point, strict=True)} for point in ordered]
    return [example, *(sizes for sizes in found if sizes != example)]


def describe(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _least(bound: Bound) -> int:
    return min(max(bound.min, 2), bound.max)


def _between(bound: Bound, share: float) -> int:
    return round(_least(bound) * (bound.max / _least(bound)) ** share)


def _odd(bound: Bound, share: float) -> int:
    size = _between(bound, share) | 1
    return size if size <= bound.max else max(size - 2, _least(bound))


def _round(bound: Bound, share: float) -> int:
    """Below the upper bound, which a model may treat apart, as when it slices a table of that length."""
    size = (_between(bound, share) - 1) // _ROUND * _ROUND
    return size if size >= _least(bound) else _odd(bound, share)
