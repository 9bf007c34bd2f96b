"""One CUDA graph, with the copies into its memory and out of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.cuda_graphs import Captured
from kopt._torch.serving.tensors import copy_all, on_storage
from kopt._torch.serving.tracing import picker
from kopt.graph.tensors import is_dense
from kopt.runtime.status import CallPath

Picker = Callable[[Sequence[Tensor]], Any]


class Recording:
    """`copied` and `written` are positions among the tensors that `replay` is given. `used` is when it last ran.

    One that copies a cache has `left` replays, before a recording of that cache in place would have been cheaper.
    """

    def __init__(
        self, captured: Captured, copied: Sequence[int], written: Collection[int], path: CallPath, left: float
    ) -> None:
        self._launch, buffers, self._outputs = captured
        self.path, self.used, self.left = path, 0, left
        own = dict(zip(copied, buffers, strict=True))
        self._copies_in = _copies(own)
        self._copies_out = _copies({position: x for position, x in own.items() if position in written})
        self._written = picker(list(written)) if written else None
        tensors = [x for x in self._outputs if isinstance(x, Tensor)]
        apart = len(set(map(_address, tensors))) == len(self._outputs)
        self._can_clone = apart and all(map(_fills_its_memory, tensors))

    def replay(self, tensors: Sequence[Tensor]) -> list[Any]:
        for own, pick in self._copies_in:
            copy_all(own, pick(tensors))
        self._launch()
        self.left -= 1
        for own, pick in self._copies_out:
            copy_all(pick(tensors), own)
        if self._written:
            torch.autograd.graph.increment_version(self._written(tensors))
        return list(map(Tensor.clone, self._outputs)) if self._can_clone else self._copy_outputs()

    def _copy_outputs(self) -> list[Any]:
        """They keep their strides, and those that share memory still do."""
        storages = {_address(x): x.untyped_storage() for x in self._outputs if isinstance(x, Tensor)}
        copies = {address: storage.clone() for address, storage in storages.items()}  # type: ignore[no-untyped-call]
        return [
            on_storage(x, copies[_address(x)], int(x.storage_offset())) if isinstance(x, Tensor) else x
            for x in self._outputs
        ]


def _copies(own: dict[int, Tensor]) -> list[tuple[list[Tensor], Picker]]:
    """Each is one launch, if it has one dtype. An expanded tensor cannot be written, so only its first rows are."""
    copies: list[tuple[list[Tensor], Picker]] = []
    alike: dict[torch.dtype, list[int]] = defaultdict(list)
    for position, x in own.items():
        repeats = [size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)]
        if any(repeats):
            first = tuple(slice(1 if repeated else None) for repeated in repeats)
            copies.append(([x[first]], lambda given, i=position, first=first: [given[i][first]]))  # type: ignore[misc]
        else:
            alike[x.dtype].append(position)
    return copies + [([own[i] for i in positions], picker(positions)) for positions in alike.values()]


def _fills_its_memory(x: Tensor) -> bool:
    """A clone then has the same strides."""
    return is_dense(x) and x.nbytes == x.untyped_storage().nbytes()


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
