"""Finding which of an entry point's patterns a call fits. It reads one layer of a cache, as the quick key does."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kopt.bundle.schema import Argument, Bound
from kopt.bundle.sizes import agree, covered_sizes, facts_of, precedence, terms, unlisted
from kopt.runtime.signature import QuickKey, arguments_of, size_paths

Arguments = tuple[Argument, ...]
Pattern = tuple[Arguments, tuple[Bound, ...]]
_Test = Callable[[Sequence[Any]], bool]  # of a quick key's sizes

_MAX_OUTLINES = 1024
_LATER_ITEM = re.compile(r"\.[1-9]\d*(\.|$)")


class Patterns:
    """`all` holds them in the order in which they are tried."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.all = sorted(patterns, key=lambda pattern: precedence(*pattern))
        self.inner = any(argument.inner for arguments, _ in patterns for argument in arguments)
        self._alike: dict[object, list[tuple[int, _Test, bool]]] = {}

    def find(self, key: QuickKey, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
        """Its place in `all`."""
        outline, sizes = key
        if (alike := self._alike.get(outline)) is None:
            if len(self._alike) >= _MAX_OUTLINES:
                self._alike.clear()
            alike = self._alike[outline] = self._alike_to(args, kwargs)
        found = [(number, decides) for number, test, decides in alike if test(sizes)]
        if len(found) == 1 and found[0][1]:
            return found[0][0]
        call = arguments_of(args, kwargs, self.inner) if found else ()
        return next((number for number, _ in found if covered_sizes(*self.all[number], call) is not None), None)

    def difference(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        """For a call that fits none. None if there are no patterns."""
        from kopt.bundle.differences import difference

        order = [*map(str, range(len(args))), *kwargs]
        return difference(self.all, arguments_of(args, kwargs, self.inner), order) if self.all else None

    def _alike_to(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[int, _Test, bool]]:
        """The patterns that differ from the call only in sizes, each with a test of the part that the key shows.

        That test decides if the part holds all the dimensions.
        """
        given = {argument.path: argument for argument in arguments_of(args, kwargs, self.inner, every_layer=False)}
        places = {path: f"sizes[{i}]" for i, path in enumerate(size_paths(args, kwargs, self.inner))}
        alike = []
        for number, (arguments, bounds) in enumerate(self.all):
            part = tuple(x for x in arguments if x.path in given or not (x.inner and _LATER_ITEM.search(x.path)))
            if (facts := _facts(part, given, places)) is not None and not unlisted(part, given.values()):
                alike.append((number, _compiled(facts, bounds), agree(part, bounds)))
        return alike


class _Fact(NamedTuple):
    """That the key has `size` at `place`, unless `excuse` holds. Those two are source text."""

    size: int | str
    place: str
    excuse: str = "False"


def _facts(part: Arguments, given: dict[str, Argument], places: dict[str, str]) -> list[_Fact] | None:
    """None if more than sizes differ. Whole numbers come first, since they tell most groups apart."""
    facts: list[_Fact] = []
    for wanted in part:
        if (found := given.get(wanted.path)) is None:
            return None
        if _is_number(found) and (wanted.size or _is_number(wanted)):
            facts.insert(0, _Fact(wanted.size or int(wanted.value or 0), places[wanted.path]))
        elif facts_of(wanted, found) is None:
            return None
        elif tensor := wanted.tensor:
            shape, stride = (f"{places[wanted.path]}[{i}]" for i in range(2))
            facts += [_Fact(size, f"{shape}[{i}]") for i, size in enumerate(tensor.shape)]
            facts += [_Fact(step, f"{stride}[{i}]", f"{shape}[{i}] <= 1") for i, step in enumerate(tensor.stride)]
    return facts


def _is_number(argument: Argument) -> bool:
    return (argument.value or "").removeprefix("-").isdecimal()


def _compiled(facts: Sequence[_Fact], bounds: Sequence[Bound]) -> _Test:
    """A cache that grows brings new sizes in every call. Of the bundle, only numbers enter the source."""
    named = {fact.size: fact.place for fact in facts if fact.excuse == "False"}
    tests = []
    for size, place, excuse in facts:
        products = terms(size) if isinstance(size, str) else ((size, ()),)
        if all(name in named for _, names in products for name in names):
            value = "+".join("*".join([f"{number:d}", *map(named.__getitem__, names)]) for number, names in products)
            tests.append(f"({place} == {value} or {excuse})")
    tests += [f"{bound.min:d} <= {named[bound.name]} <= {bound.max:d}" for bound in bounds if bound.name in named]
    return eval(f"lambda sizes: {' and '.join(tests) or True}", {})
