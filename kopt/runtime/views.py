"""Views of a model: objects that share all its state, and hand each call of one of its modules to a function.

A method such as `generate` runs with a view as `self`. So it reaches the bundle, while the model stays as it is. The
module itself runs with its own children, so only the outermost calls are seen.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSequence
from typing import Any

import torch
from torch.nn import Module

from kopt._torch.serving.compiled_module import OptimizedModule, has_hooks
from kopt.graph.weights import DEPTH, members_held
from kopt.runtime.entry_points import BOOKKEEPING

# From a module, or its bound `forward`, and the arguments, to the call's result.
OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_untraced: Callable[[Any], Callable[..., Any]] = torch.compiler.disable
# These call no module, and are quicker on the module itself.
_DIRECT = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict", "load_state_dict")
_PROPERTIES = ("device", "dtype")  # for which diffusers looks through every submodule
# transformers would compile a step again, and keep that in the model. To spare itself compilations, it would also make
# every static cache as long as the longest so far, so that one long request would put all later ones out of range.
_TRANSFORMERS = {
    "get_compiled_call": lambda view, *_, **__: view.__call__,
    "_previous_max_cache_length": property(lambda view: -1),
}


class Views:
    """Makes the views of one model and of all that it holds."""

    def __init__(self, on_call: OnCall) -> None:
        self.on_call = on_call
        self._made: weakref.WeakValueDictionary[int, _View] = weakref.WeakValueDictionary()

    def of(self, value: Any) -> Any:
        """The value itself, unless it leads to a module."""
        if (view := self._made.get(id(value))) is not None:
            return view
        if isinstance(value, (_Proxy, OptimizedModule)) or not _leads_to_module(value):
            return value
        if isinstance(value, (types.MethodType, types.FunctionType, functools.partial)):
            return self._of_function(value)
        if isinstance(value, (list, dict)):
            return (_ListView if isinstance(value, list) else _DictView)(value, Members(self))
        if isinstance(value, tuple):
            return tuple(map(self.of, value)) if type(value) is tuple else value
        kind: Any = type(value)
        # A pipeline may be given a module later, where it has None.
        held = (
            name
            for name, item in vars(value).items()
            if name not in BOOKKEEPING and (_leads_to_module(item) or (item is None and not isinstance(value, Module)))
        )
        view = object.__new__(_view_class(kind, frozenset(held)))
        for name, item in (("__dict__", vars(value)), ("_kopt_real", value), ("_kopt_members", Members(self))):
            object.__setattr__(view, name, item)
        return self._made.setdefault(id(value), view)

    def _of_function(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            owner = self.of(value.__self__)
            is_forward = isinstance(owner, Module) and value == value.__self__.forward  # type: ignore[attr-defined]
            return owner.forward if is_forward else types.MethodType(value.__func__, owner)
        if isinstance(value, functools.partial):
            keywords = {name: self.of(item) for name, item in value.keywords.items()}
            made: Any = functools.partial(self.of(value.func), *map(self.of, value.args), **keywords)
        else:
            cells = (
                types.CellType(self.of(x)) if (x := _module_in(cell)) is not None else cell
                for cell in value.__closure__
            )
            made = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
            made.__kwdefaults__ = value.__kwdefaults__
        vars(made).update(vars(value), _kopt_real=value)
        return made


class Members:
    """The views of one object's members. Making one takes long, so each is kept until its member is replaced."""

    def __init__(self, views: Views) -> None:
        self.views = views
        self._kept: dict[Any, tuple[Any, Any]] = {}

    def of(self, name: Any, value: Any) -> Any:
        if (kept := self._kept.get(name)) is not None and kept[0] is value:
            return kept[1]
        view = self.views.of(value)
        # A container that holds no module may come to, and a method is made anew on each access.
        if not isinstance(value, (torch.Tensor, types.MethodType) if view is not value else (torch.Tensor, list, dict)):
            self._kept[name] = value, view
        return view


def real(value: Any, depth: int = DEPTH) -> Any:
    """What is stored in the model must hold no view, also where it wraps one, as an adapter does."""
    if isinstance(value, (_Proxy, types.FunctionType, functools.partial)):
        return getattr(value, "_kopt_real", value)
    if isinstance(value, types.MethodType) and isinstance(value.__self__, _View):
        return types.MethodType(value.__func__, value.__self__._kopt_real)
    holder: Any = value._modules if isinstance(value, Module) else value
    if depth and isinstance(holder, (list, tuple, dict)):
        members = members_held(holder) if holder is value else value._modules.items()
        found = {name: real(item, depth - (holder is value)) for name, item in members}
        if changed := {name: item for name, item in found.items() if item is not holder[name]}:
            if isinstance(holder, tuple):
                return tuple(found.values())
            for name, item in changed.items():
                holder[name] = item
    return value


