"""`_grouped_mm` in float64, which ATen does not have. It is the product of a mixture of experts."""

import torch
from torch import Tensor


def multiply_groups(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    """Where an operand is a matrix, `offs` holds the end of each group in it. Past the last, the result is 0."""
    if offs is None:
        return left @ right
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.dim() == 3:
        return multiply_groups(right.mT, left.mT, offs).mT
    result = left.new_zeros(len(left), right.shape[-1])
    for group, matrix in zip(groups, right, strict=True):
        if group.start < group.stop:
            result[group] = left[group] @ matrix
    return result
