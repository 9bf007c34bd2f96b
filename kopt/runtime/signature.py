"""Telling whether a call is one that the evidence covers."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument, TensorType
from kopt.graph.convert import tensor_type

_Tensor = torch.Tensor


def arguments_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Argument, ...]:
    """The call as a bundle records it."""
    return tuple(_argument(*leaf) for leaf in leaves_of(args, kwargs))


def leaves_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, value in (*enumerate(args), *sorted(kwargs.items())):
        yield from _leaves(str(path), value)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _leaves(f"{path}.{i}", item)
    elif isinstance(value, dict):
        for name in sorted(value, key=str):
            yield from _leaves(f"{path}.{name}", value[name])
    else:
        yield path, value


def _argument(path: str, value: Any) -> Argument:
    if tensor := tensor_type(value):
        # The stride of a dimension of size 1 addresses nothing.
        stride = tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride, strict=True))
        return Argument(path, tensor=TensorType(tensor.shape, stride, tensor.dtype, tensor.device))
    if value is None or isinstance(value, bool | int | float):
        return Argument(path, value=repr(value))
    if isinstance(value, str):  # it may be sample data, which stays out of bundles
        return Argument(path, value="str:" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:16])
    return Argument(path, value=type(value).__name__)


def quick_key(value: Any) -> Any:
    """Cheap enough for every call, and equal only where `arguments_of` is."""
    if isinstance(value, _Tensor):
        try:
            return value.shape, value.stride(), value.dtype, value.device
        except RuntimeError:  # sparse and nested tensors
            return type(value)
    if isinstance(value, (tuple, list)):
        return tuple([quick_key(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, quick_key(item)) for name, item in value.items()])
    if value is None or isinstance(value, (int, float, str)):
        return type(value), value
    return type(value)