def _leads_to_module(value: Any, depth: int = DEPTH) -> bool:
    if isinstance(value, Module):
        return True
    if isinstance(value, types.MethodType):
        return _leads_to_module(value.__self__, depth)
    if isinstance(value, types.FunctionType):
        return any(_module_in(cell) is not None for cell in value.__closure__ or ())
    parts: Iterable[Any] = (item for _, item in members_held(value))
    if isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    return depth > 0 and any(_leads_to_module(part, depth - 1) for part in parts)


def _module_in(cell: types.CellType) -> Module | None:
    with contextlib.suppress(ValueError):  # a variable that is not yet assigned
        if isinstance(cell.cell_contents, Module):
            return cell.cell_contents
    return None


class _Proxy:
    """It passes for the real object, and a copy of it is a copy of that."""

    __slots__ = ()
    _kopt_real: Any
    _kopt_members: Members

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._kopt_real)

    def __eq__(self, other: object) -> Any:
        return self._kopt_real == real(other, 0)

    def __hash__(self) -> int:
        return hash(self._kopt_real)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._kopt_real.__reduce_ex__(protocol)


class _ContainerView(_Proxy):
    def __init__(self, container: Any, members: Members) -> None:
        self._kopt_real, self._kopt_members = container, members

    def __getitem__(self, key: Any) -> Any:
        found = self._kopt_real[key]
        return (
            list(map(self._kopt_members.views.of, found))
            if isinstance(key, slice)
            else self._kopt_members.of(key, found)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        self._kopt_real[key] = real(value)

    def __delitem__(self, key: Any) -> None:
        del self._kopt_real[key]

    def __len__(self) -> int:
        return len(self._kopt_real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kopt_real, name)


class _DictView(_ContainerView, MutableMapping[Any, Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._kopt_real)


class _ListView(_ContainerView, MutableSequence[Any]):
    def insert(self, index: int, value: Any) -> None:
        self._kopt_real.insert(index, real(value))

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]


class _View(_Proxy):
    """It comes before the real class among a view's bases. A view has the real object's own `__dict__`."""

    __slots__ = ()

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """For `type(self)(...)` in a method."""
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The real class is not told of this subclass, which a registry might take for the model's."""

    def __getattr__(self, name: str) -> Any:
        return self._kopt_members.of(name, getattr(self._kopt_real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _TRANSFORMERS:
            setattr(self._kopt_real, name, real(value))

    def __delattr__(self, name: str) -> None:
        delattr(self._kopt_real, name)

    def __del__(self) -> None:
        """The real object lives on."""


class _ModuleView(_View):
    __slots__ = ()

    @_untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kopt_members.views.on_call(self._kopt_real, args, kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        """The same as a call of the module, unless that would run more, such as hooks."""
        module, own, on_call = self._kopt_real, self._kopt_real.forward, self._kopt_members.views.on_call

        def forward(*args: Any, **kwargs: Any) -> Any:
            same = type(module).__call__ is Module.__call__ and module.forward == own and not has_hooks(module)
            return _hidden(on_call, module if same else own, args, kwargs)

        vars(forward).update(__wrapped__=own, _kopt_real=own)
        return forward

    @property
    def _modules(self) -> Any:
        return _DictView(self._kopt_real._modules, self._kopt_members)


@_untraced
def _hidden(on_call: OnCall, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return on_call(target, args, kwargs)


@functools.lru_cache(maxsize=1024)
def _view_class(kind: Any, held: frozenset[str]) -> Any:
    """`held` names the attributes that lead to modules, which would otherwise be found in `__dict__` as they are."""

    def viewed(name: str) -> property:
        return property(lambda view: _View.__getattr__(view, name))

    def direct(name: str) -> property:
        return property(lambda view: getattr(view._kopt_real, name))

    cached = (name for base in kind.__mro__ for name, x in vars(base).items() if type(x) is functools.cached_property)
    members: dict[str, Any] = {"__slots__": ("_kopt_real", "_kopt_members"), "__module__": kind.__module__}
    members |= {name: viewed(name) for name in (*held, *cached)}
    if not issubclass(kind, Module):
        return type(kind)(kind.__name__, (_View, kind), members)
    members.pop("forward", None)
    members |= {name: direct(name) for name in _PROPERTIES if isinstance(getattr(kind, name, None), property)}
    members |= {name: direct(name) for name in _DIRECT} | (_TRANSFORMERS if hasattr(kind, "get_compiled_call") else {})
    return type(kind)(kind.__name__, (_ModuleView, kind), members)  # type: ignore[misc]
