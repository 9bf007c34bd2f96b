"""Which leaves of a call a bundle lists. What the model does not use may be sample data, such as a request's id."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from kopt._torch.building.compiler_hooks import guarded_sources
from kopt._torch.serving.dynamo import compile_isolated
from kopt.bundle.schema import Argument
from kopt.runtime.signature import arguments_of, leaves_of
from kopt.spec import Call


def listed_arguments(call: Call, scalars: bool) -> tuple[Argument, ...]:
    """Inside an object, its tensors. With `scalars`, also its plain attributes, and all of a cache."""
    values = {path: value for path, value, _ in leaves_of(call.args, call.kwargs)}
    caches = _caches(values)

    def is_listed(argument: Argument) -> bool:
        if not argument.inner or argument.tensor:
            return True
        if (parent := argument.path.rpartition(".")[0]) not in values:  # a mapping's own leaf: a dict has none
            return False
        is_attribute = not isinstance(values[parent], list | tuple | Mapping)
        is_scalar = isinstance(values[argument.path], int | None)
        return scalars and (argument.path.startswith(caches) or (is_attribute and is_scalar))

    return tuple(filter(is_listed, arguments_of(call.args, call.kwargs)))


def inner_numbers(call: Call, listed: Collection[Argument]) -> set[str]:
    """The paths of the whole numbers that lie inside an object other than a cache."""
    caches = _caches({path: value for path, value, _ in leaves_of(call.args, call.kwargs)})
    numbers = (x.path for x in listed if x.inner and (x.value or "").lstrip("-").isdigit())
    return {path for path in numbers if not path.startswith(caches)}


def unread_numbers(model: Callable[..., Any], call: Call, numbers: Collection[str]) -> set[str]:
    """Those of the paths that Dynamo does not guard. This runs the model."""

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return module.forward

    with guarded_sources() as sources, torch.no_grad():
        compile_isolated(model, backend, dynamic=False)(*call.args, **call.kwargs)
    # After a graph break, a source starts from another variable, so only an attribute's own name is compared.
    words = {name.rpartition(".")[2] for name in sources if not name.startswith("G")}
    return {path for path in numbers if path.rpartition(".")[2] not in words}


def _caches(values: Mapping[str, Any]) -> tuple[str, ...]:
    """The prefixes of their leaves."""
    return tuple(f"{path}." for path, x in values.items() if "Cache" in type(x).__name__)
