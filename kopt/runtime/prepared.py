"""Prepared weights, kept in step with the weights that each call really passes."""

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kopt.errors import IncompatibleBundle
from kopt.graph import internals
from kopt.graph.convert import tensor_type
from kopt.graph.replacement import Program
from kopt.graph.weights import owned_tensors

_Home = tuple[torch.nn.Module, str]  # where the model keeps a weight

_pointer = torch.Tensor.data_ptr
_watching: "weakref.WeakSet[WeightStore]" = weakref.WeakSet()


@dataclass
class _Slot:
    program: Program
    # Holding the storage stops a new tensor from coming back at the same address with the same version.
    weights: list[torch.Tensor]
    versions: list[int]
    tensors: tuple[torch.Tensor, ...]
    homes: list[_Home | None]
    witnesses: list[torch.Tensor]


class WeightStore:
    """The prepared tensors of one loaded model, shared by all its graphs."""

    def __init__(self, model: Any = None) -> None:
        self._model = model
        self._slots: dict[object, _Slot] = {}
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._hooked: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._homes: dict[int, _Home] = {}

    @property
    def nbytes(self) -> int:
        """Memory held beyond the weights themselves."""
        slots = list(self._slots.values())
        weights = {internals.storage_id(weight) for slot in slots for weight in slot.weights}
        sizes = {internals.storage_id(x): x.untyped_storage().nbytes() for slot in slots for x in slot.tensors}
        return sum(size for storage, size in sizes.items() if storage not in weights)

    def get(self, program: Program, weights: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        key = (program.preparation, *((_pointer(x), x.shape, x.stride(), x.dtype) for x in weights))
        slot = self._slots.get(key)
        witnesses = slot.witnesses if slot else self.witnesses(weights)
        versions = internals.versions([*weights, *witnesses])
        if slot is None:
            held, homes = [weight.detach() for weight in weights], list(map(self._home, weights))
            slot = self._slots[key] = _Slot(program, held, versions, program.prepare(weights), homes, witnesses)
            if any(weight.is_inference() for weight in weights):
                self._watch_loads()
        elif slot.versions != versions:
            _overwrite(slot.tensors, program.prepare(weights))
            slot.versions = versions
        return slot.tensors

    def witnesses(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Batch norm in train mode writes its statistics without a new version. Its count of batches gets one."""
        modules = dict.fromkeys(home[0] for home in map(self._home, weights) if home and home[1].startswith("running_"))
        counts = (getattr(module, "num_batches_tracked", None) for module in modules)
        return [count for count in counts if isinstance(count, torch.Tensor)]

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
                feed.forget()

    def refresh(self) -> None:
        """Prepares every weight again, also those that the model has replaced since the last call."""
        with self.lock:
            wanted = [(slot.program, _successors(slot)) for slot in self._slots.values()]
            self.drop_unused()
            for slot in self._slots.values():
                slot.versions = internals.versions([*slot.weights, *slot.witnesses])
                _overwrite(slot.tensors, slot.program.prepare(slot.weights))
            for program, weights in wanted:
                if weights:
                    self.get(program, weights)
            _settle([tensor for slot in self._slots.values() for tensor in slot.tensors])

    def distrust(self) -> None:
        """Has the next call prepare again what came from weights that keep no version."""
        with self.lock:
            for slot in self._slots.values():
                if any(weight.is_inference() for weight in slot.weights):
                    slot.versions = []
            for feed in self.feeds:
                feed.forget()

    def _modules(self) -> Iterable[torch.nn.Module]:
        root = getattr(self._model, "__self__", self._model)
        return root.modules() if isinstance(root, torch.nn.Module) else ()

    def _home(self, weight: torch.Tensor) -> _Home | None:
        if _resident(self._homes.get(id(weight))) is not weight:
            self._homes = {
                id(value): (module, name)
                for module in self._modules()
                for name, value in (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                    *vars(module).items(),
                )
                if isinstance(value, torch.Tensor)
            }
        return self._homes.get(id(weight))

    def _watch_loads(self) -> None:
        """Parameters made in inference mode keep no version, so only a hook sees `load_state_dict` write them."""
        _watching.add(self)
        for module in self._modules():
            if module not in self._hooked and any(x.is_inference() for x in module.parameters(recurse=False)):
                self._hooked.add(module)
                weakref.finalize(self, module.register_load_state_dict_post_hook(_after_load).remove)


def _resident(home: _Home | None) -> Any:
    return getattr(*home, None) if home else None


def _successors(slot: _Slot) -> list[torch.Tensor]:
    """What the model now keeps in place of the slot's weights; nothing if a graph could not take them."""
    found = list(map(_resident, slot.homes))
    same = all(tensor_type(new) == tensor_type(old) for new, old in zip(found, slot.weights, strict=True))
    return found if same else []


def _after_load(module: torch.nn.Module, keys: Any) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    for store in list(_watching):
        store.distrust()


class Feed:
    """Finds the prepared tensors for one compiled graph. Layers that share the graph each bring their own weights."""

    def __init__(
        self, store: WeightStore, needs: Sequence[tuple[Program, Sequence[int]]], layouts: Sequence[str] = ()
    ) -> None:
        """`layouts` are those that the code was compiled for, and takes on trust."""
        self._store = store
        self._needs = needs
        self._pick = picker(sorted({position for _, positions in needs for position in positions}))
        self._ready: dict[tuple[int, ...], tuple[list[int], list[torch.Tensor], list[torch.Tensor]]] = {}
        # The only answer that it has, if the last call found that unchanged. Any other answer is another list.
        self.likely: list[torch.Tensor] | None = None
        self._layouts = layouts
        with store.lock:
            store.feeds.add(self)

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        weights = self._pick(args)
        key = tuple(map(_pointer, weights))
        known = self._ready.get(key)
        if known is not None and known[0] == internals.versions([*weights, *known[2]] if known[2] else weights):
            self.likely = known[1] if len(self._ready) == 1 else None
            return known[1]
        self.likely = None
        with self._store.lock:
            witnesses = known[2] if known else self._store.witnesses(weights)
            versions = internals.versions([*weights, *witnesses])
            if known is None:
                self._store.drop_unused(weights)
            tensors = [tensor for group in self.groups(args) for tensor in group]
            self._check_layouts(tensors)
            if known is None or not any(map(internals.volatile, weights)):  # those come here on every call
                _settle(tensors)
            self._ready[key] = (versions, tensors, witnesses)
        return tensors

    def forget(self) -> None:
        self._ready.clear()
        self.likely = None

    def _check_layouts(self, tensors: Sequence[torch.Tensor]) -> None:
        """They can follow the weights' values, and Dynamo misses a weight that is resized through `.data`."""
        for found, wanted in zip(map(layout_of, tensors), self._layouts, strict=False):
            if found != wanted:
                raise IncompatibleBundle(
                    f"These weights are prepared into {found}, and the code was compiled for {wanted}. "
                    "Build the bundle again with them."
                )

    def groups(self, args: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
        # A mask that `prepare` makes with `device="cuda"` goes to the current GPU, which need not be the model's.
        gpu = next((x.device for x in args if isinstance(x, torch.Tensor) and x.is_cuda), None)
        with self._store.lock, torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
            return [self._store.get(program, [args[i] for i in positions]) for program, positions in self._needs]


def layout_of(tensor: torch.Tensor) -> str:
    """Strides that address nothing count as 0."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    steps = [step if size > 1 and tensor.numel() else 0 for size, step in pairs]
    return f"{tensor.dtype}{list(tensor.shape)} with strides {steps} on {tensor.device.type}"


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
