"""What `kopt.load` returns: a module or a function that behaves as torch.compile's result does."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kopt._torch.serving.compiled_module import OptimizedModule, has_global_hooks
from kopt.runtime.bundle_choice import server_for
from kopt.runtime.fallback import PlainServer
from kopt.runtime.load_options import LoadOptions

if TYPE_CHECKING:
    from kopt.runtime.routing import BundleServer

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
        hooks = self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks
        if hooks or has_global_hooks():
            return OptimizedModule.__call__(self, *args, **kwargs)
        return self._kopt_server.serve(args, kwargs)

    forward = Loaded.__call__


class LoadedFunction(Loaded):
    """The same for a function or a method. A module would not do: `model.forward = module` is silently ignored."""

    def __init__(self, model: Callable[..., Any], options: LoadOptions) -> None:
        functools.update_wrapper(self, model, updated=())
        self._kopt_model, self._kopt_options = model, options


def wrap(model: Callable[..., Any], options: LoadOptions) -> Loaded:
    return LoadedModule(model, options) if isinstance(model, torch.nn.Module) else LoadedFunction(model, options)


def restore(model: Callable[..., Any], options: dict[str, Any]) -> Loaded:
    """Users' pickles name this function, so its module, name and arguments must stay."""
    return wrap(model, LoadOptions.from_plain(options))
