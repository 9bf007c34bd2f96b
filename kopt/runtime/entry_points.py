"""The modules that a model holds, by the paths under which a bundle knows them."""

import types
from collections.abc import Hashable, Iterator
from typing import Any

from torch.nn import Module

from kopt.graph.weights import held_modules

BOOKKEEPING = frozenset(vars(Module()))  # the attributes that every module has


def entry_paths(model: Any) -> dict[Hashable, str]:
    """By `key_of`, the path of each module that the model holds, and of its `forward`."""
    paths: dict[Hashable, str] = {}
    for path, module in named_modules(model):
        paths.setdefault(key_of(module), path)
        paths.setdefault(key_of(module.forward), f"{path}.forward".lstrip("."))
    return paths


def entry_at(model: Any, entry: str) -> Any:
    """None if the model has nothing at that path."""
    if not entry:
        return model if callable(model) else None
    modules = dict(named_modules(model))
    parent, _, last = entry.rpartition(".")
    return modules[parent].forward if last == "forward" and parent in modules else modules.get(entry)


def named_modules(model: Any) -> Iterator[tuple[str, Module]]:
    """The registered ones first, and then those that a module keeps in a plain attribute."""
    waiting, seen = list(held_modules(model)), set[int]()
    for prefix, outer in waiting:
        for path, module in outer.named_modules(prefix=prefix) if id(outer) not in seen else ():
            yield path, module
            seen.add(id(module))
            for name in sorted(vars(module).keys() - BOOKKEEPING):
                found = held_modules(vars(module)[name], depth=2)
                waiting += [(".".join(filter(None, (path, name, rest))), x) for rest, x in found]


def key_of(target: Any) -> Hashable:
    """A method is made anew on each access, so its id would not do."""
    return (id(target.__self__), target.__func__) if isinstance(target, types.MethodType) else id(target)
