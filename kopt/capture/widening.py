"""`dynamic_shapes` beside a workload, where it widens the ranges that were inferred."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec import structs

from kopt.bundle.schema import Bound
from kopt.bundle.sizes import MAX_DIMENSIONS
from kopt.capture.dynamic_shapes import axes_from_shapes, bound_of, named_arguments
from kopt.capture.followers import with_followers, with_names
from kopt.capture.recording import Kind, Slot
from kopt.capture.schema import Range
from kopt.errors import SpecError
from kopt.runtime.signature import arguments_of
from kopt.spec import Call

_GROWS_WITH = {"cache": "length", "source": "length"}


def widened(
    inferred: Sequence[tuple[Kind, Range]], dynamic_shapes: Any, runs: Callable[[Kind, Call], bool]
) -> list[Range]:
    """A key names an argument, as in torch.export, or a dimension, as the build prints it."""
    if not isinstance(dynamic_shapes, dict):
        raise SpecError(
            'With a workload, dynamic_shapes is a dict, such as {"input_ids": {1: Dim("length", max=512)}}.'
        )
    wanted = {name: bound_of(name, x) for name, x in dynamic_shapes.items() if isinstance(x, torch.export.Dim)}
    by_argument = {name: x for name, x in dynamic_shapes.items() if name not in wanted}
    ranges = [_with_given_axes(kind, found, by_argument, wanted, runs) for kind, found in inferred]
    dimensions = {bound.name for found in ranges for bound in found.bounds}
    arguments = {name for kind, _ in inferred for name in named_arguments(kind.target, kind.calls[0])}
    for name in sorted((wanted.keys() - dimensions) | (by_argument.keys() - arguments), key=str):
        raise SpecError(
            f"dynamic_shapes names {name!r}. The workload's calls have the arguments {sorted(arguments)}, and the "
            f"dimensions {sorted(dimensions)}. Name one of those."
        )
    seen = [bound for _, found in inferred for bound in found.bounds]
    return [structs.replace(x, bounds=tuple(_wider(bound, wanted, seen) for bound in x.bounds)) for x in ranges]


def _with_given_axes(
    kind: Kind, found: Range, shapes: Mapping[str, Any], wanted: dict[str, Bound], runs: Callable[[Kind, Call], bool]
) -> Range:
    """Adds the bounds for inferred dimensions to `wanted`, and opens the declared sizes that never varied."""
    call = kind.calls[-1]
    own = {name: x for name, x in shapes.items() if name in named_arguments(kind.target, call)}
    example = arguments_of(call.args, call.kwargs)
    for path, axis, expression, bound in axes_from_shapes(own, kind.target, call):
        size = next(x.tensor.shape[axis] for x in found.arguments if x.path == path and x.tensor)
        if isinstance(size, str):
            wanted |= {size: bound} if size.isidentifier() and expression == bound.name else {}
        elif expression == bound.name and (size > 1 or axis == 0):  # one token, as in a decode step, is no prompt
            found = with_names(found, {Slot(path, axis): bound.name}, example)
            if bound.name not in {known.name for known in found.bounds}:
                new = Bound(bound.name, min(bound.min, size), max(bound.max, size))
                found = structs.replace(found, bounds=(*found.bounds, new))
                found = with_followers(found, [new], call, lambda x: runs(kind, x), inner=False)
    if len(found.bounds) > MAX_DIMENSIONS:
        names = ", ".join(bound.name for bound in found.bounds)
        raise SpecError(f"With dynamic_shapes, a call has the dimensions {names}. Leave it at most {MAX_DIMENSIONS}.")
    return found


def _wider(bound: Bound, wanted: Mapping[str, Bound], seen: Sequence[Bound]) -> Bound:
    """A longer prompt needs a longer cache, so that is widened by as much unless it has bounds of its own."""
    least, most = bound.min, bound.max
    leader = _GROWS_WITH.get(bound.name.rstrip("0123456789"), "")
    if bound.name in wanted:
        least, most = wanted[bound.name].min, wanted[bound.name].max
    elif leader in wanted and (before := [x for x in seen if x.name == leader]):
        least += wanted[leader].min - min(x.min for x in before)
        most += wanted[leader].max - max(x.max for x in before)
    return Bound(bound.name, max(1, min(bound.min, least)), max(bound.max, most))
