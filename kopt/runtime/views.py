"""Views of a model: objects that share all its state, and hand each call of one of its modules to a function.

A method such as `generate` runs with a view as `self`. So it reaches the bundle, while the model stays as it is. The
module itself runs with its own children, so only the outermost calls are seen.
"""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any

import torch
from torch.nn import Module

from kopt._torch.serving.compiled_module import OptimizedModule, has_hooks
from kopt.graph.weights import held_modules

# From a module, or its bound `forward`, and the arguments, to the call's result.
OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_untraced: Callable[[Any], Callable[..., Any]] = torch.compiler.disable
# These call no module, and are quicker on the module itself.
_DIRECT = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict", "load_state_dict")
_BOOKKEEPING = frozenset(vars(Module()))


def entry_paths(model: Any) -> dict[Hashable, str]:
    """By `key_of`, the path of each module that the model holds, and of its `forward`."""
    paths: dict[Hashable, str] = {}
    for path, module in named_modules(model):
        paths.setdefault(key_of(module), path)
        paths.setdefault(key_of(module.forward), f"{path}.forward".lstrip("."))
    return paths


def entry_at(model: Any, entry: str) -> Any:
    """None if the model has nothing at that path."""
    if not entry:
        return model if callable(model) else None
    modules = dict(named_modules(model))
    parent, _, last = entry.rpartition(".")
    return modules[parent].forward if last == "forward" and parent in modules else modules.get(entry)


def named_modules(model: Any) -> Iterator[tuple[str, Module]]:
    for path, module in held_modules(model):
        yield from module.named_modules(prefix=path, remove_duplicate=False)


def key_of(target: Any) -> Hashable:
    """A method is made anew on each access, so its id would not do."""
    return (id(target.__self__), target.__func__) if isinstance(target, types.MethodType) else id(target)


class Views:
    """Makes the views of one model and of all that it holds."""

    def __init__(self, on_call: OnCall) -> None:
        self.on_call = on_call
        self._made: weakref.WeakValueDictionary[int, _View] = weakref.WeakValueDictionary()

    def of(self, value: Any) -> Any:
        """The value itself, unless it leads to a module."""
        if (view := self._made.get(id(value))) is not None:
            return view
        if isinstance(value, (_View, OptimizedModule)) or not _leads_to_module(value):
            return value
        if isinstance(value, types.MethodType):
            owner = self.of(value.__self__)
            is_forward = isinstance(owner, Module) and value == value.__self__.forward  # type: ignore[attr-defined]
            return owner.forward if is_forward else types.MethodType(value.__func__, owner)
        if type(value) in (list, tuple):
            return type(value)(map(self.of, value))
        if isinstance(value, dict):
            return _Members(value, self)
        if not hasattr(value, "__dict__") or isinstance(value, list | tuple):
            return value
        held = (name for name, item in vars(value).items() if name not in _BOOKKEEPING and _leads_to_module(item))
        kind: Any = type(value)
        view = object.__new__(_view_class(kind, frozenset(held)))
        for name, item in (("__dict__", vars(value)), ("_kopt_real", value), ("_kopt_views", self)):
            object.__setattr__(view, name, item)
        return self._made.setdefault(id(value), view)


def _leads_to_module(value: Any) -> bool:
    return next(held_modules(value), None) is not None


def _real(value: Any) -> Any:
    """What is stored in the model must hold no view, also where it wraps one, as an adapter does."""
    if isinstance(value, _View):
        return value._kopt_real
    if isinstance(value, types.MethodType) and isinstance(value.__self__, _View):
        return types.MethodType(value.__func__, value.__self__._kopt_real)
    if isinstance(value, Module):
        value._modules.update({name: _real(child) for name, child in value._modules.items()})
    return value


class _Members(MutableMapping[Any, Any]):
    """A view of a dict of modules."""

    def __init__(self, real: dict[Any, Any], views: Views) -> None:
        self._real, self._views = real, views

    def __getitem__(self, name: Any) -> Any:
        return self._views.of(self._real[name])

    def __setitem__(self, name: Any, value: Any) -> None:
        self._real[name] = _real(value)

    def __delitem__(self, name: Any) -> None:
        del self._real[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real)

    def __len__(self) -> int:
        return len(self._real)


class _View:
    """It comes before the real class among a view's bases. A view has the real object's own `__dict__`."""

    __slots__ = ()
    _kopt_real: Any
    _kopt_views: Views

    def __init_subclass__(cls) -> None:
        """The real class is not told of this subclass, which a registry might take for the model's."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._kopt_real)

    def __getattr__(self, name: str) -> Any:
        return self._kopt_views.of(getattr(self._kopt_real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kopt_real, name, _real(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._kopt_real, name)

    def __eq__(self, other: object) -> Any:
        return self._kopt_real == (other._kopt_real if isinstance(other, _View) else other)

    def __hash__(self) -> int:
        return hash(self._kopt_real)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._kopt_real.__reduce_ex__(protocol)

    def __del__(self) -> None:
        """The real object lives on."""


class _ModuleView(_View):
    __slots__ = ()

    @_untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kopt_views.on_call(self._kopt_real, args, kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        """The same as a call of the module, unless that would run more, such as hooks."""
        real, own = self._kopt_real, self._kopt_real.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            same = type(real).__call__ is Module.__call__ and real.forward == own and not has_hooks(real)
            return self._kopt_views.on_call(real if same else own, args, kwargs)

        return functools.update_wrapper(_untraced(forward), own, updated=())

    @property
    def _modules(self) -> _Members:
        return _Members(self._kopt_real._modules, self._kopt_views)


@functools.lru_cache(maxsize=1024)
def _view_class(real: type, held: frozenset[str]) -> Any:
    """`held` names the attributes that lead to modules, which would otherwise be found in `__dict__` as they are."""

    def viewed(name: str) -> property:
        return property(lambda view: view._kopt_views.of(getattr(view._kopt_real, name)))

    def direct(name: str) -> property:
        return property(lambda view: getattr(view._kopt_real, name))

    members: dict[str, Any] = {"__slots__": ("_kopt_real", "_kopt_views"), "__module__": real.__module__}
    members |= {name: viewed(name) for name in held}
    if not issubclass(real, Module):
        return type(real)(real.__name__, (_View, real), members)  # type: ignore[misc]
    members.pop("forward", None)
    members |= {name: direct(name) for name in _DIRECT}
    if hasattr(real, "get_compiled_call"):  # transformers would compile the call again, and keep that in the model
        members["get_compiled_call"] = lambda view, *_, **__: view.__call__
    return type(real)(real.__name__, (_ModuleView, real), members)  # type: ignore[misc]
