"""Calls whose dimensions are names with bounds: their expressions, the calls that they admit, and where to gate."""

import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kopt.bundle.schema import Argument, Bound, TensorType

Sizes = dict[str, int]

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


def agree(tensors: Sequence[TensorType], bounds: Sequence[Bound]) -> bool:
    """Whether the bounds are sound, and name just the dimensions that the tensors use. Raises what `terms` does."""
    names = {bound.name for bound in bounds}
    used = {name for x in tensors for size in (*x.shape, *x.stride) for _, some in terms(size) for name in some}
    named = used == names and names <= {size for x in tensors for size in x.shape}
    return named and len(names) == len(bounds) <= MAX_DIMENSIONS and all(1 <= b.min <= b.max for b in bounds)


def sizes_of(pattern: Sequence[Argument], call: Sequence[Argument]) -> Sizes | None:
    """The sizes at which `pattern` is this call, whatever their bounds; None if there are none."""
    if len(pattern) != len(call):
        return None
    sizes: dict[str, Any] = {}
    facts: list[tuple[int | str, int | str]] = []
    for wanted, found in zip(pattern, call, strict=True):
        a, b = wanted.tensor, found.tensor
        if not (a and b) and wanted == found:
            continue
        if not (a and b and wanted.path == found.path):
            return None
        if (a.dtype, a.device, len(a.shape)) != (b.dtype, b.device, len(b.shape)):
            return None
        for name, size, step, stride in zip(a.shape, b.shape, a.stride, b.stride, strict=True):
            facts += [(name, size), (step, stride)] if size != 1 else [(name, size)]
            if isinstance(name, str) and name.isidentifier():
                sizes[name] = size
    return sizes if all(evaluate(expression, sizes) == value for expression, value in facts) else None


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
