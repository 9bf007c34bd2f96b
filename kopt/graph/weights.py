"""Which tensors a model owns."""

from collections.abc import Iterator
from typing import Any

import torch

Home = tuple[torch.nn.Module, str]  # where a model keeps a tensor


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
