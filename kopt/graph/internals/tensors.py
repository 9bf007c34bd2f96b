"""Telling tensors' memory apart, and noticing writes to it."""

import itertools
import operator
from collections.abc import Sequence

import torch

_version = operator.attrgetter("_version")
_serial = itertools.count()


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """`version` of each, quickly enough for every call. A tensor that is `volatile` never has the same one twice."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [next(_serial) if volatile(tensor) else version(tensor) for tensor in tensors]


def volatile(tensor: torch.Tensor) -> bool:
    """Whether it may be state, such as a cache, whose writes leave no trace."""
    return tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)
