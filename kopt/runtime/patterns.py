"""Finding which of an entry point's patterns a call fits. It reads one layer of a cache, as the quick key does."""

import re
from collections.abc import Sequence
from typing import Any

from kopt.bundle.schema import Argument, Bound
from kopt.bundle.sizes import agree, covered_sizes, facts_of, precedence
from kopt.runtime.signature import arguments_of

Arguments = tuple[Argument, ...]
Pattern = tuple[Arguments, tuple[Bound, ...]]

_MAX_OUTLINES = 1024
_LATER_ITEM = re.compile(r"\.[1-9]\d*(\.|$)")


class Patterns:
    """`all` holds them in the order in which they are tried."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.all = sorted(patterns, key=lambda pattern: precedence(*pattern))
        self.inner = any(argument.inner for arguments, _ in patterns for argument in arguments)
        self._numbers = {argument.path for arguments, _ in patterns for argument in arguments if argument.size}
        self._alike: dict[object, list[tuple[int, Pattern | None]]] = {}

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
        """Its place in `all`."""
        call = arguments_of(args, kwargs, self.inner, every_layer=False)
        alike = self._alike_to(call)
        found = [(number, part) for number, part in alike if part is None or _fits(part, call)]
        if len(found) == 1 and found[0][1]:
            return found[0][0]
        call = arguments_of(args, kwargs, self.inner) if found else call
        return next((number for number, _ in found if _fits(self.all[number], call)), None)

    def difference(self, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        """For a call that fits none. None if there are no patterns."""
        from kopt.bundle.differences import difference

        order = [*map(str, range(len(args))), *kwargs]
        return difference(self.all, arguments_of(args, kwargs, self.inner), order) if self.all else None

    def _alike_to(self, call: Arguments) -> list[tuple[int, Pattern | None]]:
        """The patterns that differ from the call only in sizes, each with the part of it that the call shows.

        That is None if it does not hold all the dimensions.
        """
        outline = tuple(map(self._outline, call))
        if (alike := self._alike.get(outline)) is None:
            given, alike = {argument.path: argument for argument in call}, []
            for number, (arguments, bounds) in enumerate(self.all):
                part = tuple(x for x in arguments if x.path in given or not (x.inner and _LATER_ITEM.search(x.path)))
                others = (x for x in part if x.path not in self._numbers)
                if all(x.path in given and facts_of(x, given[x.path]) is not None for x in others):
                    alike.append((number, (part, bounds) if agree(part, bounds) else None))
            if len(self._alike) < _MAX_OUTLINES:
                self._alike[outline] = alike
        return alike

    def _outline(self, argument: Argument) -> object:
        if tensor := argument.tensor:
            return argument.path, tensor.dtype, tensor.device, len(tensor.shape)
        return argument.path, None if argument.path in self._numbers else argument.value


def _fits(pattern: Pattern, call: Arguments) -> bool:
    return covered_sizes(*pattern, call) is not None
