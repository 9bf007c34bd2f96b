"""A model's output, however it is nested, as named tensors."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from kopt.graph import tensors

_PLAIN = (str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_DEPTH = 12

NamedOutputs = dict[str, Tensor | str]


def named_outputs(output: Any) -> NamedOutputs:
    """Tensors and numbers as tensors, and anything else as a description that must match."""
    return dict(_walk("output", output, _DEPTH))


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor | str]]:
    if isinstance(value, Tensor) and tensors.is_opaque(value) and not value.is_nested:
        yield from ((path, part.detach()) for path, part in tensors.parts(value, name).items())
    elif isinstance(value, Tensor):
        dense = torch.nested.to_padded_tensor(value, 0) if value.is_nested else value.to_dense()
        yield name, dense.detach()
    elif isinstance(value, float):
        # It came from `.item()` if it was computed at all, so float64's yardstick would be too strict.
        yield name, torch.tensor(value, dtype=torch.float32)
    elif isinstance(value, _PLAIN) or (isinstance(value, int) and value.bit_length() > 63):
        yield name, repr(value)
    elif isinstance(value, int | complex):
        yield name, torch.tensor(value)
    elif isinstance(value, numpy.ndarray | numpy.generic):
        array = numpy.array(value)  # a copy, as torch takes no negative strides
        yield name, torch.from_numpy(array) if array.dtype.kind in "biufc" else repr(array.tolist())
    elif depth and (items := _items(value)):
        for key, item in items:
            yield from _walk(name + key, item, depth - 1)
    else:
        yield name, f"a {type(value).__name__}"


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{i}]", item) for i, item in enumerate(value)]
    if callable(value):  # a module, a class or a function is no result
        return []
    # Dataclasses and caches keep their fields in one of these two.
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(f".{name}", getattr(value, name)) for name in names if not name.startswith("__") and hasattr(value, name)]
