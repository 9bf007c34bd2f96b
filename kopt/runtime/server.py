"""Routing each call of a loaded model: to the bundle's graphs where evidence covers it, and elsewhere if not."""

import functools
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.compiled_module import unusual_stance
from kopt._torch.serving.dynamo import compile_isolated, recompile_unless
from kopt.bundle.calls import describe_call
from kopt.bundle.compat import mismatch
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Argument, Bound, Bundle, CoveredCall
from kopt.errors import BundleError, IncompatibleBundle, ReplacementError
from kopt.graph.environment import environment, unguarded_flags
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import needs_gradients
from kopt.runtime.choice import LoadOptions
from kopt.runtime.compiler import Compiler, with_own_outputs
from kopt.runtime.loaded import LoadedFunction
from kopt.runtime.precompiled import Request, Shelf, shelf_for
from kopt.runtime.prepared import WeightStore
from kopt.runtime.ranges import CallRange
from kopt.runtime.signature import arguments_of, quick_key
from kopt.runtime.status import Status, Tally
from kopt.spec import Call

Compiled = Callable[..., Any]
Arguments = tuple[Argument, ...]

_MAX_ROUTES = 4096
_MAX_MISSING_CALLS = 8
_log = logging.getLogger("kopt")


class _Current(threading.local):
    """How the call in progress on this thread is being served."""

    path = "eager"
    miss: str | None = None


class _Route(NamedTuple):
    """`miss` says why it is a fallback. One with replacements has `awaited`: the graphs that have yet to be seen."""

    run: Compiled
    miss: str | None = None
    awaited: set[str] | None = None


def open_server(model: Callable[..., Any], opened: BundleFile, device: torch.device, options: LoadOptions) -> "Server":
    """For a bundle whose evidence covers the device."""
    shelf = shelf_for(opened.bundle, opened.sha256 in options.trusted, device)
    server = Server(model, opened.bundle, options, shelf, opened.sha256)
    _log.info("Loaded %s (sha256 %s) with %d replacements", opened.path, opened.sha256, len(server.programs))
    if shelf.graphs and (left_out := sorted(opened.bundle.sources.keys() & set(options.exclude))):
        shelf.note(f"Graphs that held {', '.join(left_out)} are compiled from source, because of `exclude`.")
    return server


def serve_with(model: Callable[..., Any], bundle: Bundle, shelf: Shelf) -> LoadedFunction:
    """For a bundle in memory, in its own mode, whose graphs go on `shelf` or come from it."""
    fast = LoadedFunction(model, options := LoadOptions(on_miss="eager", frozen=bundle.frozen))
    fast._kopt_server = Server(model, bundle, options, shelf)
    return fast


