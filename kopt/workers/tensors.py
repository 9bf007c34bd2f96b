"""Captured tensors as files of raw bytes, and digests of tensors. A region's graph says how to read a file."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy
import torch

from kopt.errors import ResourceError
from kopt.graph.ir import Tensor

_ROW = 4096
_CHUNK = _ROW * 8192


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.resolve_conj().resolve_neg().view(torch.uint8)


def write(content: torch.Tensor, path: str) -> None:
    try:
        with Path(path).open("wb") as file:
            file.write(content.numpy().data)
    except OSError as error:
        raise ResourceError(
            f"Could not write a captured tensor to {path}: {error.strerror}. Free some space, or use --work-dir."
        ) from None


def read(path: str) -> torch.Tensor:
    return torch.from_numpy(numpy.fromfile(path, dtype=numpy.uint8))


def restore(content: torch.Tensor, tensor: Tensor, device: torch.device) -> torch.Tensor:
    flat = content.to(device if tensor.device == device.type else "cpu")
    dtype = getattr(torch, tensor.dtype)
    return (flat.view(dtype) if len(flat) else flat.to(dtype)).as_strided(tensor.shape, tensor.stride)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Changes when values do. Row and column sums stand in for the bytes, so that gigabytes stay on their device."""
    state = hashlib.sha256()
    for tensor in tensors:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            continue
        for chunk in raw_bytes(tensor).split(_CHUNK):
            whole = len(chunk) // _ROW * _ROW
            rows = chunk[:whole].view(-1, _ROW).int()
            state.update(torch.cat([rows.sum(0), rows.sum(1), chunk[whole:].long()]).cpu().numpy().tobytes())
    return state.hexdigest()
