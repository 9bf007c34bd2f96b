"""Leaves a model and a call's arguments as they were found, whatever a run writes or rebinds."""

import contextlib
import logging
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime import KernelInterface

from kopt._torch.serving.tensors import copy_all, is_strided, version
from kopt.errors import SpecError
from kopt.graph import tensors
from kopt.runtime.members import Slots, members_of
from kopt.spec import Call

_Container = MutableMapping[Any, Any] | list[Any]

_COPIED_BYTES = 2**28
_DEPTH = 6  # of containers and objects below a module or an argument
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, KernelInterface)
_ATOMS, _DICTS = frozenset((type(None), bool, int, float, str, set)), frozenset((dict, OrderedDict))
_SLOTS = ("_parameters", "_buffers", "_modules")
# For a tensor that was written and then restored: the version that it has now, and the one that it had before.
_restored = WeakIdKeyDictionary()


class Reachable:
    """The tensors, by name, and the dicts and lists that a model and a call's arguments hold."""

    def __init__(self, model: Any, call: Call) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.containers: list[_Container] = []
        self._seen: set[int] = set()
        for name, value in (*enumerate(call.args), *call.kwargs.items()):
            self._visit(f"argument {name}", value, _DEPTH, True)
        self._visit("model", getattr(model, "__self__", model), _DEPTH, False)
        for name, value in _closure(model).items():
            self._visit(name, value, _DEPTH, False)

    def _visit(self, name: str, value: Any, depth: int, whole: bool) -> None:
        """Other threads may share a model's helper objects, so unless `whole` those count only if they hold tensors."""
        if isinstance(value, Tensor):
            self.containers += [vars(value)] if whole else []  # a run may leave marks for the compiler there
            for path, part in tensors.parts(value, name).items():
                if is_strided(part) and not part.is_meta:
                    self.tensors[path] = part
            return
        if not depth or id(value) in self._seen or isinstance(value, _SHARED):
            return
        is_module = isinstance(value, torch.nn.Module)
        content = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
        content = slots if whole and isinstance(slots := members_of(value), Slots) else content
        if not isinstance(content, dict | Slots | list | tuple):
            return
        self._seen.add(id(value))
        found, held = len(self.tensors), len(self.containers)
        if not isinstance(content, tuple):
            self.containers.append(content)
        for key, item in list(enumerate(content) if isinstance(content, list | tuple) else content.items()):
            if is_module and type(item) in _DICTS and not item:  # most of a model is its modules' empty tables
                self.containers.append(item)
            elif type(item) not in _ATOMS:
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


