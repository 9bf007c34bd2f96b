"""Leaves a model and a call's arguments as they were found, whatever a run writes or rebinds."""

import contextlib
import functools
import logging
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime import KernelInterface

from kopt.errors import SpecError
from kopt.gates import tensors
from kopt.graph import internals
from kopt.graph.interpreter import around_launches
from kopt.spec import Call

_COPIED_BYTES = 2**28
_DEPTH = 6  # of containers and objects below a module or an argument
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, KernelInterface)
_SLOTS = ("_parameters", "_buffers", "_modules")
# For a tensor that was written and then restored: the version that it has now, and the one that it had before.
_restored = WeakIdKeyDictionary()


class Reachable:
    """The tensors, by name, and the dicts and lists that a model and a call's arguments hold."""

    def __init__(self, model: Any, call: Call) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.containers: list[dict[Any, Any] | list[Any]] = []
        self._seen: set[int] = set()
        for name, value in (*enumerate(call.args), *call.kwargs.items()):
            self._visit(f"argument {name}", value, _DEPTH, True)
        self._visit("model", getattr(model, "__self__", model), _DEPTH, False)
        for name, value in _closure(model).items():
            self._visit(name, value, _DEPTH, False)

    def _visit(self, name: str, value: Any, depth: int, whole: bool) -> None:
        """Other threads may share a model's helper objects, so unless `whole` those count only if they hold tensors."""
        if isinstance(value, Tensor):
            for path, part in tensors.parts(value, name).items():
                if part.layout == torch.strided and not (part.is_meta or part.is_nested):
                    self.tensors[path] = part
            return
        if not depth or id(value) in self._seen or isinstance(value, _SHARED):
            return
        is_module = isinstance(value, torch.nn.Module)
        content = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
        if not isinstance(content, dict | list | tuple):
            return
        self._seen.add(id(value))
        found, held = len(self.tensors), len(self.containers)
        if not isinstance(content, tuple):
            self.containers.append(content)
        for key, item in list(content.items() if isinstance(content, dict) else enumerate(content)):
            inner = name if is_module and key in _SLOTS else f"{name}.{key}"
            self._visit(inner, item, _DEPTH if is_module else depth - 1, whole)
        if content is not value and not (whole or is_module) and found == len(self.tensors):
            del self.containers[held:]


