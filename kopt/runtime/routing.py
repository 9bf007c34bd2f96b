"""Routing each call of a loaded model: to the bundle's graphs where evidence covers it, and to a fallback if not."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from kopt._torch.serving.dynamo import compile_isolated
from kopt.bundle.calls import describe_call
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Argument, Bound, CoveredCall
from kopt.runtime import fallback
from kopt.runtime.backend import Backend, with_own_outputs
from kopt.runtime.compiler import Compiler
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.signature import arguments_of, quick_key
from kopt.runtime.status import CallCounts, Status

if TYPE_CHECKING:
    from kopt.runtime.ranges import CallRange

Arguments = tuple[Argument, ...]

_MAX_ROUTES = 4096
_MAX_CALLS_WITH_NEW_GRAPHS = 8
_log = logging.getLogger("kopt")


class _Route(NamedTuple):
    """`miss` says why it is a fallback. One with replacements has `awaited`: the graphs that have yet to be seen."""

    run: Callable[..., Any]
    miss: str | None = None
    awaited: set[str] | None = None


def open_server(
    model: Callable[..., Any], file: BundleFile, device: torch.device, options: LoadOptions
) -> "BundleServer":
    """For a bundle whose evidence covers the device."""
    if file.bundle.precompiled:
        from kopt.runtime.precompiled import compiler_for

        compiler = compiler_for(model, file, device, options)
    else:
        compiler = Compiler(model, file.bundle, options)
    _log.info("Loaded %s (sha256 %s) with %d replacements", file.path, file.sha256, len(compiler.replacements))
    return BundleServer(compiler, file.sha256)


class BundleServer:
    """Serves the compiler's model with its bundle."""

    def __init__(self, compiler: Compiler, sha256: str | None = None) -> None:
        self._compiler, self._sha256, self.store = compiler, sha256, compiler.store
        self.uses_cuda_graphs = bool(compiler.config.get("triton.cudagraphs"))
        self.unknown_graphs: set[str] = set()
        self._calls, self._fallbacks = CallCounts(), fallback.Fallbacks(compiler.options.on_miss)
        self._current = self._fallbacks.current
        self._backend = Backend(compiler, self._fallbacks, self._note_unknown)
        self._calls_with_new_graphs: dict[Arguments, set[int]] = defaultdict(set)
        self._given_up: dict[Arguments, str] = {}
        stitch = compiler.bundle.stitch
        fullgraph = bool(stitch.compile.get("fullgraph"))
        self._compile = functools.partial(compile_isolated, compiler.model, fullgraph=fullgraph, guard_hooks=True)
        self._plain = self._compile(self._backend.plain, stitch.compile.get("dynamic"))
        self._routes: dict[Any, _Route] = {}  # a cache, by `quick_key`
        self._fixed: dict[Arguments, _Route] = {}
        self._ranges: dict[CallRange, _Route] = {}
        grouped: dict[tuple[Arguments, tuple[Bound, ...]], list[CoveredCall]] = defaultdict(list)
        for call in stitch.calls:
            grouped[call.arguments, call.bounds].append(call)
        self._described = [describe_call(*key) for key in grouped] if compiler.replacements else []
        for (pattern, bounds), calls in grouped.items():
            if bounds:
                from kopt.runtime import ranges

                call_range = ranges.CallRange(pattern, bounds)
                self._ranges[call_range] = self._covered_route(calls, call_range)
            else:
                self._fixed[pattern] = self._covered_route(calls, None)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = (quick_key(kwargs) if kwargs else None, *map(quick_key, args))
        run, miss, awaited = self._routes.get(key) or self._route(key, arguments_of(args, kwargs))
        current = self._current
        current.path = "eager"
        current.miss = None
        if miss:
            self._fallbacks.miss(miss)
        result = run(*args, **kwargs)
        path = current.path
        next(self._calls.counters[path])
        if awaited is not None and (awaited or path == "eager") and current.miss is None:
            self._fallbacks.ran_without_graphs(path)
        return result

    def range_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "CallRange | None":
        return self._range_of(arguments_of(args, kwargs))

    @property
    def last_miss(self) -> str | None:
        """Why this thread's last call fell back, if it did."""
        return self._current.miss

    def refresh(self) -> None:
        self.store.refresh()

    def status(self) -> Status:
        served = tuple(self._backend.applied), tuple(self._fallbacks.reasons), self._calls.read()
        compiled = dict(self._compiler.counts), tuple(self._compiler.not_precompiled)
        return Status(*served, self._sha256, *compiled, self.store.frozen)

    def _covered_route(self, calls: list[CoveredCall], call_range: "CallRange | None") -> _Route:
        """For calls that have the same arguments and bounds."""
        around, recurrent = call_range.compiling if call_range else None, calls[0].recurrent
        placed = [{graph.fingerprint for graph in call.graphs if self._compiler.placements(graph)} for call in calls]
        if any(placed):
            awaited = set.intersection(*placed)
            backend = functools.partial(self._backend.covered, calls, call_range, awaited)
            owning = with_own_outputs(backend) if recurrent and self.uses_cuda_graphs else backend
            return _Route(self._compile(owning, False, around=around, recurrent=recurrent), None, awaited)
        if call_range and not recurrent:  # torch.compile makes no one graph of a recurrent range
            return _Route(self._compile(self._backend.plain, False, around=around))
        return _Route(self._plain)

    def _route(self, key: Any, arguments: Arguments) -> _Route:
        call_range = self._range_of(arguments)
        route = self._ranges[call_range] if call_range else self._fixed.get(arguments)
        miss = self._given_up.get(call_range.pattern if call_range else arguments)
        if route is None and self._described:
            miss = fallback.uncovered_call(arguments, self._described)
        if miss:
            route = _Route(self._compiler.model if self._fallbacks.on_miss == "eager" else self._plain, miss)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = route = route or _Route(self._plain)
        return route

    def _range_of(self, arguments: Arguments) -> "CallRange | None":
        """None also where the bundle holds this very call."""
        return None if arguments in self._fixed else next((one for one in self._ranges if one.covers(arguments)), None)

    def _note_unknown(self, pattern: Arguments, fingerprint: str) -> None:
        """Covered calls compile statically, which has no end where each brings new graphs. torch.compile's does."""
        self.unknown_graphs.add(fingerprint)
        calls = self._calls_with_new_graphs[pattern]
        calls.add(sum(self._calls.read().values()))
        if len(calls) >= _MAX_CALLS_WITH_NEW_GRAPHS and self._fallbacks.on_miss != "raise":
            self._given_up[pattern] = fallback.unsteady_call(pattern, len(calls))
            self._routes.clear()