class Server:
    """Serves one model with one bundle."""

    def __init__(
        self, model: Callable[..., Any], bundle: Bundle, options: LoadOptions, shelf: Shelf, sha256: str | None = None
    ) -> None:
        arguments = bundle.stitch.compile
        self.store = WeightStore(model, options.frozen)
        self.programs = _programs(bundle, options.exclude)
        self.unknown_graphs: set[str] = set()
        self._model, self._evidence, self._on_miss, self._sha256 = model, bundle.evidence, options.on_miss, sha256
        self._applied: dict[str, None] = {}
        self._tally, self._current = Tally(), _Current()
        config = _inductor_config(arguments)
        self._uses_cuda_graphs = bool(config.get("triton.cudagraphs"))
        self._compiler = Compiler(model, self.programs, self.store, config, shelf)
        self._missing_calls: dict[Arguments, set[int]] = {}
        self._given_up: dict[Arguments, str] = {}
        self._routes: dict[Any, _Route] = {}
        fullgraph = bool(arguments.get("fullgraph"))
        apart = functools.partial(compile_isolated, model, fullgraph=fullgraph, guard_hooks=True)
        self._plain = apart(self._compile_plain, arguments.get("dynamic"))
        grouped: dict[tuple[Arguments, tuple[Bound, ...]], list[CoveredCall]] = defaultdict(list)
        for call in bundle.stitch.calls:
            grouped[call.arguments, call.bounds].append(call)
        self._covered: dict[Arguments, _Route] = {}
        self._ranges: list[tuple[CallRange, _Route]] = []
        self._described = [describe_call(*key) for key in grouped] if self.programs else []
        for (pattern, bounds), calls in grouped.items():
            opener = CallRange(pattern, bounds) if bounds else None
            around = opener.compiling if opener else None
            recurrent = calls[0].recurrent  # torch.compile makes no one graph of such a range
            route = _Route(
                apart(self._compile_plain, False, around=around) if opener and not recurrent else self._plain
            )
            placed = [self._placed_graphs(call) for call in calls]
            if any(placed):
                awaited = set.intersection(*placed)
                backend = functools.partial(self._compile_covered, calls, opener, awaited)
                owning = with_own_outputs(backend) if recurrent and self._uses_cuda_graphs else backend
                route = _Route(apart(owning, dynamic=False, around=around, recurrent=recurrent), None, awaited)
            if opener:
                self._ranges.append((opener, route))
            else:
                self._covered[pattern] = route

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = (quick_key(kwargs) if kwargs else None, *map(quick_key, args))
        run, miss, awaited = self._routes.get(key) or self._route(key, args, kwargs)
        current = self._current
        current.path = "eager"
        current.miss = None
        if miss:
            self._missed(miss)
        result = run(*args, **kwargs)
        path = current.path
        next(self._tally.counts[path])
        if awaited is not None and (awaited or path == "eager") and current.miss is None:
            self._explain_eager(path)
        return result

    def warm_up_calls(self, call: Call) -> list[Call]:
        """The call and, if it lies in a range, others that bring every graph of that range."""
        arguments = arguments_of(call.args, call.kwargs)
        ranged = None if arguments in self._covered else self._range(arguments)
        calls = [one for _, one in ranged[0].spread(call)] if ranged else [call]
        # CUDA graphs warm up, record, then replay.
        return [one for one in calls for _ in range(3 if self._uses_cuda_graphs else 1)]

    @property
    def last_miss(self) -> str | None:
        """Why this thread's last call fell back, if it did."""
        return self._current.miss

    def refresh(self) -> None:
        self.store.refresh()

    def status(self) -> Status:
        tally, shelf = self._tally, self._compiler.shelf
        served = tuple(self._applied), tuple(tally.fallbacks), tally.calls
        return Status(*served, self._sha256, dict(shelf.counts), tuple(shelf.reasons), self.store.frozen)

    def _placed_graphs(self, call: CoveredCall) -> set[str]:
        return {graph.fingerprint for graph in call.graphs for p in graph.placements if p.replacement in self.programs}

    def _route(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Route:
        arguments = arguments_of(args, kwargs)
        pattern, route = arguments, self._covered.get(arguments)
        if route is None and (ranged := self._range(arguments)):
            pattern, route = ranged[0].pattern, ranged[1]
        miss = self._given_up.get(pattern)
        if route is None and self._described:
            miss = (
                f"No evidence covers the call {describe_call(arguments)}; the bundle covers "
                f"{' or '.join(self._described[:3])}. Add this call to the build's example inputs or dynamic_shapes."
            )
        if miss:
            route = _Route(self._model if self._on_miss == "eager" else self._plain, miss)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = route = route or _Route(self._plain)
        return route

    def _range(self, arguments: Arguments) -> tuple[CallRange, _Route] | None:
        return next(((opener, route) for opener, route in self._ranges if opener.covers(arguments)), None)

    def _missed(self, reason: str) -> None:
        if self._on_miss == "raise":
            raise IncompatibleBundle(reason)
        self._current.miss = reason
        self._tally.report(reason)

    def _explain_eager(self, path: str) -> None:
        """Dynamo can leave a call, or a part of it, to eager mode without ever asking a backend."""
        if stance := unusual_stance():  # the user's own wish, so it is no miss
            self._tally.report(f"The compiler's stance is {stance}, so the bundle did not serve a call.")
            return
        reason = (
            f"A call ran {'eagerly' if path == 'eager' else 'without some of its graphs'}: the model took another "
            "branch than in the build, or Dynamo does not compile its code. Dynamo stops under a dispatch mode, when "
            "it is disabled, and past a function's recompile limit. TORCH_LOGS=dynamo shows which."
        )
        if path == "eager":
            self._missed(reason)
        else:
            self._current.miss = reason
            self._tally.report(reason)

    def _compile_plain(self, module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        return self._plain_route(self._compiler.request(module, inputs))

    def _plain_route(self, request: Request) -> Compiled:
        compiled, current = self._compiler.plain(request), self._current

        def run(*args: Any) -> Any:
            current.path = "compiled"
            return compiled(*args)

        return run

    def _compile_covered(
        self,
        calls: list[CoveredCall],
        opener: CallRange | None,
        awaited: set[str],
        module: fx.GraphModule,
        inputs: list[Any],
    ) -> Compiled:
        request = self._compiler.request(module, inputs)
        if needs_gradients(inputs):
            reason = "Gradients are on, and a bundle is for inference. Call the model under torch.no_grad()."
            return self._compile_miss(reason, request)
        gpus = [x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda]
        on_gpu = any(evidence.environment.device == "cuda" for evidence in self._evidence)
        # Dynamo compiles again when precision flags or the device change, so the check at load is repeated here.
        if (gpus or not on_gpu) and (change := mismatch(self._evidence, environment([*gpus, torch.device("cpu")][0]))):
            _guard(unguarded_flags())
            return self._compile_miss(change, request)
        known = {graph.fingerprint: (graph, call.least) for call in calls for graph in call.graphs}
        placements = {
            name: [p for p in graph.placements if p.replacement in self.programs] for name, (graph, _) in known.items()
        }
        try:
            plan, compiled = self._compiler.stitched(request, placements, opener)
        except ReplacementError as error:  # gate 1 traced it in the build's mode, and this may be the other
            return self._compile_miss(f"A replacement cannot be used. {error}", request)
        if (found := plan.fingerprint) not in known:
            reason = (
                f"The model's graph {found[:8]} is not among the bundle's "
                f"({', '.join(name[:8] for name in list(known)[:5])}): its code, mode, weight types, "
                "hooks or autocast differ from the build's. Call it as it was built, in eval mode, or build it again."
            )
            self._note_unknown(calls[0], found)
            return self._compile_miss(reason, request)
        awaited.discard(found)
        if compiled is None:
            return self._plain_route(request)
        _guard(unguarded_flags(plan.replaced))
        self._applied |= dict.fromkeys(p.replacement for p in placements[found])
        current, least = self._current, known[found][1]

        def run(*args: Any) -> Any:
            if current.miss is None:
                current.path = "optimised"
            return compiled(*args)

        if not least:
            return run
        dimensions, fixed, plain = plan.dimensions, plan.fixed, self._plain_route(request)
        return lambda *args: (run if math.prod([args[i] for i in dimensions], start=fixed) >= least else plain)(*args)

    def _note_unknown(self, call: CoveredCall, graph: str) -> None:
        """Covered calls compile statically, which has no end where each brings new graphs. torch.compile's does."""
        self.unknown_graphs.add(graph)
        calls = self._missing_calls.setdefault(call.arguments, set())
        calls.add(sum(self._tally.calls.values()))
        if len(calls) >= _MAX_MISSING_CALLS and self._on_miss != "raise":
            self._given_up[call.arguments] = (
                f"The call {describe_call(call.arguments)} has brought new graphs {len(calls)} times, so the bundle no "
                "longer serves it. Its graphs depend on values or on state, as after .item() or a boolean mask."
            )
            self._routes.clear()

    def _compile_miss(self, reason: str, request: Request) -> Compiled:
        fallback = self._plain_route(request) if self._on_miss == "compile" else request.module.forward

        def run(*args: Any) -> Any:
            self._missed(reason)
            self._current.path = "eager"
            return fallback(*args)

        return run


def _inductor_config(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return inductor.config_for(arguments)
    except RuntimeError as error:
        cause = str(error).split(", known options")[0]
        raise IncompatibleBundle(f"This torch refuses the bundle's compile arguments: {cause}. Build again.") from None


def _programs(bundle: Bundle, excluded: Collection[str]) -> dict[str, LoadedReplacement]:
    programs = {}
    for one in bundle.stitch.replacements:
        if one.id not in excluded:
            try:
                programs[one.id] = LoadedReplacement(bundle.sources[one.id], one.config, one.autotune)
            except ReplacementError as error:
                raise BundleError(f"Replacement {one.id} is not allowed to run: {error}") from None
    return programs


def _guard(read: Callable[[], object] | None) -> None:
    """Has Dynamo compile the frame again once `read` gives something else."""
    if read:
        now = read()
        recompile_unless(lambda: read() == now, f"precision flags == {now}")
