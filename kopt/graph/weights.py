"""Which tensors a model owns."""

from typing import Any

import torch


def owned_tensors(model: Any) -> list[torch.Tensor]:
    """Parameters, buffers and tensor attributes, each once. A method owns what its module does."""
    root = getattr(model, "__self__", model)
    if not isinstance(root, torch.nn.Module):
        return []
    found = [*root.parameters(), *root.buffers()]
    found += [value for module in root.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)]
    return list({id(tensor): tensor for tensor in found}.values())
