"""Routing each call of a loaded model: to the bundle's graphs where evidence covers it, and elsewhere if not."""

import functools
import itertools
import logging
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import fx

from kopt.bundle.calls import describe_call
from kopt.bundle.compat import mismatch
from kopt.bundle.schema import Argument, Bound, Bundle, CoveredCall, Evidence
from kopt.errors import FallbackWarning, IncompatibleBundle
from kopt.graph import internals
from kopt.graph.environment import environment, unguarded_flags
from kopt.graph.replacement import Program
from kopt.graph.trace import needs_gradients
from kopt.runtime.compiler import Compiler, with_own_outputs
from kopt.runtime.precompiled import Request, Shelf
from kopt.runtime.prepared import WeightStore
from kopt.runtime.ranges import Opener
from kopt.runtime.signature import arguments_of, quick_key
from kopt.spec import Call

OnMiss = Literal["compile", "eager", "raise"]
Route = Callable[..., Any]
Arguments = tuple[Argument, ...]

_MAX_REASONS = 100
_MAX_ROUTES = 4096
_MAX_MISSING_CALLS = 8
_log = logging.getLogger("kopt")


class _Current(threading.local):
    """How the call in progress on this thread is being served."""

    path = "eager"
    miss: str | None = None


class Server:
    """Serves one model. With no bundle, or one with nothing to apply, it is plain torch.compile."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Mapping[str, Any],
        bundle: Bundle | None = None,
        programs: Mapping[str, Program] | None = None,
        on_miss: OnMiss = "compile",
        shelf: Shelf | None = None,
    ) -> None:
        self.store = WeightStore(model)
        self.applied: dict[str, None] = {}
        self.fallbacks: dict[str, None] = {}
        # `next` on a count is one step that no other thread can interrupt, which `+= 1` is not.
        self._counts = {path: itertools.count() for path in ("optimised", "compiled", "eager")}
        self.current = _Current()
        self.unknown_graphs: set[str] = set()
        self._model = model
        self._programs = programs or {}
        self._on_miss = on_miss
        self._config = internals.inductor_config(arguments)
        self.compiler = Compiler(model, self._programs, self.store, self._config, shelf or Shelf())
        self._evidence: tuple[Evidence, ...] = bundle.evidence if bundle else ()
        self._warned = False
        self._missing_calls: dict[Arguments, set[int]] = {}
        self._given_up: dict[Arguments, str] = {}
        self._routes: dict[Any, tuple[Route, str | None]] = {}
        apart = functools.partial(internals.compile_apart, model, fullgraph=bool(arguments.get("fullgraph")))
        self._plain = apart(self._compile_plain, arguments.get("dynamic"))
        grouped: dict[tuple[Arguments, tuple[Bound, ...]], list[CoveredCall]] = defaultdict(list)
        for call in bundle.stitch.calls if bundle else ():
            grouped[call.arguments, call.bounds].append(call)
        self._covered: dict[Arguments, Route] = {}
        self._ranges: list[tuple[Opener, Route]] = []
        self._described = [describe_call(*key) for key in grouped] if self._programs else []
        for (pattern, bounds), calls in grouped.items():
            opener = Opener(pattern, bounds) if bounds else None
            around = opener.compiling if opener else None
            recurrent = calls[0].recurrent  # torch.compile makes no one graph of such a range
            route = apart(self._compile_plain, False, around=around) if opener and not recurrent else self._plain
            if any(p.replacement in self._programs for c in calls for graph in c.graphs for p in graph.placements):
                backend = functools.partial(self._compile_covered, calls, opener)
                owning = with_own_outputs(backend) if recurrent and self.uses_cuda_graphs else backend
                route = apart(owning, dynamic=False, around=around, recurrent=recurrent)
            if opener:
                self._ranges.append((opener, route))
            else:
                self._covered[pattern] = route

    @property
    def calls(self) -> dict[str, int]:
        """A count shows its value only as text."""
        return {path: int(repr(count).removeprefix("count(")[:-1]) for path, count in self._counts.items()}

    @property
    def uses_cuda_graphs(self) -> bool:
        return bool(self._config.get("triton.cudagraphs"))

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = (quick_key(kwargs) if kwargs else None, *map(quick_key, args))
        route, miss = self._routes.get(key) or self._route(key, args, kwargs)
        current = self.current
        current.path = "eager"
        current.miss = None
        if miss:
            self._missed(miss)
        result = route(*args, **kwargs)
        next(self._counts[current.path])
        return result

    def spread(self, call: Call) -> Iterable[Call]:
        """The call and, if it lies in a range, others that bring every graph of that range."""
        arguments = arguments_of(call.args, call.kwargs)
        ranged = None if arguments in self._covered else self._range(arguments)
        return (one for _, one in ranged[0].spread(call)) if ranged else [call]

    def report(self, reason: str) -> None:
        """Records a fallback. Only the first is a warning; `status` and the log have them all."""
        if reason not in self.fallbacks and len(self.fallbacks) < _MAX_REASONS:
            self.fallbacks[reason] = None
            _log.warning("%s", reason)
        if not self._warned:
            self._warned = True
            warnings.warn(f"{reason} kopt.status() lists further fallbacks.", FallbackWarning, stacklevel=2)

    def _route(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Route, str | None]:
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
        found = (
            (self._model if self._on_miss == "eager" else self._plain, miss) if miss else (route or self._plain, None)
        )
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[key] = found
        return found

    def _range(self, arguments: Arguments) -> tuple[Opener, Route] | None:
        return next(((opener, route) for opener, route in self._ranges if opener.covers(arguments)), None)

    def _missed(self, reason: str) -> None:
        if self._on_miss == "raise":
            raise IncompatibleBundle(reason)
        self.current.miss = reason
        self.report(reason)

    def _compile_plain(self, module: fx.GraphModule, inputs: list[Any]) -> Route:
        return self._plain_route(self.compiler.request(module, inputs))

    def _plain_route(self, request: Request) -> Route:
        compiled, current = self.compiler.plain(request), self.current

        def run(*args: Any) -> Any:
            current.path = "compiled"
            return compiled(*args)

        return run

    def _compile_covered(
        self, calls: list[CoveredCall], opener: Opener | None, module: fx.GraphModule, inputs: list[Any]
    ) -> Route:
        request = self.compiler.request(module, inputs)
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
            name: [p for p in graph.placements if p.replacement in self._programs] for name, (graph, _) in known.items()
        }
        plan, compiled = self.compiler.stitched(request, placements, opener)
        if (found := plan.fingerprint) not in known:
            reason = (
                f"The model's graph {found[:8]} is not among the bundle's "
                f"({', '.join(name[:8] for name in list(known)[:5])}): its code, mode, weight types or "
                "autocast differ from the build's. Call it as it was built, in eval mode, or build it again."
            )
            self._note_unknown(calls[0], found)
            return self._compile_miss(reason, request)
        if compiled is None:
            return self._plain_route(request)
        _guard(unguarded_flags(plan.replaced))
        self.applied |= dict.fromkeys(p.replacement for p in placements[found])
        if any(internals.volatile(inputs[i]) for positions in plan.wiring.weights for i in positions):
            self.report(
                "A buffer was made under torch.inference_mode(), where writes leave no trace, so it is prepared again "
                "on every call. Make the model outside inference mode."
            )
        current, least = self.current, known[found][1]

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
        calls.add(sum(self.calls.values()))
        if len(calls) >= _MAX_MISSING_CALLS and self._on_miss != "raise":
            self._given_up[call.arguments] = (
                f"The call {describe_call(call.arguments)} has brought new graphs {len(calls)} times, so the bundle no "
                "longer serves it. Its graphs depend on values or on state, as after .item() or a boolean mask."
            )
            self._routes.clear()

    def _compile_miss(self, reason: str, request: Request) -> Route:
        fallback = self._plain_route(request) if self._on_miss == "compile" else request.module.forward

        def run(*args: Any) -> Any:
            self._missed(reason)
            self.current.path = "eager"
            return fallback(*args)

        return run


def _guard(read: Callable[[], object] | None) -> None:
    """Has Dynamo compile the frame again once `read` gives something else."""
    if read:
        now = read()
        internals.recompile_unless(lambda: read() == now, f"precision flags == {now}")
