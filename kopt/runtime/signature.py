"""A call's arguments as leaves: in full for a bundle, and as a quick key for routing."""

import hashlib
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument, TensorType
from kopt.graph.convert import tensor_type
from kopt.runtime.members import members_of

# A path, a value, and whether that lies inside an object such as a cache.
Leaf = tuple[str, Any, bool]
# A call's outline, which is all but its sizes, and those: each whole number, and each tensor's shape and strides.
QuickKey = tuple[object, tuple[Any, ...]]

DEPTH = 5  # of the containers and objects inside an object
MOST_MEMBERS = 1024  # a larger container inside an object is a table, such as a vocabulary
_FEW_TENSORS = 8
_Tensor = torch.Tensor
_FLAGS = frozenset((bool, type(None)))


def arguments_of(
    args: Sequence[Any], kwargs: dict[str, Any], inner: bool = True, every_layer: bool = True
) -> tuple[Argument, ...]:
    """The call as a bundle records it. Unless `inner`, objects are not looked into."""
    return tuple([_argument(*leaf) for leaf in leaves_of(args, kwargs, inner, every_layer)])


def leaves_of(args: Sequence[Any], kwargs: dict[str, Any], inner: bool = True, every_layer: bool = True) -> list[Leaf]:
    leaves: list[Leaf] = []

    def visit(path: str, value: Any) -> None:
        if isinstance(value, list | tuple):
            for i, item in enumerate(value):
                visit(f"{path}.{i}", item)
        elif isinstance(value, MutableMapping):
            if not isinstance(value, dict):  # format 1 lists such a mapping, and none of its items
                leaves.append((path, value, True))
            for name in sorted(value, key=str):
                visit(f"{path}.{name}", value[name])
        else:
            leaves.append((path, value, False))
            if inner:
                visit_inside(path, value, (id(value),))

    def visit_inside(path: str, value: Any, around: tuple[int, ...]) -> None:
        found = members_of(value) if every_layer else _first_layer(value)
        if found and len(around) <= DEPTH and len(found) <= MOST_MEMBERS:
            for name in sorted(found, key=str):
                leaves.append((f"{path}.{name}", item := found[name], True))
                if id(item) not in around:
                    visit_inside(f"{path}.{name}", item, (*around, id(item)))

    for path, value in (*enumerate(args), *sorted(kwargs.items())):
        visit(str(path), value)
    return leaves


def _first_layer(value: Any) -> Mapping[Any, Any] | None:
    """`members_of`, but only the first of those that are numbered, unless they are a few tensors."""
    if isinstance(value, (list, tuple)):
        few = 0 < len(value) <= _FEW_TENSORS and isinstance(value[0], _Tensor)
        return dict(enumerate(value if few else value[:1]))
    found = members_of(value)
    return {0: found[0]} if found and 0 in found else found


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


def quick_key(args: Sequence[Any], kwargs: dict[str, Any], inner: bool) -> QuickKey:
    """Cheap enough for every call. Two are equal only where `arguments_of` is, but for the later layers of a cache."""
    sizes: list[Any] = []
    outline = [_outline(value, inner, sizes, "") for value in (*args, *kwargs.values())]
    return (tuple(kwargs), *outline), tuple(sizes)


def size_paths(args: Sequence[Any], kwargs: dict[str, Any], inner: bool) -> list[str]:
    """The path of each of the quick key's sizes."""
    paths: list[str] = []
    for path, value in (*enumerate(args), *kwargs.items()):
        _outline(value, inner, paths, str(path))
    return paths


def _outline(value: Any, inner: bool, sizes: list[Any], path: str) -> Any:
    """It adds the value's sizes to `sizes`, or their paths if it is given one."""
    if type(value) in _FLAGS:
        return value
    if isinstance(value, _Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return type(value)
        sizes.append(path or (value.shape, value.stride()))
        return value.ndim, value.dtype, value.device
    if type(value) is int or (isinstance(value, int) and repr(value)[-1:].isdecimal()):  # so no flag or enum
        sizes.append(path or value)
        return int
    if isinstance(value, (int, float, str)):
        return type(value), value
    if isinstance(value, (tuple, list)):
        return tuple([_outline(x, inner, sizes, path and f"{path}.{i}") for i, x in enumerate(value)])
    if isinstance(value, MutableMapping):
        items = [_outline(x, inner, sizes, path and f"{path}.{name}") for name, x in value.items()]
        return type(value), tuple(value), *items
    return _inner_outline(value, DEPTH, sizes, path) if inner else type(value)


def _inner_outline(value: Any, depth: int, sizes: list[Any], path: str) -> Any:
    """It reads one layer of a cache, so its cost does not grow with the model. Dynamo's guards check the others."""
    if not depth or (found := _first_layer(value)) is None or len(found) > MOST_MEMBERS:
        return type(value)
    outline = [type(value), len(value) if isinstance(value, (list, tuple)) else tuple(found)]
    for name, item in found.items():
        if type(item) in _FLAGS:
            outline.append(item)
        elif isinstance(item, (int, _Tensor)):
            outline.append(_outline(item, False, sizes, path and f"{path}.{name}"))
        else:
            outline.append(_inner_outline(item, depth - 1, sizes, path and f"{path}.{name}"))
    return tuple(outline)
