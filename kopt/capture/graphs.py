"""Running a model's calls under Dynamo, to find their graphs and those graphs' real inputs."""

import contextlib
import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from kopt._torch.building.size_guards import Guard, guard_of
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.recurrent import depends_on_values, recurrent_layers
from kopt.bundle.sizes import Sizes, describe
from kopt.capture.blame import blame
from kopt.capture.branches import untraced_sizes
from kopt.capture.captured import CapturedCall, CapturedGraph, CapturedRun, with_own_inputs
from kopt.capture.groups import Group, Grouper, Runs
from kopt.capture.inferred_ranges import NoRange
from kopt.capture.runs import isolated, user_context
from kopt.capture.schema import Settings
from kopt.errors import ResourceError, SpecError
from kopt.graph.eager import eagerly
from kopt.runtime.compiler import read_graph
from kopt.spec import Call

_MOST_BRANCHES = 8  # the graphs of a range, among sizes that have the same ones
_MOST_PROBES = 32  # of sizes that seem to need another trace


def capture(
    groups: Sequence[Group], grouper: Grouper, owner: Any, settings: Settings, device: torch.device
) -> list[CapturedCall]:
    """Calls are one where their arguments and their graphs are alike. `owner` has the weights."""
    found: dict[object, CapturedCall] = {}
    tracers: dict[object, list[_Tracer]] = {}  # kept, so that Dynamo traces no repeat again
    waiting = deque(groups)
    while waiting:
        group = waiting.popleft()
        if (key := (group.range.entry, group.range.arguments, group.range.bounds, group.mode)) not in tracers:
            tracers[key] = [_Tracer(group, owner, settings, device, recurrent) for recurrent in (False, True)]
        plain, with_layers = tracers[key]
        try:
            whole = _with_recurrent_layers(group, settings, with_layers)
            runs = whole or plain.runs(group)
            runs += [] if whole or group.range.sizes else plain.other_branches(group, runs, grouper.runs)
        except NoRange as reason:
            if group.kind is None:
                raise SpecError(
                    f"dynamic_shapes cannot be served: {reason}. Remove that cause, or give a list of example inputs."
                ) from None
            waiting += grouper.one_by_one(group.kind, str(reason))
            continue
        for run in runs:
            kept = found.setdefault((key, _graphs(run)), CapturedCall(group, [], bool(whole))).runs
            kept += [] if any(known.sizes == run.sizes for known in kept) else [run]
    return list(found.values())


def run_without_kopt(groups: Sequence[Group], settings: Settings, device: torch.device) -> None:
    """Raises SpecError if plain torch.compile fails on one of the calls."""
    for group in groups:
        compiled, call_range = torch.compile(group.spec.model, **settings.compile), group.call_range
        for sizes, call in group.points:
            with (
                isolated(group.spec, call, settings.seed, device),
                call_range.compiling(call.args, call.kwargs) if call_range else contextlib.nullcontext(),
                blame("torch.compile fails on the model" + _where(group, sizes)),
                user_context(group.spec),
            ):
                compiled(*call.args, **call.kwargs)


def _graphs(run: CapturedRun) -> frozenset[str]:
    return frozenset(seen.fingerprint for seen in run.graphs)


def _is_one_graph(run: CapturedRun) -> bool:
    return len(run.graphs) == 1 and run.graphs[0].source.symbolic is not None


def _with_recurrent_layers(group: Group, settings: Settings, tracer: "_Tracer") -> list[CapturedRun]:
    """The group's runs with such layers in the graph. None if that is not one graph, or not one that the bundle has.

    After another break, Dynamo would skip each function that it had given up on for any torch.compile in the process.
    """
    layers = recurrent_layers(group.spec.model)
    # Under fullgraph, the user is to hear that torch.compile fails on the model.
    if not layers or any(x.training and x.dropout for x in layers) or settings.compile.get("fullgraph"):
        return []
    try:
        runs = tracer.runs(group)
        if len(tracer.run(group, runs[0].call, {}, times=2).graphs) != 1:  # as where a state starts as None
            return []
    except (ResourceError, torch.OutOfMemoryError):
        raise
    except Exception:  # noqa: BLE001 - mostly a graph break; any other fault comes again in the ordinary trace
        return []
    graphs = {seen.fingerprint for run in runs for seen in run.graphs}
    return runs if not settings.graphs or graphs.intersection(settings.graphs) else []


