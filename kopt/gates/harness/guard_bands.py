"""Runs a replacement on poisoned memory between guard bands, and reports what it touched that is not its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.ops import OpOverload, tree_leaves
from kopt._torch.serving.tensors import storage_id
from kopt.capture.dispatch_mode import EagerDispatchMode
from kopt.gates.numerics import slices
from kopt.graph import tensors
from kopt.graph.replacement import LoadedReplacement

_ALIGNMENT = 256
_LEAST_BAND = 2**16
_RESULTS_SHARE = 1 / 32  # of the device's memory: a banded tensor is held until the run ends
_LARGE = 0x7B  # as every byte of a float or an integer: a very large finite number
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_WRITTEN = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"}


class BandedTensor:
    """A poisoned tensor with the type of `like`, and a band on each side.

    The poison is a small negative integer, whose bits are a NaN in every float type. It differs from buffer to
    buffer, so that copying one band over another shows.
    """

    def __init__(self, like: Tensor, device: torch.device, serial: int, offset: int = 0) -> None:
        nbytes = (offset + tensors.span(like)) * like.itemsize
        band = (_LEAST_BAND + nbytes // 64) // _ALIGNMENT * _ALIGNMENT
        word = tensors.word(like.dtype)
        self.poison = -1 - serial % 63
        memory = torch.full(((2 * band + nbytes) // word.itemsize,), self.poison, dtype=word, device=device)
        self.bands = memory[: band // word.itemsize], memory[(band + nbytes) // word.itemsize :]
        self.body = memory[band // word.itemsize : (band + nbytes) // word.itemsize]
        # A storage of its own keeps the band out of `storage_offset` and `as_strided`.
        storage = memory.untyped_storage()[band : band + nbytes]
        self.tensor = torch.empty(0, dtype=like.dtype, device=device).set_(storage, offset, like.shape, like.stride())

    def breach(self) -> str | None:
        before, after = torch.stack([(band != self.poison).any() for band in self.bands]).tolist()
        return "past the end" if after else "before the start" if before else None


def _intact(buffers: Sequence[BandedTensor]) -> bool:
    """All bands at one look: a deep region has thousands, and each answer from the GPU is a wait."""
    alike: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = {}
    for buffer in buffers:
        alike.setdefault((buffer.poison, buffer.body.dtype, buffer.body.device), []).extend(buffer.bands)
    return all(bool((torch.cat(bands) == key[0]).all()) for key, bands in alike.items())


class BandedAllocator(EagerDispatchMode):
    """Hands out banded tensors in place of new ones. With `large`, unwritten memory is huge where it would be NaN."""

    def __init__(self, serial: int = 0, large: bool = False) -> None:
        super().__init__()
        self.serial, self.large = serial, large
        self.buffers: list[BandedTensor] = []
        self._results_bytes = 0

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        made = op(*args, **kwargs)
        name = op.overloadpacket.__name__ if isinstance(op, OpOverload) else None
        if name not in _UNWRITTEN | _WRITTEN:
            return self._result(made, (args, kwargs)) if name and type(made) is Tensor else made
        if "out" in kwargs or not made.numel() or made.is_meta:
            return made
        like, device = _type_of(made), made.device
        if name in _UNWRITTEN:
            made = None  # its memory can serve the banded one
        buffer = BandedTensor(like, device, self.serial + len(self.buffers))
        self.buffers.append(buffer)
        if made is not None:
            tensors.fill(buffer.tensor, made)
        elif like.dtype == torch.bool:
            buffer.body.fill_(not self.large)
        elif self.large:
            buffer.body.view(torch.uint8).fill_(_LARGE)
        return buffer.tensor

    def copy(self, tensor: Tensor) -> Tensor:
        offset = int(tensor.storage_offset()) % 16
        self.buffers.append(BandedTensor(tensor, tensor.device, self.serial + len(self.buffers), offset))
        return tensors.fill(self.buffers[-1].tensor, tensor.detach())

    def breach(self) -> str | None:
        if _intact(self.buffers):
            return None
        for buffer in self.buffers:
            if side := buffer.breach():
                return f"wrote {side} of a tensor of shape {tuple(buffer.tensor.shape)}"
        return None

    def _result(self, made: Tensor, arguments: Any) -> Tensor:
        """A kernel may be given any op's result, such as a copy or a product to finish in place."""
        given = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        if made.is_meta or not made.numel() or any(x.layout != torch.strided for x in (made, *given)):
            return made
        is_view = storage_id(made) in map(storage_id, given)
        if is_view or self._results_bytes + made.nbytes > slices.device_memory(made.device) * _RESULTS_SHARE:
            return made
        self._results_bytes += made.nbytes
        return self.copy(made)


class BandedReplacement:
    """A replacement with banded copies of its inputs. From draw to draw, their values change and not their place.

    It may write the inputs at `written`, whose new values follow its results.
    """

    def __init__(
        self, replacement: LoadedReplacement, inputs: Sequence[Tensor], data: int, written: Sequence[int] = ()
    ) -> None:
        self.replacement, self.data, self.written = replacement, data, written
        self._copies = [BandedTensor(x, x.device, i, int(x.storage_offset()) % 16) for i, x in enumerate(inputs)]

    def run(self, inputs: Sequence[Tensor], large: bool = False) -> tuple[list[Tensor], str | None]:
        """The outputs, and what the replacement did wrong other than compute them."""
        copies = [tensors.fill(buffer.tensor, x) for buffer, x in zip(self._copies, inputs, strict=True)]
        with BandedAllocator(len(copies), large) as allocator:
            prepared = self.replacement.prepare(copies[self.data :])
        before = [tensors.copy(x) for x in prepared] if self.replacement.prepares else []
        with allocator:
            outputs = list(self.replacement.run(copies[: self.data], prepared))
        outputs += [tensors.copy(copies[i]) for i in self.written]

        intact = _intact(self._copies)
        for i, (buffer, given) in enumerate(zip(self._copies, inputs, strict=True)):
            if i not in self.written and not tensors.same_bits(buffer.tensor, given):
                return outputs, f"it wrote to input {i}"
            if not intact and (side := buffer.breach()):
                return outputs, f"it wrote {side} of input {i}"
        for i, (now, then) in enumerate(zip(prepared, before, strict=False)):
            if not tensors.same_bits(now, then):
                return outputs, f"`run` wrote to prepared tensor {i}"
        if breach := allocator.breach():
            return outputs, f"it {breach} that it allocated"
        read_only = {storage_id(x) for x in (*copies, *prepared)}
        for i, output in enumerate(outputs):
            if type(output) is not Tensor:
                return outputs, f"output {i} is a {type(output).__name__}, and must be a plain tensor"
            if storage_id(output) in read_only:
                return outputs, f"output {i} shares memory with an input or a prepared tensor"
        return outputs, None


def _type_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
