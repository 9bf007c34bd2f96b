"""What a loaded model keeps of `prepare`'s results: all when it is frozen, and else those that depend on no weight."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kopt._torch.serving.tensors import storage_id
from kopt._torch.serving.tracing import picker
from kopt.errors import IncompatibleBundle
from kopt.graph.convert import tensor_type
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.weights import Home, homes, owned_tensors

_pointer = torch.Tensor.data_ptr


@dataclass
class _Slot:
    replacement: LoadedReplacement
    # Holding the storage stops a new tensor from coming back at the same address.
    weights: list[torch.Tensor]
    tensors: tuple[torch.Tensor, ...]
    homes: list[Home | None]

    def __post_init__(self) -> None:
        self._places = list(map(_pointer, self.weights))

    def is_among(self, storages: set[int]) -> bool:
        """A storage moves when it is resized, as to offload it, and another weight may then take its address."""
        return storages.issuperset(map(storage_id, self.weights)) and self._places == list(map(_pointer, self.weights))


class WeightStore:
    """The prepared tensors of one loaded model, shared by all its graphs."""

    def __init__(self, model: Any = None, frozen: bool = False) -> None:
        self._model, self.frozen = model, frozen
        self._slots: dict[object, _Slot] = {}
        self._homes: dict[int, Home] = {}
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()  # each is told to `forget` when tensors are freed
        self.lock = threading.RLock()
        self.temporary_bytes = 0  # the most that one replacement prepares within a call

    @property
    def nbytes(self) -> int:
        """The most memory that prepared tensors take, beyond the weights themselves."""
        slots = list(self._slots.values())
        weights = {storage_id(weight) for slot in slots for weight in slot.weights}
        sizes = {storage_id(x): x.untyped_storage().nbytes() for slot in slots for x in slot.tensors}
        return self.temporary_bytes + sum(size for storage, size in sizes.items() if storage not in weights)

    def get(self, replacement: LoadedReplacement, weights: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        places = [_pointer(x) if self.frozen else x.device for x in weights]
        key = (replacement.preparation, *places, *map(tensor_type, weights))
        if key in self._slots:
            return self._slots[key].tensors
        made = replacement.prepare(weights)
        if self.frozen:
            slot = _Slot(replacement, [x.detach() for x in weights], made, list(map(self._home, weights)))
        else:
            slot = _Slot(replacement, [], replacement.constants(weights, made), [])
        self._slots[key] = slot
        return slot.tensors

    def drop_unused(self, in_use: Sequence[torch.Tensor] = ()) -> None:
        """Frees what was prepared from weights that have moved, or that the model has let go of."""
        held = (*owned_tensors(self._model), *in_use)
        live = {storage_id(tensor) for tensor in held if tensor.layout == torch.strided}
        dead = [key for key, slot in self._slots.items() if not slot.is_among(live)]
        for key in dead:
            del self._slots[key]
        if dead:
            for reader in self.readers:
                reader.forget()

    def refresh(self) -> None:
        """Prepares every weight again, also those that the model has replaced since the last call."""
        if not self.frozen:
            return
        with self.lock:
            wanted = [(slot.replacement, _successors(slot)) for slot in self._slots.values()]
            self.drop_unused()
            for slot in self._slots.values():
                _overwrite(slot.tensors, slot.replacement.prepare(slot.weights))
            for replacement, weights in wanted:
                if weights:
                    self.get(replacement, weights)
            _settle([tensor for slot in self._slots.values() for tensor in slot.tensors])

    def _home(self, weight: torch.Tensor) -> Home | None:
        if _resident(self._homes.get(id(weight))) is not weight:
            self._homes = homes(self._model)
        return self._homes.get(id(weight))


def _resident(home: Home | None) -> Any:
    return getattr(*home, None) if home else None


def _successors(slot: _Slot) -> list[torch.Tensor]:
    """What the model now keeps in place of the slot's weights; nothing if a graph could not take them."""
    found = list(map(_resident, slot.homes))
    same = all(tensor_type(new) == tensor_type(old) for new, old in zip(found, slot.weights, strict=True))
    return found if same else []


class PreparedInputs:
    """Finds the prepared tensors for one compiled graph. Layers that share the graph each bring their own weights."""

    def __init__(
        self, store: WeightStore, needs: Sequence[tuple[LoadedReplacement, Sequence[int]]], layouts: Sequence[str] = ()
    ) -> None:
        """`layouts` are those that the code was compiled for, and takes on trust."""
        self._store = store
        self._needs = needs
        self._pick = picker(sorted({i for _, positions in needs for i in positions}) if store.frozen else ())
        self._ready: dict[tuple[int, ...], list[torch.Tensor]] = {}
        self._layouts = layouts
        with store.lock:
            store.readers.add(self)

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        weights = self._pick(args)
        key = tuple(map(_pointer, weights))
        if (known := self._ready.get(key)) is not None:
            return known
        with self._store.lock, on_gpu_of(args):
            self._store.drop_unused(weights)
            groups = [self._store.get(one, [args[i] for i in positions]) for one, positions in self._needs]
            tensors = [tensor for group in groups for tensor in group]
            _check_layouts(list(map(layout_of, tensors)), self._layouts)
            _settle(tensors)
            self._ready[key] = tensors
        return tensors

    def forget(self) -> None:
        self._ready.clear()


def on_gpu_of(values: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """What a source makes with `device="cuda"` goes to the current GPU, which need not be the model's."""
    gpu = next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)
    return torch.cuda.device(gpu) if gpu else contextlib.nullcontext()


def layout_of(tensor: torch.Tensor) -> str:
    """Strides that address nothing count as 0."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    steps = [step if size > 1 and tensor.numel() else 0 for size, step in pairs]
    return f"{tensor.dtype}{list(tensor.shape)} with strides {steps} on {tensor.device.type}"


def _check_layouts(layouts: Sequence[str], compiled_for: Sequence[str]) -> None:
    """They can follow the weights' values, and Dynamo misses a weight that is resized through `.data`."""
    for found, wanted in zip(layouts, compiled_for, strict=False):
        if found != wanted:
            raise IncompatibleBundle(
                f"These weights are prepared into {found}, and the code was compiled for {wanted}. "
                "Build the bundle again with them."
            )


def _overwrite(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
    """Keeps addresses, so that recorded CUDA graphs stay valid."""
    _check_layouts(list(map(layout_of, new)), list(map(layout_of, old)))
    for target, source in zip(old, new, strict=True):
        if storage_id(target) != storage_id(source):
            target.untyped_storage().copy_(source.untyped_storage())


def _settle(tensors: Sequence[torch.Tensor]) -> None:
    """Another thread may read these on another stream. This runs only after weights are prepared."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
