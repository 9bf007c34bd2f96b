"""Looking into the containers and objects among a call's arguments."""

import enum
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

_OPAQUE: Any = (torch.Tensor, enum.Enum, types.ModuleType, Callable, str, int, float)


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """The items of a container, or the attributes of an object. None for what is not looked into."""
    kind: Any = type(value)
    return read(value) if (read := _reader(kind)) else None


@functools.lru_cache(maxsize=1024)
def _reader(kind: Any) -> Callable[[Any], Mapping[Any, Any]] | None:
    if issubclass(kind, MutableMapping):
        return lambda value: value
    if issubclass(kind, list | tuple):
        return lambda value: dict(enumerate(value))
    if issubclass(kind, _OPAQUE):
        return None
    return attributes_of if _slots(kind) else vars if kind.__dictoffset__ else None


def attributes_of(value: Any) -> Mapping[str, Any]:
    return Slots(names, value) if (names := _slots(type(value))) else getattr(value, "__dict__", {})


def _slots(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]


class Slots(MutableMapping[str, Any]):
    """The attributes of an object that has `__slots__`, as `vars` would give them."""

    def __init__(self, names: list[str], value: Any) -> None:
        self._names, self._value = names, value

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self._value, name)

    def __setitem__(self, name: str, item: Any) -> None:
        object.__setattr__(self._value, name, item)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._value, name)

    def __iter__(self) -> Iterator[str]:
        return iter([*getattr(self._value, "__dict__", ()), *(x for x in self._names if hasattr(self._value, x))])

    def __len__(self) -> int:
        return sum(1 for _ in self)
