"""Describing a call's containers and constants, so that a warm-up can make one like it. No sample data goes in."""

import enum
import functools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument, Form
from kopt.runtime.entry_points import named_modules
from kopt.runtime.members import members_of
from kopt.runtime.signature import MOST_MEMBERS
from kopt.spec import Call

_DEPTH = 8  # a bundle's JSON may nest no deeper
_UNKNOWN = Form("")  # which no warm-up can make


def forms_of(call: Call, pattern: Sequence[Argument], model: Any) -> tuple[tuple[int | str, Form], ...]:
    return _Describer(pattern, model).items("", (*enumerate(call.args), *call.kwargs.items()), _DEPTH)


class _Describer:
    def __init__(self, pattern: Sequence[Argument], model: Any) -> None:
        self._tensors, self._model = {argument.path for argument in pattern if argument.tensor}, model
        self._compared = {x.path for x in pattern if x.size or (x.value and x.value != "float")}
        self._known = {x.path[:end] for x in pattern for end, c in enumerate(f"{x.path}.") if c == "."}
        self._first_paths: dict[int, str] = {}

    def items(self, prefix: str, members: Iterable[tuple[Any, Any]], depth: int) -> tuple[tuple[int | str, Form], ...]:
        return tuple((name, self._form(f"{prefix}{name}", value, depth)) for name, value in members)

    def _form(self, path: str, value: Any, depth: int) -> Form:
        name = _name_of(kind := type(value))
        if isinstance(value, type):
            return Form(_name_of(type), _name_of(value))
        if isinstance(value, torch.Tensor):
            first = self._first_paths.setdefault(id(value), path)
            known = path in self._tensors and kind is torch.Tensor
            return Form(name, first * (first != path), inference=value.is_inference()) if known else _UNKNOWN
        if isinstance(value, enum.Enum):
            return Form(name, value.name)
        if kind is torch.dtype or kind is torch.device:
            return Form(name, value.type if kind is torch.device else str(value).removeprefix("torch."))
        if kind is str:
            return Form(name, value) if value in self._own_strings else _UNKNOWN
        if kind in (bool, int, float, types.NoneType):
            # A number that the bundle does not compare may be sample data too.
            return Form(name, repr(value)) if kind not in (int, float) or path in self._compared else _UNKNOWN
        if (found := members_of(value)) is None or not depth or len(found) > MOST_MEMBERS:
            return _UNKNOWN
        # The keys of a mapping that the bundle does not list may be sample data.
        is_listed = not isinstance(value, Mapping) or all(f"{path}.{key}" in self._known for key in found)
        if not (is_listed and {*map(type, found)} <= {int, str}):
            return _UNKNOWN
        return Form(name, items=self.items(f"{path}.", found.items(), depth - 1))

    @functools.cached_property
    def _own_strings(self) -> set[str]:
        """A string may be sample data, unless the model itself holds it, as it does the name of a mode."""
        modules = [module for _, module in named_modules(self._model)]
        functions = [getattr(self._model, "__func__", self._model), *{type(module).forward for module in modules}]
        constants = [x.__code__.co_consts for x in functions if hasattr(x, "__code__")]
        return {x for x in _strings([constants, *map(vars, modules)], 4) if x.isidentifier()}


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _strings(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _strings(item, depth - 1)
