"""Gate 3's draws. A whole model may assume much of its inputs, so these stay close to the real values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kopt.graph import tensors


def blend(real: Tensor, seed: int) -> Tensor:
    """Rows in a new order, each mixed with another. That keeps every range, sum and order that all rows obey."""
    if not _is_rounded(real):
        return real
    old = tensors.distinct(real.detach())
    dim = next((dim for dim, size in enumerate(old.shape) if size > 1), None)
    if dim is None or not old.numel():
        return real
    low, high = torch.aminmax(old)
    if not torch.isfinite(high - low):  # an additive mask
        return real
    made, source = tensors.blank(real), tensors.generator(seed, real.device)
    order = torch.randperm(old.shape[dim], generator=source, device=real.device)
    values = tensors.distinct(made).copy_(old.index_select(dim, order))
    values.lerp_(old.index_select(dim, order.roll(1)), 0.1 + seed % 1000 / 4000).clamp_(low, high)
    return made.requires_grad_(real.requires_grad)


def may_move(weight: Tensor) -> bool:
    return _is_rounded(weight) or (weight.is_floating_point() and weight.itemsize > 1 and not weight.any())


def move_weights(weights: Sequence[Tensor], seed: int) -> None:
    """Shrinks each value by a tenth to a half, or fills zeros with fractions. No index made of them grows."""
    for weight in weights:
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            values = tensors.distinct(weight.detach())
            factors = torch.empty_like(values).uniform_(0.5, 0.9, generator=tensors.generator(seed, weight.device))
            values.copy_(values * factors if values.any() else factors)


def _is_rounded(tensor: Tensor) -> bool:
    """Whether it holds measured numbers, as opposed to a mask, labels, counts or quantised values."""
    plain = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.itemsize > 1
    return plain and not tensors.is_whole(tensor)
