"""What all the keys k[..., N, D] of a head have in common. A softmax over the keys is the same without it.

In each channel it is the value nearest to 0 if all have one sign, and otherwise 0. So taking it away makes no key
larger, and spares the scores the rounding of a large offset.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import torch


def centre_of(k):
    """A key that is not finite may be masked, so it must not reach the others."""
    centre = k.amin(-2, keepdim=True).clamp(min=0) + k.amax(-2, keepdim=True).clamp(max=0)
    return torch.where(centre.isfinite(), centre, 0.0).float()
