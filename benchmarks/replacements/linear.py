"""The addmm of a linear layer, unchanged, on prepared copies of its weights."""

import torch


def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return weight.clone(), bias.clone()


def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, x, weight.T)