class _Tracer:
    """For groups with the same entry point, arguments and bounds."""

    def __init__(self, group: Group, owner: Any, settings: Settings, device: torch.device, recurrent: bool) -> None:
        self._owner, self._seed, self._device, self._range = owner, settings.seed, device, group.call_range
        self._known, self._recurrent = settings.graphs, recurrent
        self._graphs: dict[str, CapturedGraph] = {}
        self._guards: list[Guard] = []  # one for each trace in a range
        fullgraph = recurrent or bool(settings.compile.get("fullgraph"))
        self._compiled = compile_isolated(group.spec.model, self._backend, False, fullgraph, self._range, recurrent)

    def runs(self, group: Group) -> list[CapturedRun]:
        """One at each point, and one for each recorded call that brings another graph."""
        runs: list[CapturedRun] = []
        for number, (sizes, call) in enumerate((*group.points, *group.recorded)):
            if number < len(group.points) or all(call is not run.call for run in runs):
                run = self.run(group, call, sizes)
                runs += [run] if number < len(group.points) or _graphs(run) not in map(_graphs, runs) else []
                self._require_range(group, runs)
        return runs

    def other_branches(self, group: Group, known: Sequence[CapturedRun], can_run: Runs) -> list[CapturedRun]:
        """For a workload, a run at each size that Dynamo traces anew, as where a sliding window fills."""
        runs: list[CapturedRun] = []
        sought = untraced_sizes(group, self._guards) if group.kind and self._guards else ()
        for sizes in itertools.islice(sought, _MOST_PROBES):
            if call := next(group.calls_at(sizes, can_run), None):
                traces, run = len(self._guards), self.run(group, call, sizes)
                if len(self._guards) > traces and _is_one_graph(run):  # at a break, only those sizes fall back
                    runs.append(run)
                    self._require_range(group, [*known, *runs])
        return runs

    def run(self, group: Group, call: Call, sizes: Sizes, times: int = 1) -> CapturedRun:
        spec, self._graphs = group.spec, {}
        eager = blame("The model fails on its own example inputs" + _where(group, sizes))
        # A workload's calls are known to run.
        steps = [(spec.model, eager)] * (group.kind is None) + [(self._compiled, contextlib.nullcontext())]  # type: ignore[list-item]
        for fn, failing in steps:
            with isolated(spec, call, self._seed, self._device), failing, user_context(spec):
                for _ in range(times):
                    fn(*call.args, **call.kwargs)
        return CapturedRun(call, list(self._graphs.values()), sizes)

    def _require_range(self, group: Group, runs: Sequence[CapturedRun]) -> None:
        if not self._range or (group.kind and not any(run.graphs for run in runs)):  # as for nn.Identity
            return
        if last := next((run for run in runs if not _is_one_graph(run)), None):
            raise NoRange(
                f"at {describe(last.sizes)}, torch.compile captures {len(last.graphs)} graphs, and a range needs one "
                "whose sizes all follow from its dimensions (TORCH_LOGS=graph_breaks lists the graph breaks)"
            )
        branches = Counter(ones for ones, _ in {(tuple(x == 1 for x in r.sizes.values()), _graphs(r)) for r in runs})
        if group.kind and max(branches.values()) > _MOST_BRANCHES:
            raise NoRange("the model traces to another graph at each size, as with a loop over one")

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self._recurrent and depends_on_values(module):
            raise SpecError("A loaded model would break this graph.")
        traced, source, key = read_graph(module, inputs, self._owner, self._range, self._known)
        self._guards += [guard_of(source.symbolic.known)] if source.symbolic else []
        source, eager = dataclasses.replace(source, inputs=()), eagerly(traced.module)

        def run(*args: Any) -> Any:
            if key not in self._graphs:
                self._graphs[key] = CapturedGraph(key, with_own_inputs(dataclasses.replace(source, inputs=args)))
            self._graphs[key].runs += 1
            return eager(*args)

        return traced.bind(run)


def _where(group: Group, sizes: Sizes) -> str:
    return f" at {describe(sizes)}" + ", which dynamic_shapes allows" * (group.kind is None) if sizes else ""
