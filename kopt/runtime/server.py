"""A model with the bundle that serves it: a router for each entry point, and their common status."""

import functools
import logging
import threading
import types
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from kopt.bundle.reader import BundleFile
from kopt.graph.weights import weights_owner
from kopt.runtime import fallback
from kopt.runtime.backend import Backend
from kopt.runtime.compiler import Compiler
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.routing import Router
from kopt.runtime.status import CallCounts, Status

if TYPE_CHECKING:
    from kopt.runtime.replay import Replayer
    from kopt.runtime.shortcuts import Shortcuts
    from kopt.runtime.views import Members

_log = logging.getLogger("kopt")


def open_server(model: Any, file: BundleFile, device: torch.device, options: LoadOptions) -> "BundleServer":
    """For a bundle whose evidence covers the device, and whose entry points the model has."""
    owner = weights_owner(model, file.bundle.stitch.workload)
    if file.bundle.precompiled:
        from kopt.runtime.precompiled import compiler_for

        compiler = compiler_for(owner, file, device, options)
    else:
        compiler = Compiler(owner, file.bundle, options)
    _log.info("Loaded %s (sha256 %s) with %d replacements", file.path, file.sha256, len(compiler.replacements))
    return BundleServer(model, compiler, file.sha256)


class BundleServer:
    """`serve` takes a call of the model itself. Any other call comes through a view.

    Without `may_replay`, every CUDA graph is torch's own.
    """

    def __init__(self, model: Any, compiler: Compiler, sha256: str | None = None, may_replay: bool = True) -> None:
        self._model, self._compiler, self._sha256 = model, compiler, sha256
        self.bundle, self.owner, self.store = compiler.bundle, compiler.model, compiler.store
        self.uses_cuda_graphs = compiler.uses_cuda_graphs
        self._counts, self.fallbacks = CallCounts(), fallback.Fallbacks(compiler.options.on_miss)
        replays = may_replay and self.uses_cuda_graphs and (self.store.frozen or self.bundle.stitch.workload)
        self._shortcuts: Shortcuts | None
        replayer, self._shortcuts = self._replay() if replays else (None, None)
        self._backend = Backend(compiler, self.fallbacks, replayer)
        self.routers = {entry: self._router(entry) for entry in dict.fromkeys(("", *self.bundle.stitch.entries))}
        self.serve, self.range_of = self.routers[""].serve, self.routers[""].range_of

    def expose(self, name: str, value: Any) -> Any:
        """An attribute of the model, or with no name the model itself, such that its calls of modules come here."""
        from kopt.runtime.views import real

        view = self._members.of(name, value)
        workload, shortcuts = self.bundle.stitch.workload, self._shortcuts
        if (workload and not shortcuts) or not isinstance(view, types.MethodType):
            return view

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            if shortcuts:
                shortcuts.interrupt(threading.get_ident())
            result = view(*args, **kwargs)
            return result if workload else real(result, 0)  # only a workload can have called a module that it returns

        return method

    @property
    def unknown_graphs(self) -> set[str]:
        return {fingerprint for router in self.routers.values() for fingerprint in router.unknown_graphs}

    @property
    def replays(self) -> bool:
        """Whether a graph that has been compiled so far is for kopt to replay."""
        return bool(self._backend.replayer and self._backend.replayer.has_accepted)

    def refresh(self) -> None:
        if self._shortcuts:
            self._shortcuts.forget()
        if replayer := self._backend.replayer:
            replayer.failed.clear()
        self.store.refresh()

    def status(self) -> Status:
        served = tuple(self._backend.applied), tuple(self.fallbacks.reasons), self._counts.read()
        compiled = dict(self._compiler.counts), tuple(self._compiler.not_precompiled)
        replays = self._backend.replayer.status() if self._backend.replayer else {}
        return Status(*served, self._sha256, *compiled, self.store.frozen, **replays)

    def _replay(self) -> "tuple[Replayer, Shortcuts | None]":
        from kopt.runtime.replay import Replayer
        from kopt.runtime.shortcuts import Shortcuts

        replayer = Replayer(self.fallbacks.current, self.store.frozen)
        self.store.readers.add(replayer.cache)
        return replayer, Shortcuts(replayer) if replayer.frozen else None

    def _router(self, entry: str) -> Router:
        target = self._model
        if entry:
            from kopt.runtime.entry_points import entry_at

            target = entry_at(self._model, entry)
        calls = [call for call in self.bundle.stitch.calls if call.entry == entry]
        return Router(target, entry, calls, self._backend, self._counts, self._shortcuts)

    @functools.cached_property
    def _members(self) -> "Members":
        from kopt.runtime.entry_points import entry_paths, key_of
        from kopt.runtime.views import Members, Views

        routers = {key_of(router.target): router for router in self.routers.values()}
        paths: dict[Hashable, str] = {}

        def on_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if (router := routers.get(key := key_of(target))) is not None:
                return router.serve(args, kwargs, threading.get_ident())
            if key not in paths:
                paths.update({key: type(target).__name__} | entry_paths(self._model))
            self.fallbacks.miss(fallback.no_entry_point(paths[key], self.bundle.stitch.entries))
            next(self._counts.counters["eager"])
            if self._shortcuts:  # the module may change the model
                self._shortcuts.forget()
            return target(*args, **kwargs)

        members = Members(Views(on_call))
        members.of("", self._model)  # which keeps that view
        return members
