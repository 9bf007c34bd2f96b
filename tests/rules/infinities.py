"""Plants infinities and NaNs in a rule's inputs, and compares where they come out."""

import math

import torch

PLANTED = ((math.inf,), (-math.inf,), (math.inf, -math.inf), (math.inf, math.inf), (math.nan,))


def planted(rng, tensor, values):
    """A copy with the same strides. Most values lie near each other, so that one sum meets several."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    place = [rng.randrange(size) for size in tensor.shape]
    for value in values:
        copy[tuple(place)] = value
        for dim in rng.sample(range(len(place)), min(len(place), 1)):
            place[dim] = (place[dim] + 1) % tensor.shape[dim]
    return copy


def kinds(tensor):
    """0 for a finite value, 1 and -1 for the infinities, and 2 for NaN."""
    return torch.where(tensor.isfinite(), 0, tensor.nan_to_num(2, 1, -1)).int()


def assert_same(found, exact, tolerance=1e-5):
    """NaN and each infinity are where the reference has them, and every other value is close."""
    assert torch.equal(kinds(found), kinds(exact))
    found, exact = (x.double().nan_to_num(0, 0, 0) for x in (found, exact))
    torch.testing.assert_close(found, exact, rtol=tolerance, atol=tolerance * exact.abs().mean().item())