class Snapshot:
    """The state of a model and a call. It copies small tensors, and large ones that are known to be `written`.

    With `spill`, it copies the other large ones too, to the host: a cache may fill most of its GPU. Without
    `parameters`, it copies none of those.
    """

    def __init__(
        self,
        model: Any,
        call: Call,
        written: Collection[str] | None = None,
        spill: bool = False,
        parameters: bool = True,
    ) -> None:
        self.model, self.call, self.written = model, call, written
        found = Reachable(model, call)
        self.tensors = found.tensors
        self.gpus = list({tensor.device for tensor in self.tensors.values() if tensor.is_cuda})
        self.versions = {name: _version(tensor) for name, tensor in self.tensors.items()}
        self.layouts = {name: _layout(tensor) for name, tensor in self.tensors.items()}
        self.contents = [(held, _items(held) if held else ()) for held in found.containers]
        self.copies: dict[str, Tensor] = {}
        room = _COPIED_BYTES
        # Some ops write without saying so (batch norm's statistics), so small tensors are copied in any case.
        for name, tensor in sorted(
            self.tensors.items(), key=lambda x: (isinstance(x[1], torch.nn.Parameter), x[1].nbytes)
        ):
            if not parameters and isinstance(tensor, torch.nn.Parameter):
                continue
            if name in (written or ()) or (room := room - tensor.nbytes) >= 0:
                self.copies[name] = tensor.detach().clone()
            elif spill:
                self.copies[name] = tensor.detach().to("cpu", copy=True)

    def same_randomness(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng(self.gpus)

    def changed(self) -> dict[str, Tensor]:
        """The tensors that are new, hold other values, or are known to be written."""
        now = Reachable(self.model, self.call).tensors
        kept = {name for name, x in now.items() if self.tensors.get(name) is x} - set(self.written or ())
        kept.difference_update(self._differing(kept))
        return {name: x for name, x in now.items() if name not in kept}

    def undoing(self) -> Callable[[], None]:
        """After a run: a quick way to undo it, and each further run like it. Call `restore` after the last.

        Looking through the whole state again would evict the host's caches, and slow a short call severalfold.
        """
        contents = self._altered()
        moved = any(_layout(tensor) != self.layouts[name] for name, tensor in self.tensors.items())
        names = [] if moved else [*{*self._differing(self.tensors), *self.copies.keys() & (self.written or ())}]
        if moved or not all(name in self.copies and tensors.is_dense(self.tensors[name]) for name in names):
            return self.restore
        targets, sources = [self.tensors[name] for name in names], [self.copies[name] for name in names]

        def undo() -> None:
            for held, items in contents:
                _refill(held, items)
            if targets:
                with torch.inference_mode():
                    copy_all(targets, sources)

        return undo

    def restore(self) -> None:
        for held, items in self._altered():  # only those, so that compiled code's guards keep their fast path
            _refill(held, items)
        for name, tensor in self.tensors.items():
            if _layout(tensor) != self.layouts[name]:  # after `unsqueeze_` and the like
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.as_strided_(*self.layouts[name])
        for name in self._differing(self.tensors):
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
                _restored[tensor] = version(tensor), self.versions[name]

    def _altered(self) -> list[tuple[_Container, Sequence[Any]]]:
        return [(held, items) for held, items in self.contents if (held or items) and not _holds(held, items)]

    def _differing(self, names: Collection[str]) -> list[str]:
        """All comparisons are launched before any is read, since a wait for a shared GPU takes milliseconds."""
        answers = list(map(self._is_same, names))
        for gpu in self.gpus:
            if waiting := {i: x for i, x in enumerate(answers) if isinstance(x, Tensor) and x.device == gpu}:
                for i, same in zip(waiting, torch.stack(list(waiting.values())).tolist(), strict=True):
                    answers[i] = same
        return [name for name, same in zip(names, answers, strict=True) if not same]

    def _is_same(self, name: str) -> bool | Tensor:
        tensor = self.tensors[name]
        touched = _version(tensor) != self.versions[name]
        # A parameter that the probe saw unwritten is taken at its version.
        trusted = self.written is not None and name not in self.written and isinstance(tensor, torch.nn.Parameter)
        if name not in self.copies or (trusted and not touched):
            return not touched
        return tensors.compare_bits(tensor.detach().to(self.copies[name].device), self.copies[name])


def _version(tensor: Tensor) -> int:
    """A write that one snapshot has undone does not count for another, which may have no copy of the tensor."""
    now = version(tensor)
    after, before = _restored.get(tensor, (now, now))
    return before if after == now else now


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _items(held: _Container) -> Sequence[Any]:
    return list(held if isinstance(held, list) else held.items())


def _holds(held: _Container, items: Sequence[Any]) -> bool:
    if len(held) != len(items):
        return False
    if isinstance(held, list):
        return all(a is b for a, b in zip(held, items, strict=True))
    return all(key in held and held[key] is value for key, value in items)


def _refill(held: _Container, items: Sequence[Any]) -> None:
    if isinstance(held, list):
        held[:] = items
        return
    for key in held.keys() - {key for key, _ in items}:
        del held[key]
    for key, value in items:
        if key not in held or held[key] is not value:
            held[key] = value
