"""A call's arguments as leaves: in full for a bundle, and as a quick key for routing."""

import enum
import functools
import hashlib
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument, TensorType
from kopt.graph.convert import tensor_type

# A path, a value, and whether that lies inside an object such as a cache.
Leaf = tuple[str, Any, bool]

DEPTH = 5  # of the containers and objects inside an object
MOST_MEMBERS = 1024  # a larger container inside an object is a table, such as a vocabulary
_FEW_TENSORS = 8
_Tensor = torch.Tensor
_EXACT = frozenset((bool, int, type(None)))
_OPAQUE = (_Tensor, enum.Enum, types.ModuleType, Callable, str, int, float)


def arguments_of(args: Sequence[Any], kwargs: dict[str, Any], inner: bool = True) -> tuple[Argument, ...]:
    """The call as a bundle records it. Unless `inner`, objects are not looked into."""
    return tuple(_argument(*leaf) for leaf in leaves_of(args, kwargs, inner))


def leaves_of(args: Sequence[Any], kwargs: dict[str, Any], inner: bool = True) -> Iterator[Leaf]:
    for path, value in (*enumerate(args), *sorted(kwargs.items())):
        yield from _leaves(str(path), value, inner)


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
    if issubclass(kind, _OPAQUE):  # type: ignore[arg-type]
        return None
    if slots := [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]:
        return lambda value: getattr(value, "__dict__", {}) | {x: getattr(value, x) for x in slots if hasattr(value, x)}
    return vars if kind.__dictoffset__ else None


def _leaves(path: str, value: Any, inner: bool) -> Iterator[Leaf]:
    if isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _leaves(f"{path}.{i}", item, inner)
    elif isinstance(value, dict):
        for name in sorted(value, key=str):
            yield from _leaves(f"{path}.{name}", value[name], inner)
    else:
        yield path, value, False
        if inner:
            yield from _inner_leaves(path, value, (id(value),))


def _inner_leaves(path: str, value: Any, around: tuple[int, ...]) -> Iterator[Leaf]:
    if (found := members_of(value)) and len(around) <= DEPTH and len(found) <= MOST_MEMBERS:
        for name in sorted(found, key=str):
            item = found[name]
            yield f"{path}.{name}", item, True
            if id(item) not in around:
                yield from _inner_leaves(f"{path}.{name}", item, (*around, id(item)))


def _argument(path: str, value: Any, inner: bool) -> Argument:
    if tensor := tensor_type(value):
        # The stride of a dimension of size 1 addresses nothing.
        stride = tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride, strict=True))
        return Argument(path, TensorType(tensor.shape, stride, tensor.dtype, tensor.device), inner=inner)
    if value is None or isinstance(value, int) or (isinstance(value, float) and not inner):
        text = repr(value)
    elif isinstance(value, str) and not inner:  # it may be sample data, which stays out of bundles
        text = "str:" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:16]
    else:
        text = type(value).__name__ + (f" of {len(value)}" if isinstance(value, list | tuple) else "")
    return Argument(path, value=text, inner=inner)


def quick_key(value: Any, inner: bool = False) -> Any:
    """Cheap enough for every call. Two are equal only where `arguments_of` is, but for the later layers of a cache."""
    if isinstance(value, _Tensor):
        try:
            return value.shape, value.stride(), value.dtype, value.device
        except RuntimeError:  # sparse and nested tensors
            return type(value)
    if isinstance(value, (tuple, list)):
        return tuple([quick_key(item, inner) for item in value])
    if isinstance(value, dict):
        return tuple([(name, quick_key(item, inner)) for name, item in value.items()])
    if value is None or isinstance(value, (int, float, str)):
        return type(value), value
    return _inner_key(value, DEPTH) if inner else type(value)


def _inner_key(value: Any, depth: int) -> Any:
    """It reads one layer of a cache, so its cost does not grow with the model. Dynamo's guards check the others."""
    kind: Any = type(value)
    if isinstance(value, _Tensor):
        return quick_key(value)
    if not depth or (members := _reader(kind)) is None:
        return kind
    if isinstance(value, (list, tuple)):
        items: Any = value if 0 < len(value) <= _FEW_TENSORS and isinstance(value[0], _Tensor) else value[:1]
        found: Any = value
    else:
        found = members(value)
        items = (found[0],) if 0 in found else found.values() if len(found) <= MOST_MEMBERS else ()
    return kind, len(found), *[x if type(x) in _EXACT else _inner_key(x, depth - 1) for x in items]
