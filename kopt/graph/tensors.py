"""Copying and comparing tensors whatever their strides."""

import torch
from torch import Tensor

from kopt._torch.serving.tensors import is_strided

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is of a subclass that runs its own ops, as a quantised weight is. It may refuse any op of ours."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose values lie in one storage."""
    return is_strided(value) and not (value.is_meta or is_opaque(value))


def parts(tensor: Tensor, name: str = "") -> dict[str, Tensor]:
    """By name, the tensors that hold an opaque one's values. Any other is its own only part."""
    if not is_opaque(tensor):
        return {name: tensor}
    keys = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    inner = {f"{name}.{key}": value for key in keys if isinstance(value := getattr(tensor, key), Tensor)}
    return {path: part for key, value in inner.items() for path, part in parts(value, key).items()}


def is_real(tensor: Tensor) -> bool:
    """Whether it holds rounded numbers, as opposed to integers or booleans."""
    return tensor.is_floating_point() or tensor.is_complex()


def span(tensor: Tensor) -> int:
    """The number of elements from its first to its last, gaps included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0


def is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def once(tensor: Tensor) -> Tensor:
    """With size 1 in each dimension that is broadcast."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def distinct(tensor: Tensor) -> Tensor:
    """A view that holds each element once, so that it can be written."""
    shape = [size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    reach = 0
    for step, size in sorted(zip(tensor.stride(), shape, strict=True)):
        if size > 1 and step <= reach:  # overlapping windows
            return tensor.as_strided((span(tensor),), (1,))
        reach += max(size - 1, 0) * step
    return tensor.as_strided(shape, tensor.stride())


def blank(tensor: Tensor) -> Tensor:
    """Unwritten memory with its strides and alignment, so that the same compiled kernels serve both."""
    offset = int(tensor.storage_offset()) % 16
    memory = torch.empty(offset + span(tensor), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset).detach()


def fill(target: Tensor, source: Tensor) -> Tensor:
    """Copies between tensors of one shape, where `target` may be expanded or overlap itself."""
    if target.stride() == source.stride():
        distinct(target).copy_(distinct(source))
    else:
        once = tuple(slice(None) if step else slice(1) for step in target.stride())
        target[once].copy_(source[once])
    return target


def copy(tensor: Tensor) -> Tensor:
    return fill(blank(tensor), tensor.detach())


def word(dtype: torch.dtype) -> torch.dtype:
    """The integer type as wide as one element, or as half of a complex128."""
    return _WORDS[min(dtype.itemsize, 8)]


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    return bool(compare_bits(a, b))


def compare_bits(a: Tensor, b: Tensor) -> bool | Tensor:
    """`same_bits` without a wait for the GPU, where the answer is a tensor."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.stride() == b.stride():
        a, b = distinct(a), distinct(b)
    a, b = (x.view(word(x.dtype)) for x in map(as_real, (a, b)))
    return (a == b).all() if a.is_cuda else torch.equal(a, b)


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of floats; any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def spots(tensor: Tensor, count: int) -> Tensor:
    """Flat positions for `take`: all, or `count` scattered ones that depend on its size alone."""
    if tensor.numel() <= count:
        return torch.arange(tensor.numel(), device=tensor.device)
    # Floats, because CUDA's randint is uneven over ranges near 2^32.
    unit = torch.rand(count, generator=generator(0, tensor.device), dtype=torch.float64, device=tensor.device)
    return (unit * tensor.numel()).long().clamp_(max=tensor.numel() - 1)


def is_whole(tensor: Tensor) -> bool:
    """Whether a float tensor holds a mask, labels or counts, which were never rounded."""
    values = distinct(tensor)
    if tensor.is_complex() or not tensor.numel():
        return False
    first = values[(slice(8),) * values.dim()]
    if not torch.equal(first, first.round()):
        return False
    # Large floats are whole numbers whatever they measure.
    return torch.equal(values, values.round()) and bool(values.abs().min() < 1 / 16 / torch.finfo(tensor.dtype).eps)
