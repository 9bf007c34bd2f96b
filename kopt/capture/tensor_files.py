"""Captured tensors as files of raw bytes, and digests of tensors. A region's graph says how to read a file."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy
import torch

from kopt.errors import ResourceError
from kopt.graph.ir import Tensor
from kopt.graph.tensors import parts
from kopt.workers.lock import DeviceLock

_ROW = 4096
_CHUNK = _ROW * 8192
_LARGE_BYTES, _HELD_BYTES = 2**26, 2**30


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return flat.resolve_conj().resolve_neg().view(torch.uint8)


class TensorWriter:
    """Saves tensors while the device's lock is held, and gives that up only for what takes longer than a new turn."""

    def __init__(self, lock: DeviceLock) -> None:
        self._lock = lock
        self._held: dict[str, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor, path: str) -> None:
        raw = raw_bytes(tensor)
        if len(raw) < _LARGE_BYTES and sum(map(len, self._held.values())) < _HELD_BYTES:
            content = torch.empty(len(raw), dtype=torch.uint8, device="cpu")
        else:
            with self._lock.released():
                self.flush()
                content = torch.zeros(len(raw), dtype=torch.uint8, device="cpu")  # new pages are slower than the copy
        self._held[path] = content.copy_(raw)

    def flush(self) -> None:
        while self._held:
            path, content = self._held.popitem()
            write(content, path)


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
    for tensor in (part for whole in tensors for part in parts(whole).values()):
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            continue
        for chunk in raw_bytes(tensor).split(_CHUNK):
            whole = len(chunk) // _ROW * _ROW
            rows = chunk[:whole].view(-1, _ROW).int()
            state.update(torch.cat([rows.sum(0), rows.sum(1), chunk[whole:].long()]).cpu().numpy().tobytes())
    return state.hexdigest()
