"""Variables that a module's functions close over, which torch 2.11's guards overlook.

It skips the guards below a module while none of the dicts there has changed. That saves half of a call's guards, but
`nonlocal` changes no dict. All the layers share a few such variables, so checking those costs far less.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._dynamo.source import GlobalStateSource
from torch._guards import Source


class ClosureGuard:
    """Make it inside a backend, and keep it for as long as the graph. Dynamo's caches would keep it for ever."""

    def __init__(self) -> None:
        self._cells: list[Any] = []
        self._values: list[object] = []
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        sources, this = set(_cells_on_the_way(guard.originating_source for guard in guards)), weakref.ref(self)

        def install(builder: Any, guard: Any) -> None:
            if own := this():
                own._cells = list({id(cell): cell for cell in map(builder.get, sources)}.values())
                own._values = [cell.cell_contents for cell in own._cells]
            description = ["the same variables in closures"]
            builder.guard_manager.root.add_lambda_guard(lambda _: _holds(this()), description, None)

        if sources and torch._dynamo.config.use_recursive_dict_tags_for_guards:
            guards.add(GlobalStateSource().make_guard(install))


def _holds(guard: ClosureGuard | None) -> bool:
    if guard is None:
        return False
    for cell, value in zip(guard._cells, guard._values, strict=True):
        if cell.cell_contents is not value and not _are_alike(cell.cell_contents, value):
            return False
    return True


def _are_alike(new: object, old: object) -> bool:
    """The graph takes a tensor as an input, so another of its kind will do."""
    if type(new) is not type(old):
        return False
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        return all(getattr(new, name) == getattr(old, name) for name in ("dtype", "device", "shape", "layout")) and (
            new.stride() == old.stride()
        )
    return isinstance(new, int | float | str) and new == old


def _cells_on_the_way(sources: Iterable[Source]) -> Iterator[Source]:
    for source in sources:
        while base := getattr(source, "base", None):
            if getattr(source, "member", None) == "cell_contents":
                yield base
            source = base
