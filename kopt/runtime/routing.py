"""Routing the calls of one entry point: to the bundle's graphs where evidence covers them, and to a fallback if not."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kopt._torch.serving import dynamo
from kopt._torch.serving.graph_trees import on_any_thread
from kopt.bundle.schema import CoveredCall
from kopt.runtime import fallback
from kopt.runtime.backend import Backend, with_own_outputs
from kopt.runtime.patterns import Arguments, Pattern, Patterns
from kopt.runtime.resizing import has_odd_batch_stride, with_usual_batch_strides
from kopt.runtime.signature import QuickKey, quick_key
from kopt.runtime.status import CallCounts

if TYPE_CHECKING:
    from kopt.runtime.ranges import CallRange
    from kopt.runtime.shortcuts import Shortcuts

_MAX_ROUTES = 16384
_MAX_CALLS_WITH_NEW_GRAPHS = 8


class _Route(NamedTuple):
    """`miss` says why it is a fallback. One with replacements has `awaited`: the graphs that have yet to be seen."""

    run: Callable[..., Any]
    miss: str | None = None
    awaited: set[str] | None = None
    odd_strides: bool = False


class _Group(NamedTuple):
    """The covered calls that have the same arguments and bounds."""

    pattern: Arguments
    route: _Route
    call_range: "CallRange | None"


class _Table(NamedTuple):
    """A group for each pattern."""

    patterns: Patterns
    groups: list[_Group]

    def find(self, key: QuickKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Group | None:
        number = self.patterns.find(key, args, kwargs)
        return None if number is None else self.groups[number]


class Router:
    """Serves `target`, which is the model or one of its modules, with the bundle's `calls` of it."""

    def __init__(
        self,
        target: Callable[..., Any],
        entry: str,
        calls: Sequence[CoveredCall],
        backend: Backend,
        counts: CallCounts,
        shortcuts: "Shortcuts | None",
    ) -> None:
        self._shortcuts = shortcuts
        self.target, self._entry, self._backend, self._counts = target, entry, backend, counts
        self._fallbacks, self._current = backend.fallbacks, backend.fallbacks.current
        self.unknown_graphs: set[str] = set()
        self._calls_with_new_graphs: dict[Arguments, set[int]] = defaultdict(set)
        self._given_up: dict[Arguments, str] = {}
        self._stitch = backend.compiler.bundle.stitch
        self._plain = self._compile(backend.plain, self._stitch.compile.get("dynamic"))
        self._routes: dict[QuickKey, _Route] = {}  # a cache
        self._calls, self._as_built = calls, self._table(calls)
        self._inner = self._as_built.patterns.inner
        self._by_positional: dict[int, _Table] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.serve(args, kwargs)

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any], thread: int = 0) -> Any:
        """A call that a method makes gives its `thread`."""
        if (shortcuts := self._shortcuts) and (taken := shortcuts.take(self, thread, args, kwargs)):
            next(self._counts.counters[taken[0]])
            return taken[1]
        key = quick_key(args, kwargs, self._inner)
        run, miss, awaited, odd_strides = self._routes.get(key) or self._route(key, args, kwargs)
        if odd_strides:
            return with_usual_batch_strides(lambda *usual, **named: self.serve(usual, named, thread), *args, **kwargs)
        current = self._current
        current.path = "eager"
        current.miss = None
        if miss:
            self._fallbacks.miss(miss)
        result = shortcuts.learn(run, self, thread, args, kwargs) if shortcuts else run(*args, **kwargs)
        path = current.path
        next(self._counts.counters[path])
        if awaited is not None and (awaited or path == "eager") and current.miss is None:
            self._fallbacks.ran_without_graphs(path)
        return result

    def range_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "CallRange | None":
        """None also where the bundle holds this very call."""
        group = self._group_of(quick_key(args, kwargs, self._inner), args, kwargs)
        return group.call_range if group else None

    def _route(self, key: QuickKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Route:
        group = self._group_of(key, args, kwargs)
        miss = self._given_up.get(group.pattern) if group and self._given_up else None
        # A bundle of examples that has nothing to apply is plain torch.compile, whatever the call.
        if group is None and (self._backend.compiler.replacements or self._stitch.workload):
            patterns = [*self._as_built.patterns.all, *self._respelled(len(args)).patterns.all]
            miss = fallback.uncovered_call(self._entry, Patterns(patterns).difference(args, kwargs))
        route = group.route if group else _Route(self._plain)
        if group and self._stitch.workload and has_odd_batch_stride(*args, *kwargs.values()):
            route = route._replace(odd_strides=True)
        if miss:
            route = _Route(self.target if self._fallbacks.on_miss == "eager" else self._plain, miss)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = route
        return route

    def _group_of(self, key: QuickKey, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Group | None:
        return self._as_built.find(key, args, kwargs) or self._respelled(len(args)).find(key, args, kwargs)

    def _respelled(self, positional: int) -> _Table:
        if positional not in self._by_positional:
            from kopt.runtime.spellings import respelled

            self._by_positional.setdefault(positional, self._table(respelled(self._calls, self.target, positional)))
        return self._by_positional[positional]

    def _table(self, calls: Sequence[CoveredCall]) -> _Table:
        grouped: dict[Pattern, list[CoveredCall]] = defaultdict(list)
        for call in calls:
            grouped[call.arguments, call.bounds].append(call)
        patterns = Patterns(list(grouped))
        return _Table(patterns, [self._group(grouped[key]) for key in patterns.all])

    def _group(self, calls: list[CoveredCall]) -> _Group:
        first, call_range = calls[0], None
        if first.bounds:
            from kopt.runtime.ranges import CallRange

            call_range = CallRange(first.arguments, first.bounds)
        placements = self._backend.compiler.placements
        placed = [{graph.fingerprint for graph in call.graphs if placements(graph)} for call in calls]
        if any(placed):
            awaited = set.intersection(*placed)
            unknown = functools.partial(self._note_unknown, first.arguments)
            backend = functools.partial(self._backend.covered, calls, call_range, awaited, unknown)
            route = _Route(self._compile(backend, False, call_range, first.recurrent), None, awaited)
        elif call_range and not first.recurrent:  # torch.compile makes no one graph of a recurrent range
            route = _Route(self._compile(self._backend.unchanged, False, call_range))
        elif self._backend.replayer:
            route = _Route(self._compile(self._backend.unchanged, self._stitch.compile.get("dynamic")))
        else:
            route = _Route(self._plain)
        return _Group(first.arguments, route, call_range)

    def _compile(
        self,
        backend: dynamo.Backend,
        dynamic: bool | None,
        call_range: "CallRange | None" = None,
        recurrent: bool = False,
    ) -> Callable[..., Any]:
        sizes: dynamo.OpenSizes | None = call_range
        if self._backend.compiler.uses_cuda_graphs:
            backend = on_any_thread(with_own_outputs(backend) if recurrent or self._stitch.workload else backend)
        if self._stitch.workload:
            from kopt.runtime.ranges import FixedSizes

            backend = self._backend.for_steps(backend)
            sizes = call_range or (FixedSizes() if dynamic is False else None)
        fullgraph = bool(self._stitch.compile.get("fullgraph"))
        return dynamo.compile_isolated(self.target, backend, dynamic, fullgraph, sizes, recurrent, guard_hooks=True)

    def _note_unknown(self, pattern: Arguments, fingerprint: str) -> None:
        """Covered calls compile statically, which has no end where each brings new graphs. torch.compile's does."""
        self.unknown_graphs.add(fingerprint)
        calls = self._calls_with_new_graphs[pattern]
        calls.add(sum(self._counts.read().values()))
        if len(calls) >= _MAX_CALLS_WITH_NEW_GRAPHS and self._fallbacks.on_miss != "raise":
            self._given_up[pattern] = fallback.unsteady_call(pattern, len(calls))
            self._routes.clear()
