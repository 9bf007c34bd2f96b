"""Copies of a call with other leaves, such as the same call at other sizes."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument
from kopt.bundle.sizes import Sizes, evaluate, layout_at
from kopt.graph import tensors
from kopt.runtime.members import attributes_of, members_of
from kopt.runtime.signature import leaves_of
from kopt.spec import Call


def resized(call: Call, pattern: Sequence[Argument], sizes: Sizes) -> Call:
    """With its tensors cut short or repeated, which keeps token ids and masks valid."""
    wanted = {argument.path: argument for argument in pattern}

    def resize(path: str, value: Any) -> Any:
        if (argument := wanted.get(path)) and argument.size:
            return evaluate(argument.size, sizes)
        if argument and type(value) is int and (argument.value or "").isdigit():
            return int(argument.value or 0)
        if not (argument and argument.tensor):
            return value
        shape, stride = layout_at(argument.tensor, sizes)
        steps = zip(shape, stride, value.stride(), strict=True)
        if list(value.shape) == shape and all(size <= 1 or new == old for size, new, old in steps):
            return value
        values = value.detach()
        for axis in (axis for axis, size in enumerate(shape) if size != value.shape[axis]):
            values = values.index_select(axis, torch.arange(shape[axis], device=value.device) % value.shape[axis])
        with torch.inference_mode(value.is_inference()):  # Dynamo guards that too
            return tensors.fill(values.new_empty_strided(shape, usual_strides(shape, stride)), values)

    return with_leaves(call, resize)


def usual_strides(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """A bundle gives an axis of size 1 the stride 0. Dynamo's guards do read it, so it gets what torch would give."""
    steps = list(stride)
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1 and not steps[axis]:
            steps[axis] = max((steps[i] * shape[i] for i in range(axis + 1, len(shape))), default=1) or 1
    return steps


def with_usual_batch_stride(value: Any) -> Any:
    """A row of a larger tensor keeps that tensor's stride, for which Dynamo would trace another graph."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.shape[:1] != (1,):
        return value
    usual = usual_strides(value.shape, (0, *value.stride()[1:]))
    return value if usual[0] == value.stride(0) else value.as_strided(value.shape, usual)


def has_odd_batch_stride(*values: Any) -> bool:
    return any([with_usual_batch_stride(x) is not x for x in values if type(x) is torch.Tensor])


def with_usual_batch_strides(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return run(*map(with_usual_batch_stride, args), **{name: with_usual_batch_stride(x) for name, x in kwargs.items()})


def with_leaves(call: Call, change: Callable[[str, Any], Any]) -> Call:
    """With `change(path, leaf)` for each leaf. Containers and objects are copied, and what was shared stays so."""
    paths = {path for path, _, _ in leaves_of(call.args, call.kwargs)}
    parents = {path[:i] for path in paths for i, letter in enumerate(path) if letter == "."}
    made: dict[int, Any] = {}

    def visit(path: str, value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        members = members_of(value)
        if members is not None and (path in parents or not members):
            items = {name: visit(f"{path}.{name}", item) for name, item in members.items()}
            return made.setdefault(id(value), _copy_with(value, items))
        new = change(path, value)
        return made.setdefault(id(value), new) if isinstance(value, torch.Tensor) else new

    args = [visit(str(i), value) for i, value in enumerate(call.args)]
    return Call(*args, **{name: visit(name, value) for name, value in call.kwargs.items()})


def _copy_with(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        kind: Any = type(value)
        return kind(*items.values()) if hasattr(value, "_fields") else kind(items.values())
    if not items and not isinstance(value, list | MutableMapping):
        return value  # a marker, which may be known by its identity
    new = _shallow_copy(value)
    for name, item in items.items():
        if isinstance(new, list | MutableMapping):
            new[name] = item
        else:
            object.__setattr__(new, name, item)
    return new


def _shallow_copy(value: Any) -> Any:
    """A mapping of the user's own may keep its items in an attribute, which `copy.copy` would leave shared."""
    new = copy.copy(value)
    for name, item in list(attributes_of(new).items()) if isinstance(value, MutableMapping) else ():
        if isinstance(item, list | MutableMapping) and item is not value:
            object.__setattr__(new, name, _shallow_copy(item))
    return new
