"""Compiling a graph with Inductor, and timing each launch of the result in place."""

import dataclasses
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx

from kopt._torch.building.parallel_tuning import tune
from kopt._torch.building.provenance import recording_output
from kopt._torch.serving import inductor
from kopt.bundle.schema import Launch
from kopt.capture.captured import rewind, with_own_inputs
from kopt.capture.model import CapturedModel
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.stitch import stitch
from kopt.graph.trace import AtenGraph
from kopt.profile import generated_code
from kopt.profile.attribution import attribute, is_library
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.generated_code import Statement
from kopt.profile.schema import Profile
from kopt.profile.timing import LaunchTimer

_TAG = re.compile(r"^kopt node (\d+)$", re.MULTILINE)


class _Profiled(NamedTuple):
    launches: tuple[Launch, ...] = ()
    sources: dict[str, str] = {}  # noqa: RUF012 - never changed
    inlined: tuple[int, ...] = ()


def profile_model(model: CapturedModel) -> Profile:
    with model.working("profiling the model"):
        ceilings = measure_ceilings(model.device)
        timer = LaunchTimer(model.device, ceilings.launch_ms)
        found = [[_profile(source, model.config, timer) for source in call.fixed_sources()] for call in model.calls]
    launches = tuple(tuple(graph.launches for graph in call) for call in found)
    sources = tuple(tuple(graph.sources for graph in call) for call in found)
    return Profile(launches, sources, ceilings, tuple(tuple(graph.inlined for graph in call) for call in found))


def _profile(original: AtenGraph, config: Mapping[str, Any], timer: LaunchTimer) -> _Profiled:
    source = with_own_inputs(original)
    if any(isinstance(node.meta.get("val"), torch.SymInt) for node in source.module.graph.find_nodes(op="placeholder")):
        return _Profiled()  # symbolic sizes, as of a jagged tensor, compile only inside the trace that made them
    with recording_output() as outputs:
        settings = {**config, "triton.cudagraphs": False, "graph_partition": False}
        compiled = inductor.compile_aten(_numbered(source), source.examples, source.static, settings)
    if not outputs:  # Inductor generates nothing for a graph that calls no op
        return _Profiled()
    output = outputs[-1]
    statements, marked = generated_code.instrument(Path(str(output.module.__file__)).read_text())
    code = next(c for c in compile(marked, "<launches>", "exec").co_consts if isinstance(c, types.CodeType))

    def run() -> None:
        compiled(*source.inputs)
        rewind(source, original)  # outside every pair of marks, and before the next run's flush of the L2 cache

    return _labelled(source.graph, statements, output.steps, _time(output.module, code, run, timer))


def _numbered(source: AtenGraph) -> fx.GraphModule:
    """Inductor carries `stack_trace` through its passes and reports it for each launch, so it serves as a label."""
    for node in source.module.graph.nodes:
        node.meta["stack_trace"] = ""
    for number, node in enumerate(source.origins):
        node.meta["stack_trace"] = f"kopt node {number}"
    return stitch(source.module, [])


def _labelled(
    graph: Graph, statements: Sequence[Statement], traces: Mapping[str, Mapping[str, str]], times: Sequence[float]
) -> _Profiled:
    steps, library, own = [], [], list(graph.launches)
    statements = list(statements)
    for i, statement in enumerate(statements):
        labels = ((step, _TAG.search(trace)) for step, trace in traces.get(statement.handle, {}).items())
        steps.append({step: int(label[1]) for step, label in labels if label})
        if mine := _own(graph, statement.name, tuple(steps[i].values()), own):
            own.remove(mine[0])
            steps[i], statements[i] = {statement.name + str(i): mine[0]}, dataclasses.replace(statement, kind="triton")
        library.append(bool(mine) or is_library(statement.name, statement.kind))
    owners, inlined = attribute(graph, steps, library)
    launches = tuple(
        Launch(statement.name, statement.kind, round(ms, 5), nodes, op_names(graph, nodes))
        for statement, ms, nodes in zip(statements, times, owners, strict=True)
    )
    return _Profiled(launches, {statement.name: statement.source for statement in statements}, inlined)


def _own(graph: Graph, name: str, nodes: tuple[int, ...], left: Sequence[int]) -> tuple[int, ...]:
    """The node, if this launches one of the model's own kernels. Inductor numbers those, and may give no label."""
    named = [i for i in left if name.rpartition("_")[0] in op_names(graph, [i]) or name == "kopt.launch_on_cpu"]
    return tuple([i for i in named if i in nodes] or named * (name != "kopt.launch_on_cpu"))[:1]


def _time(module: types.ModuleType, code: types.CodeType, run: Callable[[], object], timer: LaunchTimer) -> list[float]:
    tune(run)
    call = module.call.__func__ if isinstance(module.call, types.MethodType) else module.call
    original, call.__code__ = call.__code__, code
    try:
        with mock.patch.object(module, generated_code.MARK, timer.mark, create=True):
            return timer.medians(run)
    finally:
        call.__code__ = original
