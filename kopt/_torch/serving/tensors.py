"""Telling tensors' kinds and memory apart, counting writes, and putting a tensor's layout on other memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch._C._dynamo.guards import TensorGuards

copy_all = torch._foreach_copy_


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def is_strided(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor that has strides, as sparse and nested ones do not."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def same_tensors(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Checks that others have these sizes, strides and types, in the same modes. It keeps no reference to them."""
    check: Callable[..., bool] = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def on_storage(like: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def in_new_memory(like: torch.Tensor) -> torch.Tensor:
    """Unlike `empty_strided`, it launches no fill in deterministic mode."""
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    return on_storage(like, torch.UntypedStorage(max(span, 0) * like.element_size(), device=like.device), 0)


def borrowed(value: Any) -> Any:
    """A tensor on the same memory, which does not keep it allocated. It can be written in and out of inference mode."""
    if not isinstance(value, torch.Tensor):
        return value
    owner = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), value.device, owner.nbytes())
    with torch.inference_mode(False):
        return on_storage(value, storage, int(value.storage_offset()))  # type: ignore[arg-type]