def _closure(model: Any) -> dict[str, Any]:
    """What a plain function closes over or names among its globals."""
    if not isinstance(model, types.FunctionType):
        return {}
    found = {name: model.__globals__[name] for name in model.__code__.co_names if name in model.__globals__}
    for name, cell in zip(model.__code__.co_freevars, model.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            found[name] = cell.cell_contents
    return found


class _CopyOnWrite(tensors.Watcher):
    """Calls `save` with each tensor that an op is about to write, and `keep` with each that NumPy may be handed."""

    def __init__(self, save: Callable[[Tensor], None], keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.save, self.keep = save, keep

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(op, internals.OpOverload) and internals.schema_of(op).is_mutable:
            for i, formal in enumerate(internals.schema_of(op).arguments):
                if formal.alias_info and formal.alias_info.is_write:
                    for tensor in internals.tree_leaves(args[i] if i < len(args) else kwargs.get(formal.name)):
                        for part in tensors.parts(tensor).values() if isinstance(tensor, Tensor) else ():
                            if part.layout == torch.strided:
                                self.save(part)
        elif op is torch.ops.aten.detach.default and tensors.is_plain(args[0]) and args[0].is_cpu:
            self.keep(args[0])
        return op(*args, **kwargs)


class Snapshot:
    """The state of a model and a call. It copies small tensors, and large ones that `probe` once found `written`."""

    def __init__(self, model: Any, call: Call, written: Collection[str] | None = None) -> None:
        self.model, self.call, self.written = model, call, written
        found = Reachable(model, call)
        self.tensors = found.tensors
        self.gpus = sorted({tensor.device.index for tensor in self.tensors.values() if tensor.is_cuda})
        self.versions = {name: _version(tensor) for name, tensor in self.tensors.items()}
        self.layouts = {name: _layout(tensor) for name, tensor in self.tensors.items()}
        self.contents = [(held, list(held.items() if isinstance(held, dict) else held)) for held in found.containers]
        self.copies: dict[str, Tensor] = {}
        room = _COPIED_BYTES
        # Some ops write without saying so (batch norm's statistics), so small tensors are copied in any case.
        for name, tensor in sorted(
            self.tensors.items(), key=lambda x: (isinstance(x[1], torch.nn.Parameter), x[1].nbytes)
        ):
            if name in (written or ()) or (room := room - tensor.nbytes) >= 0:
                self.copies[name] = tensor.detach().clone()

    def probe(self, run: Callable[[], object] | None = None) -> set[str]:
        """Runs the model once, or `run`, to learn which tensors it writes or rebinds, and copies those first."""
        names: dict[int, list[str]] = {}
        for name, tensor in self.tensors.items():
            names.setdefault(internals.storage_id(tensor), []).append(name)
        written: set[str] = set()
        small = set(self.copies)

        def keep(tensor: Tensor) -> None:
            for name in names.get(internals.storage_id(tensor), ()):
                if name not in self.copies:
                    self.copies[name] = self.tensors[name].detach().clone()

        def save(tensor: Tensor) -> None:
            keep(tensor)
            written.update(names.pop(internals.storage_id(tensor), ()))

        def launch(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            """A Triton kernel's writes show only in the values."""
            given = {internals.storage_id(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
            large = [name for storage in given for name in names.get(storage, ()) if name not in self.copies]
            before = {name: self.tensors[name].detach().clone() for name in large}
            try:
                return run(*args, **kwargs)
            finally:
                self.copies |= {name: x for name, x in before.items() if not tensors.same_bits(x, self.tensors[name])}

        try:
            with self.same_randomness(), torch.no_grad(), _CopyOnWrite(save, keep), around_launches(launch):
                (run or functools.partial(self.model, *self.call.args, **self.call.kwargs))()
            written |= self.changed().keys()
            self.copies = {name: x for name, x in self.copies.items() if name in small or name in written}
            return written
        finally:
            self.restore()

    def same_randomness(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng(self.gpus)

    def changed(self) -> dict[str, Tensor]:
        """The tensors that are new, hold other values, or are known to be written."""
        now = Reachable(self.model, self.call).tensors
        kept = {name for name, x in now.items() if self.tensors.get(name) is x} - set(self.written or ())
        return {name: x for name, x in now.items() if name not in kept or self._differs(name)}

    def is_altered(self) -> bool:
        """Whether `restore` has anything to do."""
        return (
            not all(_holds(held, items) for held, items in self.contents)
            or any(_layout(tensor) != self.layouts[name] for name, tensor in self.tensors.items())
            or any(map(self._differs, self.tensors))
        )

    def restore(self) -> None:
        for held, items in self.contents:
            if not _holds(held, items):  # so that compiled code's guards keep their fast path
                _refill(held, items)
        for name, tensor in self.tensors.items():
            if _layout(tensor) != self.layouts[name]:  # after `unsqueeze_` and the like
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.as_strided_(*self.layouts[name])
        for name in filter(self._differs, self.tensors):
            tensor = self.tensors[name]
            if name not in self.copies:
                raise SpecError(
                    f"`{name}` was written, though the model's first run left it alone, and it was too large to "
                    "copy in advance. Its values are now changed. Make each run of the model write the same tensors."
                )
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensors.fill(tensor.detach(), self.copies[name])
        for name, tensor in self.tensors.items():
            if _version(tensor) != self.versions[name]:
                _restored[tensor] = internals.version(tensor), self.versions[name]

    def _differs(self, name: str) -> bool:
        tensor = self.tensors[name]
        touched = _version(tensor) != self.versions[name]
        # Each comparison waits for the device, so a parameter that the probe saw unwritten is taken at its version.
        trusted = self.written is not None and name not in self.written and isinstance(tensor, torch.nn.Parameter)
        if name not in self.copies or (trusted and not touched):
            return touched
        return not tensors.same_bits(tensor.detach(), self.copies[name])


def _version(tensor: Tensor) -> int:
    """A write that one snapshot has undone does not count for another, which may have no copy of the tensor."""
    now = internals.version(tensor)
    after, before = _restored.get(tensor, (now, now))
    return before if after == now else now


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _holds(held: dict[Any, Any] | list[Any], items: list[Any]) -> bool:
    if len(held) != len(items):
        return False
    if isinstance(held, list):
        return all(a is b for a, b in zip(held, items, strict=True))
    return all(key in held and held[key] is value for key, value in items)


def _refill(held: dict[Any, Any] | list[Any], items: list[Any]) -> None:
    if isinstance(held, list):
        held[:] = items
        return
    for key in held.keys() - {key for key, _ in items}:
        del held[key]
    for key, value in items:
        if key not in held or held[key] is not value:
            held[key] = value


@contextlib.contextmanager
def preserved(model: Any, call: Call) -> Iterator[Snapshot]:
    """Restores the model, the arguments and the random generators on leaving; `restore()` does the first two sooner.

    Where their tensors are too large to copy, the model first runs once, to learn which of them it writes.
    """
    snapshot = Snapshot(model, call)
    if len(snapshot.copies) < len(snapshot.tensors):
        # A model that raises will do so again inside the block, where the caller can explain it.
        with contextlib.suppress(Exception):
            snapshot.probe()
    try:
        with snapshot.same_randomness():
            yield snapshot
    finally:
        snapshot.restore()
