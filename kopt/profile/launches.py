"""Compiling a graph with Inductor, and timing each launch of the result in place."""

import functools
import statistics
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from kopt._torch.building.compiler_hooks import recording_output
from kopt._torch.building.parallel_tuning import tune
from kopt._torch.serving import inductor
from kopt.bundle.schema import Launch
from kopt.capture.captured import rewind, with_own_inputs
from kopt.capture.model import CapturedModel
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.stitch import stitch
from kopt.graph.trace import AtenGraph
from kopt.profile import generated_code
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.schema import Profile
from kopt.profile.timing import Clock

_TAG = "kopt node "
_RUNS = 5


def profile_model(model: CapturedModel) -> Profile:
    def launches_of(source: AtenGraph) -> tuple[tuple[Launch, ...], dict[str, str]]:
        copy = with_own_inputs(source)
        return profile_launches(copy, model.config, model.device, functools.partial(rewind, copy, source))

    calls = model.calls
    with model.working("profiling the model"):
        found = [list(map(launches_of, call.fixed_sources())) for call in calls]
        ceilings = measure_ceilings(model.device)
    launches = tuple(tuple(launches for launches, _ in call) for call in found)
    return Profile(launches, tuple(tuple(sources for _, sources in call) for call in found), ceilings)


def profile_launches(
    source: AtenGraph, config: Mapping[str, Any], device: torch.device, restore: Callable[[], None]
) -> tuple[tuple[Launch, ...], dict[str, str]]:
    """The graph's launches with their median times, and the source of each by name. `restore` undoes a run."""
    if any(isinstance(node.meta.get("val"), torch.SymInt) for node in source.module.graph.find_nodes(op="placeholder")):
        return (), {}  # symbolic sizes, as of a jagged tensor, compile only inside the trace that made them
    # Inductor carries `stack_trace` through its passes and reports it for each launch, so it serves as a label.
    for node in source.module.graph.nodes:
        node.meta["stack_trace"] = ""
    for number, node in enumerate(source.origins):
        node.meta["stack_trace"] = f"{_TAG}{number}"
    with recording_output() as outputs:
        settings = {**config, "triton.cudagraphs": False, "graph_partition": False}
        compiled = inductor.compile_aten(stitch(source.module, []), source.examples, source.static, settings)
    if not outputs:  # Inductor generates nothing for a graph that calls no op
        return (), {}
    output = outputs[-1]
    statements, marked = generated_code.instrument(Path(str(output.module.__file__)).read_text())
    code = next(c for c in compile(marked, "<launches>", "exec").co_consts if isinstance(c, types.CodeType))

    def run() -> None:
        compiled(*source.inputs)
        restore()  # outside every pair of marks, and before the next run's flush of the L2 cache

    times = _time(output.module, code, run, Clock(device))
    launches, own = [], list(source.graph.launches)
    for statement, ms in zip(statements, times, strict=True):
        nodes = _numbers(output.origins.get(statement.handle, []))
        nodes = tuple(i for i in nodes if not source.graph.nodes[i].is_input)
        kind = statement.kind
        if mine := _own(source.graph, statement.name, nodes, own):
            own.remove(mine[0])
            kind, nodes = "triton", mine
        launches.append(Launch(statement.name, kind, round(ms, 5), nodes, op_names(source.graph, nodes)))
    return tuple(launches), {statement.name: statement.source for statement in statements}


def _own(graph: Graph, name: str, nodes: tuple[int, ...], left: Sequence[int]) -> tuple[int, ...]:
    """The node, if this launches one of the model's own kernels. Inductor numbers those, and may give no label."""
    named = [i for i in left if name.rpartition("_")[0] in op_names(graph, [i]) or name == "kopt.launch_on_cpu"]
    return tuple([i for i in named if i in nodes] or named * (name != "kopt.launch_on_cpu"))[:1]


def _time(module: types.ModuleType, code: types.CodeType, run: Callable[[], object], clock: Clock) -> list[float]:
    tune(run)
    marks: list[Any] = []
    runs = []
    call = module.call.__func__ if isinstance(module.call, types.MethodType) else module.call
    original, call.__code__ = call.__code__, code
    try:
        with mock.patch.object(module, generated_code.MARK, lambda: marks.append(clock.mark()), create=True):
            host_ms = clock.host_ms(run)
            for _ in range(_RUNS):
                marks.clear()
                clock.device_ms(run, host_ms)
                runs.append([clock.between(start, end) for start, end in zip(marks[::2], marks[1::2], strict=True)])
    finally:
        call.__code__ = original
    return [statistics.median(samples) for samples in zip(*runs, strict=True)]


def _numbers(traces: Sequence[str]) -> tuple[int, ...]:
    lines = (line for trace in traces for line in trace.splitlines())
    return tuple(sorted({int(line.removeprefix(_TAG)) for line in lines if line.startswith(_TAG)}))
