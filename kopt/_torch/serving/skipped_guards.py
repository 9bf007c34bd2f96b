"""The changes to a model that torch 2.11's guards overlook.

It skips the guards below a module while none of the dicts there has changed, which saves half of a call's guards. But
`nonlocal`, a new `__class__` and a parameter's new `.data` change no dict. Checking just those costs far less.
"""

import functools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard


class SkippedGuards:
    """Make it inside a backend, and keep it for as long as the graph. Dynamo's caches would keep it for ever."""

    def __init__(self) -> None:
        if torch._dynamo.config.use_recursive_dict_tags_for_guards:
            guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
            sources = _with_bases(guard.originating_source for guard in guards)
            guards.add(GlobalStateSource().make_guard(functools.partial(_install, weakref.ref(self), sources)))

    def note(self, cells: Iterable[Any], modules: Iterable[torch.nn.Module]) -> None:
        self._cells = [(cell, cell.cell_contents) for cell in _distinct(cells)]
        self._modules = _distinct(modules)
        self._classes = list(map(type, self._modules))
        # By their places, so that a parameter that was replaced is freed. `TensorGuards` refuses one that comes twice.
        held = ((x, module._parameters, name) for module in self._modules for name, x in module._parameters.items())
        places = {id(x): (own, name) for x, own, name in held if type(x) is torch.nn.Parameter}.values()
        self._dicts, self._names = [own for own, _ in places], [name for _, name in places]
        self._fit = TensorGuards(*self._parameters(), dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def hold(self) -> bool:
        for cell, value in self._cells:
            if cell.cell_contents is not value and not _are_alike(cell.cell_contents, value):
                return False
        return list(map(type, self._modules)) == self._classes and self._fit(*self._parameters())

    def _parameters(self) -> Iterable[Any]:
        return map(dict.get, self._dicts, self._names)


def is_skipped_guards(guard: Guard) -> bool:
    return getattr(guard.create_fn, "func", None) is _install


def _install(this: "weakref.ref[SkippedGuards]", sources: set[Any], builder: Any, guard: Guard) -> None:
    if own := this():
        members = [(getattr(source, "member", None), source) for source in sources]
        cells = (builder.get(source.base) for member, source in members if member == "cell_contents")
        owners = (builder.get(source.base) for member, source in members if member in _OF_MODULES)
        own.note(cells, (x for x in owners if isinstance(x, torch.nn.Module)))
    description = ["the same closures, classes of modules and kinds of parameters"]
    builder.guard_manager.root.add_lambda_guard(lambda _: (own := this()) is not None and own.hold(), description, None)


# Dynamo reads one of these from every module that it calls, or takes a parameter from.
_OF_MODULES = ("_forward_hooks", "_parameters", "__dict__")


def _are_alike(new: object, old: object) -> bool:
    """The graph takes a tensor as an input, so another of its kind will do."""
    if type(new) is not type(old):
        return False
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        kind = operator.attrgetter("dtype", "device", "shape", "layout")
        return kind(new) == kind(old) and new.stride() == old.stride()
    return isinstance(new, int | float | str) and new == old


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _with_bases(sources: Iterable[Any]) -> set[Any]:
    found = set()
    for source in sources:
        while source is not None and source not in found:
            found.add(source)
            source = getattr(source, "base", None)
    return found
