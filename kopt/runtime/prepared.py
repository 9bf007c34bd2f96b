"""Prepared weights, kept in step with the weights that each call really passes."""

import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kopt.graph import internals
from kopt.graph.replacement import Program
from kopt.graph.weights import owned_tensors

_pointer = torch.Tensor.data_ptr
_watching: "weakref.WeakSet[WeightStore]" = weakref.WeakSet()


@dataclass
class _Slot:
    program: Program
    # Holding the storage stops a new tensor from coming back at the same address with the same version.
    weights: list[torch.Tensor]
    versions: list[int]
    tensors: tuple[torch.Tensor, ...]


class WeightStore:
    """The prepared tensors of one loaded model, shared by all its graphs."""

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self._slots: dict[object, _Slot] = {}
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._hooked: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        """Memory held beyond the weights themselves."""
        slots = list(self._slots.values())
        weights = {internals.storage_id(weight) for slot in slots for weight in slot.weights}
        sizes = {internals.storage_id(x): x.untyped_storage().nbytes() for slot in slots for x in slot.tensors}
        return sum(size for storage, size in sizes.items() if storage not in weights)

    def get(self, program: Program, weights: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        key = (program.preparation, *((_pointer(x), x.shape, x.stride(), x.dtype) for x in weights))
        versions = internals.versions(weights)
        slot = self._slots.get(key)
        if slot is None:
            slot = self._slots[key] = _Slot(program, [w.detach() for w in weights], versions, program.prepare(weights))
            if any(weight.is_inference() for weight in weights):
                self._watch_loads()
        elif slot.versions != versions:
            _overwrite(slot.tensors, program.prepare(weights))
            slot.versions = versions
        return slot.tensors

    def drop_unused(self, in_use: Sequence[torch.Tensor] = ()) -> None:
        """Frees what was prepared from weights that the model has let go of."""
        held = (*owned_tensors(self._model), *in_use)
        live = {internals.storage_id(tensor) for tensor in held if tensor.layout == torch.strided}
        dead = [
            key for key, slot in self._slots.items() if not live.issuperset(map(internals.storage_id, slot.weights))
        ]
        for key in dead:
            del self._slots[key]
        if dead:
            for feed in self.feeds:
                feed.ready.clear()

    def refresh(self) -> None:
        with self.lock:
            self.drop_unused()
            for slot in self._slots.values():
                _overwrite(slot.tensors, slot.program.prepare(slot.weights))
                _settle(slot.tensors)

    def distrust(self) -> None:
        """Has the next call prepare again what came from weights that keep no version."""
        with self.lock:
            for slot in self._slots.values():
                if any(weight.is_inference() for weight in slot.weights):
                    slot.versions = []
            for feed in self.feeds:
                feed.ready.clear()

    def _watch_loads(self) -> None:
        """Parameters made in inference mode keep no version, so only a hook sees `load_state_dict` write them."""
        _watching.add(self)
        root = getattr(self._model, "__self__", self._model)
        for module in root.modules() if isinstance(root, torch.nn.Module) else ():
            if module not in self._hooked and any(x.is_inference() for x in module.parameters(recurse=False)):
                self._hooked.add(module)
                weakref.finalize(self, module.register_load_state_dict_post_hook(_after_load).remove)


def _after_load(module: torch.nn.Module, keys: Any) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    for store in list(_watching):
        store.distrust()


class Feed:
    """Finds the prepared tensors for one compiled graph. Layers that share the graph each bring their own weights."""

    def __init__(self, store: WeightStore, needs: Sequence[tuple[Program, Sequence[int]]]) -> None:
        self._store = store
        self._needs = needs
        self._pick = picker(sorted({position for _, positions in needs for position in positions}))
        self.ready: dict[tuple[int, ...], tuple[list[int], list[torch.Tensor]]] = {}
        with store.lock:
            store.feeds.add(self)

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        weights = self._pick(args)
        key = tuple(map(_pointer, weights))
        versions = internals.versions(weights)
        known = self.ready.get(key)
        if known is not None and known[0] == versions:
            return known[1]
        with self._store.lock:
            if known is None:
                self._store.drop_unused(weights)
            tensors = [tensor for group in self.groups(args) for tensor in group]
            if known is None or not any(map(internals.volatile, weights)):  # those come here on every call
                _settle(tensors)
            self.ready[key] = (versions, tensors)
        return tensors

    def groups(self, args: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
        with self._store.lock:
            return [self._store.get(program, [args[i] for i in positions]) for program, positions in self._needs]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) < 2:
        return lambda args: [args[position] for position in positions]
    return operator.itemgetter(*positions)


def _overwrite(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
    """Keeps addresses, so that recorded CUDA graphs stay valid."""
    for target, source in zip(old, new, strict=True):
        if internals.storage_id(target) != internals.storage_id(source):
            target.untyped_storage().copy_(source.untyped_storage())


def _settle(tensors: Sequence[torch.Tensor]) -> None:
    """Another thread may read these on another stream. This runs only after weights change."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
