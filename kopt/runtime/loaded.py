"""What `kopt.load` returns: a module or a function that behaves as torch.compile's result does."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kopt._torch.serving.compiled_module import OptimizedModule, has_hooks
from kopt.graph.weights import is_holder
from kopt.runtime.bundle_choice import server_for
from kopt.runtime.fallback import PlainServer
from kopt.runtime.load_options import LoadOptions

if TYPE_CHECKING:
    from kopt.runtime.server import BundleServer

_untraced: Callable[[Any], Callable[..., Any]] = torch.compiler.disable


class Loaded:
    """A model with `kopt.load`'s options. Calls are hidden from a torch.compile of the user's that encloses them."""

    _kopt_model: Callable[..., Any]
    _kopt_options: LoadOptions

    @_untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kopt_server.serve(args, kwargs)

    @functools.cached_property
    def _kopt_server(self) -> "BundleServer | PlainServer":
        """A copy makes its own on first use, since its model may be half built while the copy is made."""
        return server_for(self._kopt_model, self._kopt_options)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._kopt_model, self._kopt_options.to_plain())


class LoadedModule(Loaded, OptimizedModule):  # type: ignore[misc]
    """It holds the model as `_orig_mod`, and passes attributes on to it."""

    def __init__(self, model: torch.nn.Module, options: LoadOptions) -> None:
        vars(self).update(_kopt_model=model, _kopt_options=options)
        OptimizedModule.__init__(self, model, None)  # type: ignore[arg-type]

    def _initialize(self) -> None:
        """Where torch would compile the model."""

    @_untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # nn.Module's dispatch takes a few microseconds, which is 2% of a small model's call under CUDA graphs.
        if has_hooks(self):
            return OptimizedModule.__call__(self, *args, **kwargs)
        return self._kopt_server.serve(args, kwargs)

    forward = Loaded.__call__

    def __getattr__(self, name: str) -> Any:
        """A method is served too. A submodule is the model's own, unless a workload may have called it."""
        value = OptimizedModule.__getattr__(self, name)
        if name != "_orig_mod" and (isinstance(value, types.MethodType) or self._kopt_options.has_workload):
            return self._kopt_server.expose(name, value)
        return value

    def __getitem__(self, index: Any) -> Any:
        model: Any = self._kopt_model
        return (self._kopt_server.expose("", model) if self._kopt_options.has_workload else model)[index]


class LoadedObject(Loaded):
    """The same for an object that only holds modules, such as a diffusers pipeline. It passes everything on."""

    def __init__(self, model: Any, options: LoadOptions) -> None:
        vars(self).update(_kopt_model=model, _kopt_options=options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._kopt_view(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_kopt_", "__")):
            raise AttributeError(name)
        return getattr(self._kopt_view, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kopt_view, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._kopt_view[index]

    @functools.cached_property
    def _kopt_view(self) -> Any:
        return self._kopt_server.expose("", self._kopt_model)


class LoadedFunction(Loaded):
    """The same for a function or a method. A module would not do: `model.forward = module` is silently ignored."""

    def __init__(self, model: Callable[..., Any], options: LoadOptions) -> None:
        functools.update_wrapper(self, model, updated=())
        self._kopt_model, self._kopt_options = model, options


def wrap(model: Any, options: LoadOptions) -> Loaded:
    if isinstance(model, torch.nn.Module):
        return LoadedModule(model, options)
    # An object that was built from example calls is one function, whatever it holds.
    as_function = callable(model) and options.bundles and not options.has_workload
    return LoadedObject(model, options) if is_holder(model) and not as_function else LoadedFunction(model, options)


def restore(model: Callable[..., Any], options: dict[str, Any]) -> Loaded:
    """Users' pickles name this function, so its module, name and arguments must stay."""
    return wrap(model, LoadOptions.from_plain(options))
