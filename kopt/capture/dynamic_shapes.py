"""`dynamic_shapes`, in torch.export's syntax, as a call's pattern and bounds."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from msgspec import structs

from kopt.bundle.calls import describe_bounds
from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import MAX_DIMENSIONS, covered_sizes, terms, times
from kopt.capture.schema import Range
from kopt.errors import SpecError
from kopt.runtime.members import members_of
from kopt.runtime.signature import arguments_of
from kopt.spec import Call

_FORM = 'Write it as torch.export does: {"x": {0: torch.export.Dim("batch", min=1, max=64)}}.'


def range_from_shapes(dynamic_shapes: Any, model: Any, call: Call) -> Range | None:
    """None if no dimension is dynamic."""
    named, bounds = dict[str, dict[int, str]](), dict[str, Bound]()
    for path, axis, expression, bound in axes_from_shapes(dynamic_shapes, model, call):
        named.setdefault(path, {})[axis] = expression
        if bounds.setdefault(bound.name, bound) != bound:
            raise SpecError(f"dynamic_shapes gives {bound.name} two sets of bounds. Use one Dim for each name.")
    if not bounds:
        return None
    alone = {text for axes in named.values() for text in axes.values()}
    if len(bounds) > MAX_DIMENSIONS or not alone.issuperset(bounds):
        raise SpecError(
            f"dynamic_shapes names {', '.join(bounds)}. Name at most {MAX_DIMENSIONS} dimensions, and have each be "
            "some tensor's size by itself."
        )
    example = arguments_of(call.args, call.kwargs)
    found = Range(tuple(opened(one, named.get(one.path, {})) for one in example), tuple(bounds.values()))
    if covered_sizes(found.arguments, found.bounds, example) is None:
        limits = describe_bounds(found.bounds)
        raise SpecError(
            f"An example call does not fit dynamic_shapes ({limits}). Give sizes within the bounds, equal where they "
            "share a name, in tensors without gaps or broadcasting."
        )
    return found


def axes_from_shapes(dynamic_shapes: Any, model: Any, call: Call) -> Iterator[tuple[str, int, str, Bound]]:
    """Each declared size: its tensor's path, its axis, its expression, and the bounds of its dimension."""
    for path, value, entry in _entries(dynamic_shapes, model, call):
        for where, axis, dim in _dims(path, value, entry):
            bound = bound_of(where, root := getattr(dim, "root", dim))
            offset, step = (0, 1) if root is dim else (dim.fn(0), dim.fn(1) - dim.fn(0))
            yield where, axis, f"{times(step, bound.name)}" + f"+{offset}" * bool(offset), bound


def named_arguments(model: Any, call: Call) -> dict[str, tuple[str, Any]]:
    """The path and value of each argument, by its parameter's name."""
    parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    given = [(str(i), arg) for i, arg in enumerate(call.args)]
    return dict(zip(positional, given, strict=False)) | {name: (name, x) for name, x in call.kwargs.items()}


def _entries(shapes: Any, model: Any, call: Call) -> Iterator[tuple[str, Any, Any]]:
    """Each argument's path, value and declaration."""
    given = [*((str(i), arg) for i, arg in enumerate(call.args)), *call.kwargs.items()]
    if isinstance(shapes, list | tuple) and len(shapes) == len(given):
        yield from ((path, value, entry) for (path, value), entry in zip(given, shapes, strict=True))
        return
    if not isinstance(shapes, dict):
        raise SpecError(f"dynamic_shapes must name arguments, or have an entry for each of the {len(given)}. {_FORM}")
    known = named_arguments(model, call)
    for name, entry in shapes.items():
        if name not in known:
            raise SpecError(f"dynamic_shapes names {name!r}, and the call's arguments are {list(known)}. {_FORM}")
        yield *known[name], entry


def _dims(path: str, value: Any, entry: Any) -> Iterator[tuple[str, int, Any]]:
    if entry is None:
        return
    items: Any = [(None, None)]  # fits nothing
    if isinstance(entry, dict | list | tuple):
        items = entry.items() if isinstance(entry, dict) else enumerate(entry)
    if isinstance(value, torch.Tensor):
        places: Any = range(-value.dim(), value.dim())
    else:
        places = members_of(value) or {}
        if isinstance(entry, list | tuple) and len(entry) == len(places):  # in the order of a dataclass's fields
            items = zip(places, entry, strict=True)
    for key, inner in items:
        if key not in places:
            raise SpecError(
                f"dynamic_shapes' entry for argument {path} does not fit it, and only tensors vary. {_FORM}"
            )
        if not isinstance(value, torch.Tensor):
            yield from _dims(f"{path}.{key}", places[key], inner)
        elif not (inner is None or isinstance(inner, int) or inner == torch.export.Dim.STATIC):
            yield path, key % value.dim(), inner


def bound_of(path: str, dim: Any) -> Bound:
    if not isinstance(dim, torch.export.Dim) or not isinstance(dim.max, int) or dim.max < 1:
        raise SpecError(f"A dynamic dimension of argument {path} has no name or no upper bound to gate it at. {_FORM}")
    name = dim.__name__
    try:
        terms(name)
    except ValueError:
        raise SpecError(f"The dimension {name!r} needs a name of at most 64 ASCII letters, digits and _.") from None
    return Bound(name, max(dim.min, 1), dim.max)


def opened(argument: Argument, names: dict[int, str]) -> Argument:
    """With the strides that a dense tensor in the example's order of axes has."""
    if not names or (tensor := argument.tensor) is None:
        return argument
    shape = tuple(names.get(axis, size) for axis, size in enumerate(tensor.shape))
    wide = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    by_stride = iter(sorted(wide, key=lambda axis: -int(tensor.stride[axis])))
    order = [next(by_stride) if axis in wide else axis for axis in range(len(shape))]
    stride: dict[int, int | str] = {}
    step: int | str = 1
    for axis in reversed(order):
        stride[axis], step = step, times(step, shape[axis])
    steps = tuple(stride[axis] for axis in range(len(shape)))
    return structs.replace(argument, tensor=TensorType(shape, steps, tensor.dtype, tensor.device))
