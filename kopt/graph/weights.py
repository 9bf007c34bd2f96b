"""Which modules and tensors a model owns."""

import types
from collections.abc import Iterator
from typing import Any

import torch

Home = tuple[torch.nn.Module, str]  # where a model keeps a tensor

DEPTH, _MOST_MEMBERS = 3, 256  # of the objects and containers between a model and its modules
_NO_HOLDERS = (torch.Tensor, type, types.ModuleType, types.FunctionType)


def held_modules(model: Any, depth: int = DEPTH) -> Iterator[tuple[str, torch.nn.Module]]:
    """The outermost modules, by path: the model itself, or those of an object such as a diffusers pipeline."""
    root = model.__self__ if isinstance(model, types.MethodType) else model
    if isinstance(root, torch.nn.Module):
        yield "", root
    elif depth:
        for name, member in members_held(root):
            yield from ((f"{name}.{path}".rstrip("."), x) for path, x in held_modules(member, depth - 1))


def members_held(holder: Any) -> list[tuple[Any, Any]]:
    """The items or attributes of what may hold modules."""
    members = holder if isinstance(holder, (dict, list, tuple)) else getattr(holder, "__dict__", ())
    if isinstance(holder, _NO_HOLDERS) or not isinstance(members, (dict, list, tuple)) or len(members) > _MOST_MEMBERS:
        return []
    return list(members.items() if isinstance(members, dict) else enumerate(members))


def is_holder(model: Any) -> bool:
    """Whether it is no module or function, but an object that holds modules."""
    return not isinstance(model, torch.nn.Module | types.MethodType) and next(held_modules(model), None) is not None


def weights_owner(model: Any, by_module: bool) -> Any:
    """What owns the weights. A holder owns none if it is compiled whole, as a function."""
    held = by_module and is_holder(model)
    return torch.nn.ModuleList(module for _, module in held_modules(model)) if held else model


def owned_tensors(model: Any) -> list[torch.Tensor]:
    """Parameters, buffers and tensor attributes, each once. A method owns what its module does."""
    return list({id(tensor): tensor for tensor, _ in _held(model)}.values())


def homes(model: Any) -> dict[int, Home]:
    """By the id of each owned tensor."""
    return {id(tensor): home for tensor, home in _held(model)}


def _held(model: Any) -> Iterator[tuple[torch.Tensor, Home]]:
    root = getattr(model, "__self__", model)
    modules = list(root.modules()) if isinstance(root, torch.nn.Module) else []
    for named in (
        lambda module: module.named_parameters(recurse=False),
        lambda module: module.named_buffers(recurse=False),
        lambda module: vars(module).items(),
    ):
        for module in modules:
            yield from ((value, (module, name)) for name, value in named(module) if isinstance(value, torch.Tensor))
